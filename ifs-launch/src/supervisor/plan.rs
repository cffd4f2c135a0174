//! Chooses defaults that suit every node. The supervisor offers candidates, and the nodes say which they can use.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ifs_client::Mount;
use tempfile::TempDir;

use crate::protocol::{NodeFacts, NodePlan, Plan, Request, Survey};
use crate::settings::AbsolutePath;
use crate::{launcher, machine, network};

/// The candidates on offer, and the folders that were made for them. Those are removed when this is dropped.
pub struct Candidates {
    pub survey: Survey,
    pool_dirs: Vec<TempDir>,
    /// This folder is unique to the pool. It holds mount points, so it is never removed recursively.
    own_dir: PathBuf,
}

impl Candidates {
    pub fn new(request: &Request) -> Result<Self> {
        let user_dir = machine::user_dir()?;
        let own_dir = tempfile::Builder::new().prefix("pool-").tempdir_in(&user_dir)?.keep();
        fs::set_permissions(&own_dir, Permissions::from_mode(0o711))?;
        let mut parents = Vec::new();
        if !launcher::of(&request.launcher).is_local() && request.hosts.len() > 1 {
            parents.extend(std::env::home_dir().filter(|home| home.is_absolute()));
            parents.extend(request.start_dir.as_deref().map(PathBuf::from));
        }
        parents.push(user_dir);
        parents.retain(|parent| request.settings.pool.is_none() && !is_in_a_pool(parent));
        let mut builder = tempfile::Builder::new();
        builder.prefix(".ifs-pool-").permissions(Permissions::from_mode(0o700));
        let pool_dirs: Vec<_> = parents.iter().filter_map(|parent| builder.tempdir_in(parent).ok()).collect();
        let mounts = Mount::defaults().into_iter().chain([own_dir.with_extension("mnt")]);
        let survey = Survey {
            settings: request.settings.clone(),
            attachments: request.attachments.clone(),
            launcher: request.launcher.clone(),
            may_use_userns: request.may_use_userns,
            run_id: request.run_id.clone(),
            mounts: mounts
                .filter(|_| request.settings.mount.is_none())
                .map(AbsolutePath::new)
                .collect::<Result<_, _>>()?,
            pool_dirs: pool_dirs.iter().map(AbsolutePath::new).collect::<Result<_, _>>()?,
        };
        Ok(Self { survey, pool_dirs, own_dir })
    }

    /// Chooses from the answers of `nodes`, which come in the order of the host list.
    pub fn plan(&mut self, nodes: &[(&str, &NodeFacts)]) -> Result<Plan> {
        let Survey { settings, mounts, pool_dirs, .. } = &self.survey;
        let all_facts = || nodes.iter().map(|(_, facts)| *facts);
        let shared = (0..pool_dirs.len()).find(|&at| all_facts().all(|facts| facts.pool_dirs.get(at) == Some(&true)));
        let pool_dir = settings.pool.clone().or(shared.map(|at| pool_dirs[at].clone())).context(
            "neither your home nor the current directory can be written on every node; give --pool a folder that can",
        )?;
        self.pool_dirs.retain(|dir| dir.path() == &*pool_dir);

        // Of the nodes that share a mount table, only one can hold the claim to a mount point.
        let tables: HashSet<_> = all_facts().map(|facts| &facts.mount_namespace).collect();
        let free = (0..mounts.len()).find(|&at| {
            let claimed = all_facts().filter(|facts| facts.mounts.get(at) == Some(&true));
            claimed.map(|facts| &facts.mount_namespace).collect::<HashSet<_>>() == tables
        });
        let mount = settings.mount.clone().or(free.map(|at| mounts[at].clone()));
        let mount = mount.context("no default mount point can be used on every node; give --mount")?;
        let mount = AbsolutePath::new(Mount::resolve(&mount).unwrap_or_else(|| mount.to_path_buf()))?;

        let mut machines: HashMap<_, (u64, &NodeFacts)> = HashMap::new();
        all_facts().for_each(|facts| machines.entry(&facts.net_namespace).or_insert((0, facts)).0 += 1);
        let addresses: Vec<_> = machines.values().map(|(_, facts)| facts.addresses.as_slice()).collect();
        let chosen: HashMap<_, _> = machines.keys().zip(network::choose(&addresses)).collect();
        let alone = machines.len() == 1 && (nodes.len() > 1 || launcher::of(&self.survey.launcher).is_local());
        let mut taken = HashSet::new();
        let nodes = nodes.iter().map(|(name, facts)| {
            let listen =
                if alone && settings.interface.is_none() { network::LOOPBACK } else { chosen[&&facts.net_namespace] };
            let has_extra_mount = !taken.insert(&facts.mount_namespace);
            (name.to_string(), NodePlan { listen, nodes_on_machine: machines[&facts.net_namespace].0, has_extra_mount })
        });
        Ok(Plan { pool_dir, mount, extra_mounts: AbsolutePath::new(&self.own_dir)?, nodes: nodes.collect() })
    }

    pub fn log_file(&self) -> PathBuf {
        self.own_dir.with_extension("log")
    }
}

impl Drop for Candidates {
    fn drop(&mut self) {
        let extra_mounts = fs::read_dir(&self.own_dir).into_iter().flatten().flatten().map(|entry| entry.path());
        for dir in extra_mounts.chain([self.own_dir.with_extension("mnt"), self.own_dir.clone()]) {
            let _ = fs::remove_dir(dir);
        }
    }
}

fn is_in_a_pool(dir: &std::path::Path) -> bool {
    Mount::all().is_ok_and(|mounts| mounts.iter().any(|mount| dir.starts_with(mount.path())))
}
