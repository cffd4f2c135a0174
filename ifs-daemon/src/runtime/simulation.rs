//! The one seam through which a simulator stands in for a node's machine. A daemon has no [`Simulation`].

use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use ifs_proto::Nanos;

/// A call that a simulator may fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ReadStore,
    WriteStore,
    /// Any call on an attached folder.
    CallGlobal,
    /// A write of bytes there.
    WriteGlobal,
}

/// One simulated machine. All of its node's jobs run on the simulator's thread, and on tokio's paused clock.
pub trait Simulation: Send + Sync {
    fn seed(&self) -> u64;
    fn hostname(&self) -> String;
    fn wall_time(&self) -> Nanos;
    /// Asked before every step of every job. It is pending while the daemon is stopped.
    fn poll_running(&self, context: &mut Context) -> Poll<()>;
    /// How long the next blocking job takes.
    fn blocking_time(&self) -> Duration;
    fn attempt(&self, access: Access) -> io::Result<()>;
}
