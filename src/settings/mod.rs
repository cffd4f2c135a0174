//! The flags that describe a pool, and how they become one daemon's configuration.

pub mod mount_claim;
pub mod network;
mod resume;
mod slow;
mod values;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ifs_client::Mount;
use ifs_daemon::{Attached, Config, TierConfig};
use ifs_proto::control::Launcher;
use serde::{Deserialize, Serialize};
pub use slow::SlowFlags;
pub use values::{AbsolutePath, Interval, Size, duration, node_name};

use crate::grace::Grace;
use crate::machine;

const DEFAULT_RAM_DIR: &str = "/dev/shm";
const DEFAULT_RAM_PERCENT: u64 = 25;
/// No default takes more than this share of a file system's free space.
const DEFAULT_FREE_PERCENT: u64 = 80;

#[derive(Clone, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Pool")]
#[command(group = clap::ArgGroup::new("start_from").args(["restore", "checkpoint"]).multiple(true))]
pub struct PoolFlags {
    /// Where to mount [default: /ifs if it can be used, else a folder below $TMPDIR]
    #[arg(long, value_name = "DIR")]
    pub mount: Option<AbsolutePath>,
    /// A folder that every node sees, for the pool's key and addresses [default: a new one]
    #[arg(long, value_name = "DIR")]
    pub pool: Option<AbsolutePath>,
    /// Where each node keeps its RAM tier [default: /dev/shm]
    #[arg(long, value_name = "DIR")]
    pub ram: Option<AbsolutePath>,
    /// Per node, as 512MiB, 2G or a share of the job's memory [default: 25%]
    #[arg(long, value_name = "SIZE")]
    pub ram_size: Option<Size>,
    /// Where each node keeps its SSD tier [default: no SSD tier]
    #[arg(long, value_name = "DIR")]
    pub ssd: Option<AbsolutePath>,
    /// Per node, as 200G or a share of the file system [default: 80% of its free space]
    #[arg(long, value_name = "SIZE", requires = "ssd")]
    pub ssd_size: Option<Size>,
    /// The network interface for the pool's traffic [default: the fastest that the nodes share]
    #[arg(long, value_name = "NAME")]
    pub interface: Option<String>,
    /// Copies of each file
    #[arg(long, value_name = "K", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=4))]
    pub replicas: u8,
    /// Let other users reach files by their mode bits
    #[arg(long)]
    pub allow_other: bool,
    /// A word for `ifs place --require` to match; may be repeated
    #[arg(long = "label", value_name = "WORD")]
    pub labels: Vec<String>,
    /// How long to wait for every node to arrive
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
    pub join_timeout: Duration,
    /// The most calls that the whole pool has in flight on the file system of an attached folder
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub global_calls: u32,
    /// Start from this checkpoint
    #[arg(long, value_name = "DIR")]
    pub restore: Option<AbsolutePath>,
    /// Start from this older generation of the checkpoint; `ifs checkpoint --verify` lists them
    #[arg(long, value_name = "N", requires = "start_from")]
    pub generation: Option<u64>,
    /// Save here before the pool ends, and start from here if it holds a checkpoint
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<AbsolutePath>,
    /// Also save this often; `auto` works it out from the cost of a save and --mtbf
    #[arg(long, value_name = "DURATION|auto", requires = "checkpoint")]
    pub checkpoint_every: Option<Interval>,
    /// One node's mean time between failures
    #[arg(long, value_name = "DURATION", default_value = "1year", value_parser = duration)]
    pub mtbf: Duration,
    /// Have a checkpoint done this long from now, or at this UTC time [default: the end of the Slurm job]
    #[arg(long, value_name = "DURATION|TIME", requires = "checkpoint", value_parser = values::deadline)]
    pub deadline: Option<Duration>,
    /// The time from SIGTERM to SIGKILL, within which an ending pool saves [default: Slurm's KillWait, else 30s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub kill_wait: Option<Duration>,
    #[command(flatten)]
    pub slow: SlowFlags,
}

/// What sets one daemon apart from the others of its pool.
pub struct NodeSettings {
    pub name: String,
    pub pool_dir: PathBuf,
    pub mount: PathBuf,
    pub listen: IpAddr,
    pub expect: u32,
    /// Daemons of this pool on this machine, which divide the default sizes among them.
    pub nodes_on_machine: u64,
    pub launcher: Launcher,
}

impl PoolFlags {
    /// Settles what must be decided once for the whole pool.
    pub fn settle(&mut self) -> Result<()> {
        self.kill_wait = self.kill_wait.or_else(crate::slurm::kill_wait);
        self.prepare_checkpoint()?;
        self.choose_generation()
    }

    /// How the time between SIGTERM and SIGKILL is spent.
    pub fn grace(&self) -> Grace {
        Grace::new(self.kill_wait)
    }

    fn prepare_checkpoint(&mut self) -> Result<()> {
        let Some(dir) = &self.checkpoint else { return Ok(()) };
        let inside = self.mount.as_ref().is_some_and(|mount| dir.starts_with(mount));
        ensure!(!inside, "--checkpoint {:?} is inside the pool; name a folder of the global file system", &**dir);
        std::fs::create_dir_all(dir).with_context(|| format!("cannot create --checkpoint {:?}", &**dir))?;
        ensure!(machine::is_writable(dir), "cannot write to --checkpoint {:?}", &**dir);
        self.deadline = self.deadline.or_else(crate::slurm::time_left);
        Ok(())
    }

    pub fn config(&self, node: NodeSettings, attachments: Vec<Attached>) -> Result<Config> {
        let tier = |dir: &Path, asked: Option<Size>, memory: Option<u64>| -> Result<TierConfig> {
            let disk = machine::disk_space(dir)?;
            let by_memory = memory.map_or(u64::MAX, |bytes| bytes / 100 * DEFAULT_RAM_PERCENT);
            let default = by_memory.min(disk.free_bytes / 100 * DEFAULT_FREE_PERCENT) / node.nodes_on_machine;
            let size_bytes = asked.map_or(default, |size| size.bytes_of(memory.unwrap_or(disk.total_bytes)));
            ensure!(size_bytes >= values::MIN_TIER_BYTES, "{dir:?} has room for less than 1 MiB");
            Ok(TierConfig { dir: dir.to_owned(), size_bytes })
        };
        let ram_dir = self.ram.as_deref().unwrap_or(Path::new(DEFAULT_RAM_DIR));
        Ok(Config {
            ram: tier(ram_dir, self.ram_size, Some(machine::memory_bytes()))?,
            ssd: self.ssd.as_ref().map(|dir| tier(dir, self.ssd_size, None)).transpose()?,
            pool_dir: node.pool_dir,
            mount: Mount::resolve(&node.mount).unwrap_or(node.mount),
            name: node.name,
            listen: node.listen,
            expect: node.expect,
            join_timeout: self.join_timeout,
            replicas: self.replicas,
            allow_other: self.allow_other,
            labels: self.labels.clone(),
            launcher: node.launcher,
            checkpoint: self.checkpoint.as_deref().map(Path::to_owned),
            slow: self.slow.change().applied_to(Default::default()),
            global_calls: self.global_calls,
            attachments,
            generation: self.generation,
            restore: self.restore.as_deref().map(Path::to_owned),
        })
    }
}
