//! One daemon in this process, whether a launcher or a user has started it.

mod answers;
mod auto_checkpoint;
pub mod launched;
mod shutdown;
pub mod standalone;

/// Runs the daemon's relay to the kernel. A batch system may signal every process of the job, and it must outlive the daemon.
pub fn run_relay() -> anyhow::Result<()> {
    nix::sys::signal::SigSet::all().thread_block()?;
    Ok(ifs_fuse::relay::run()?)
}
