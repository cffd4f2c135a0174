//! Turns the nodes' answers to the survey into the plan that tells each where to listen and to mount.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use ifs_client::Mount;

use crate::network;
use crate::node_group::NodeGroup;
use crate::protocol::{NodePlan, Plan, Request};
use crate::settings::AbsolutePath;
use crate::survey::{self, Answers, Candidates};

/// The plan has what was asked for, and otherwise what suits every node. What the user should know of it goes to `warn`.
pub fn make(
    request: &Request,
    group: &mut NodeGroup,
    candidates: &mut Candidates,
    answers: &Answers,
    warn: impl Fn(&str),
) -> Result<Plan> {
    let settings = &request.settings;
    let pool_dir = settings.pool.clone().or_else(|| candidates.shared_pool_dir(answers)).context(
        "neither your home nor the current directory can be written on every node; give --pool a folder that can",
    )?;
    let mount = settings.mount.clone().or_else(|| candidates.free_mount(answers));
    let mount = mount.context("no default mount point can be used on every node; give --mount")?;
    let mount = AbsolutePath::new(Mount::resolve(&mount).unwrap_or_else(|| mount.to_path_buf()))?;

    let chosen = survey::choose_network(group, answers, settings.join_timeout)?;
    for fault in &chosen.faults {
        warn(&format!("using a slower network, because {fault}; --interface chooses one"));
    }
    let needs_userns = survey::has_private_mounts(group, answers, settings.join_timeout);
    ensure!(
        !needs_userns || request.may_use_userns,
        "each step or login here has a mount table of its own, so nothing would see the pool; use `ifs run`"
    );

    let mut nodes_on = HashMap::<_, u64>::new();
    answers.iter().for_each(|(_, facts)| *nodes_on.entry(&facts.net_namespace).or_default() += 1);
    let is_alone = nodes_on.len() == 1 && (answers.len() > 1 || group.launcher.is_local());
    let mut taken = HashSet::new();
    let nodes = answers.iter().map(|(name, facts)| {
        let machine = &facts.net_namespace;
        let listen =
            if is_alone && settings.interface.is_none() { network::LOOPBACK } else { chosen.addresses[machine] };
        let has_extra_mount = !taken.insert(&facts.mount_namespace);
        (name.clone(), NodePlan { listen, nodes_on_machine: nodes_on[machine], has_extra_mount })
    });
    let extra_mounts = AbsolutePath::new(&candidates.own_dir)?;
    Ok(Plan { pool_dir, mount, extra_mounts, needs_userns, nodes: nodes.collect() })
}
