//! The settings of a pool, and how they become one daemon's configuration.

mod resume;
mod values;

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ifs_client::Mount;
use ifs_daemon::{Attached, Config, HistoryConfig, TaskConfig, TierConfig};
use ifs_proto::control::LauncherKind;
use ifs_proto::load::SlowChange;
use serde::{Deserialize, Serialize};
pub use values::{AbsolutePath, Attachment, Bind, Interval, LauncherSetup, MIN_TIER_BYTES, Replicas, Size};

use crate::grace::Grace;
use crate::launcher::slurm;
use crate::machine;
use crate::terminal::{self, size};

const DEFAULT_RAM_DIR: &str = "/dev/shm";
const DEFAULT_RAM_PERCENT: u64 = 25;
/// No default takes more than this share of a file system's free space.
const DEFAULT_FREE_PERCENT: u64 = 80;

/// What a user has chosen for a pool. Each field is the flag of that name.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub mount: Option<AbsolutePath>,
    pub pool: Option<AbsolutePath>,
    pub ram: Option<AbsolutePath>,
    pub ram_size: Option<Size>,
    pub ssd: Option<AbsolutePath>,
    pub ssd_size: Option<Size>,
    pub interface: Option<String>,
    pub ports: Option<RangeInclusive<u16>>,
    pub replicas: Replicas,
    pub remake: bool,
    pub buffer_writes: bool,
    pub allow_other: bool,
    pub labels: Vec<String>,
    pub join_timeout: Duration,
    pub global_calls: u32,
    pub write_back_delay: Duration,
    pub restore: Option<AbsolutePath>,
    pub generation: Option<u64>,
    pub checkpoint: Option<AbsolutePath>,
    pub checkpoint_every: Option<Interval>,
    pub mtbf: Duration,
    pub deadline: Option<Duration>,
    pub kill_wait: Option<Duration>,
    pub slow: SlowChange,
    /// These follow from `--overlay` and `--cache`.
    pub binds: Vec<Bind>,
}

/// What sets one daemon apart from the others of its pool.
pub struct NodeSettings {
    pub name: String,
    pub pool_dir: PathBuf,
    pub mount: PathBuf,
    pub listen: IpAddr,
    pub expect: u32,
    /// The number of this pool's daemons on this machine. They divide the default sizes among them.
    pub nodes_on_machine: u64,
    pub launcher: LauncherKind,
    pub unnamed_store: bool,
    pub in_batch_job: bool,
}

impl Settings {
    /// Settles what must be decided once for the whole pool.
    pub fn settle(&mut self) -> Result<()> {
        self.kill_wait = self.kill_wait.or_else(slurm::kill_wait);
        self.prepare_checkpoint()?;
        self.choose_generation()
    }

    /// How the time between SIGTERM and SIGKILL is spent.
    pub fn grace(&self) -> Grace {
        Grace::new(self.kill_wait)
    }

    pub fn ram_dir(&self) -> &Path {
        self.ram.as_deref().unwrap_or(Path::new(DEFAULT_RAM_DIR))
    }

    /// A disk of the node's own if there is one, since the RAM tier counts toward the job's memory.
    fn history_dir(&self) -> PathBuf {
        let temporary =
            Some(std::env::temp_dir()).filter(|dir| machine::is_writable(dir) && !Mount::is_on_file_server(dir));
        self.ssd.as_deref().or(temporary.as_deref()).unwrap_or(self.ram_dir()).to_owned()
    }

    fn prepare_checkpoint(&mut self) -> Result<()> {
        let Some(dir) = &self.checkpoint else { return Ok(()) };
        let inside = self.mount.as_ref().is_some_and(|mount| dir.starts_with(mount));
        ensure!(!inside, "--checkpoint {:?} is inside the pool; name a folder of the global file system", &**dir);
        std::fs::create_dir_all(dir).with_context(|| format!("cannot create --checkpoint {:?}", &**dir))?;
        ensure!(machine::is_writable(dir), "cannot write to --checkpoint {:?}", &**dir);
        self.deadline = self.deadline.or_else(slurm::time_left);
        Ok(())
    }

