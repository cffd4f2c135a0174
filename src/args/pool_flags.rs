//! The flags that describe a pool, which `run`, `up` and `daemon` share.

use std::ops::RangeInclusive;
use std::time::Duration;

use ifs_launch::settings::{AbsolutePath, Interval, Replicas, Settings, Size};

use super::slow::SlowFlags;
use super::values;

#[derive(clap::Args)]
#[command(next_help_heading = "Pool")]
#[command(group = clap::ArgGroup::new("start_from").args(["restore", "checkpoint"]).multiple(true))]
pub struct PoolFlags {
    /// Where to mount [default: /ifs if it can be used, else a folder below $TMPDIR]
    #[arg(long, value_name = "DIR", value_parser = values::absolute_path())]
    mount: Option<AbsolutePath>,
    /// A folder that every node sees, for the pool's key and addresses [default: a new one]
    #[arg(long, value_name = "DIR", value_parser = values::absolute_path())]
    pool: Option<AbsolutePath>,
    /// Where each node keeps its RAM tier [default: /dev/shm]
    #[arg(long, value_name = "DIR", value_parser = values::tier_dir("--ram-size"))]
    ram: Option<AbsolutePath>,
    /// Per node, as 512MiB, 2G or a share of the job's memory [default: 25%]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    ram_size: Option<Size>,
    /// Where each node keeps its SSD tier [default: no SSD tier]
    #[arg(long, value_name = "DIR", value_parser = values::tier_dir("--ssd-size"))]
    ssd: Option<AbsolutePath>,
    /// Per node, as 200G or a share of the file system [default: 80% of its free space]
    #[arg(long, value_name = "SIZE", requires = "ssd", value_parser = values::size)]
    ssd_size: Option<Size>,
    /// The network interface for the pool's traffic [default: the fastest that works between the nodes]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// The UDP and TCP ports that a firewall leaves open, as 50000-50100; each node takes one [default: any]
    #[arg(long, value_name = "RANGE", value_parser = values::ports)]
    ports: Option<RangeInclusive<u16>>,
    /// Copies of each file; `auto` copies the files that cost more to lose than to copy, by --mtbf
    #[arg(long, value_name = "K|auto", default_value = "1", value_parser = values::replicas)]
    replicas: Replicas,
    /// Make a lost file again by running the tasks that made it, while its readers wait
    #[arg(long)]
    remake: bool,
    /// Let the kernel gather small writes; two nodes may then not write one file at once, except by appending
    #[arg(long)]
    buffer_writes: bool,
    /// Let other users reach files by their mode bits
    #[arg(long)]
    allow_other: bool,
    /// A word for `ifs place --require` to match; may be repeated
    #[arg(long = "label", value_name = "WORD")]
    labels: Vec<String>,
    /// How long to wait for every node to arrive
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = values::duration)]
    join_timeout: Duration,
    /// The most calls that the whole pool has in flight on the file system of an attached folder
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    global_calls: u32,
    /// How long a closed file rests before it is written back, so that short-lived files never leave the pool
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = values::delay)]
    write_back_delay: Duration,
    /// Start from this checkpoint
    #[arg(long, value_name = "DIR", value_parser = values::absolute_path())]
    restore: Option<AbsolutePath>,
    /// Start from this older generation of the checkpoint; `ifs checkpoint --verify` lists them
    #[arg(long, value_name = "N", requires = "start_from")]
    generation: Option<u64>,
    /// Save here before the pool ends, and start from here if it holds a checkpoint
    #[arg(long, value_name = "DIR", value_parser = values::absolute_path())]
    checkpoint: Option<AbsolutePath>,
    /// Also save this often; `auto` works it out from the cost of a save and --mtbf
    #[arg(long, value_name = "DURATION|auto", requires = "checkpoint", value_parser = values::interval)]
    checkpoint_every: Option<Interval>,
    /// One node's mean time between failures
    #[arg(long, value_name = "DURATION", default_value = "1year", value_parser = values::duration)]
    mtbf: Duration,
    /// Have a checkpoint done this long from now, or at this UTC time [default: the end of the Slurm job]
    #[arg(long, value_name = "DURATION|TIME", requires = "checkpoint", value_parser = values::deadline)]
    deadline: Option<Duration>,
    /// The time from SIGTERM to SIGKILL, within which an ending pool saves [default: Slurm's KillWait, else 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    kill_wait: Option<Duration>,
    #[command(flatten)]
    slow: SlowFlags,
}

impl From<PoolFlags> for Settings {
    fn from(flags: PoolFlags) -> Self {
        Self {
            mount: flags.mount,
            pool: flags.pool,
            ram: flags.ram,
            ram_size: flags.ram_size,
            ssd: flags.ssd,
            ssd_size: flags.ssd_size,
            interface: flags.interface,
            ports: flags.ports,
            replicas: flags.replicas,
            remake: flags.remake,
            buffer_writes: flags.buffer_writes,
            allow_other: flags.allow_other,
            labels: flags.labels,
            join_timeout: flags.join_timeout,
            global_calls: flags.global_calls,
            write_back_delay: flags.write_back_delay,
            binds: Vec::new(),
            restore: flags.restore,
            generation: flags.generation,
            checkpoint: flags.checkpoint,
            checkpoint_every: flags.checkpoint_every,
            mtbf: flags.mtbf,
            deadline: flags.deadline,
            kill_wait: flags.kill_wait,
            slow: flags.slow.change(),
        }
    }
}