    /// `--ssd $TMPDIR` is an easy way to send all of a pool's traffic to the file server that it is meant to spare.
    pub fn warn_of_shared_tiers(&self) {
        for (flag, dir) in [("--ram", &self.ram), ("--ssd", &self.ssd)] {
            if let Some(dir) = dir.as_deref().filter(|dir| Mount::is_on_file_server(dir)) {
                terminal::note(format_args!(
                    "{flag} {dir:?} seems to be on a file server; name a folder on the node itself"
                ));
            }
        }
    }

    pub fn config(&self, node: NodeSettings, attachments: Vec<Attached>) -> Result<Config> {
        let tier = |dir: &Path, asked: Option<Size>, memory: Option<u64>| -> Result<TierConfig> {
            let disk = machine::disk_space(dir)?;
            let by_memory = memory.map_or(u64::MAX, |bytes| bytes / 100 * DEFAULT_RAM_PERCENT);
            let default = by_memory.min(disk.free_bytes / 100 * DEFAULT_FREE_PERCENT) / node.nodes_on_machine;
            let size_bytes = asked.map_or(default, |asked| asked.bytes_of(memory.unwrap_or(disk.total_bytes)));
            ensure!(size_bytes >= MIN_TIER_BYTES, "{dir:?} has room for less than 1 MiB");
            if let Some(memory) = memory.filter(|&memory| size_bytes > memory && machine::is_in_memory(dir)) {
                let (asked, memory) = (size(size_bytes), size(memory));
                bail!(
                    "--ram-size {asked} is more than the job's {memory} of memory on this node; ask for more memory, or add --ssd"
                );
            }
            Ok(TierConfig { dir: dir.to_owned(), size_bytes })
        };
        let memory_bytes = machine::memory_bytes();
        let ram = tier(self.ram_dir(), self.ram_size, Some(memory_bytes))?;
        let mount = Mount::resolve(&node.mount).unwrap_or(node.mount);
        let launcher = LauncherSetup {
            node: node.name.clone(),
            mount: AbsolutePath::new(&mount)?,
            binds: self.binds.clone(),
            grace: self.grace().for_job,
            is_batch: node.in_batch_job,
            keeps_environments: self.remake,
        };
        Ok(Config {
            tasks: TaskConfig {
                cores: machine::cores(),
                gpus: machine::gpus(!node.in_batch_job),
                memory_bytes: memory_bytes.saturating_sub(if machine::is_in_memory(&ram.dir) {
                    ram.size_bytes
                } else {
                    0
                }),
                launcher: launcher.command(&node.pool_dir)?,
            },
            history: HistoryConfig {
                dir: self.history_dir(),
                remake: self.remake,
                mtbf: (self.replicas == Replicas::Auto).then_some(self.mtbf),
            },
            ram,
            ssd: self.ssd.as_ref().map(|dir| tier(dir, self.ssd_size, None)).transpose()?,
            pool_dir: node.pool_dir,
            mount,
            name: node.name,
            listen: node.listen,
            ports: self.ports.clone(),
            unnamed_store: node.unnamed_store,
            expect: node.expect,
            join_timeout: self.join_timeout,
            replicas: if self.replicas == Replicas::Auto { 1 } else { self.replicas.most() },
            buffer_writes: self.buffer_writes,
            allow_other: self.allow_other,
            labels: self.labels.clone(),
            launcher: node.launcher,
            checkpoint: self.checkpoint.as_deref().map(Path::to_owned),
            slow: self.slow.applied_to(Default::default()),
            global_calls: self.global_calls,
            write_back_delay: self.write_back_delay,
            attachments,
            generation: self.generation,
            restore: self.restore.as_deref().map(Path::to_owned),
        })
    }
}
