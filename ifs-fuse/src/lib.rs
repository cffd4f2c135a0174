//! Kernel requests to the daemon's vfs. Internal to ifs: nothing here is stable.
#![doc(hidden)]

/// Runs one node until SIGTERM, SIGINT, SIGHUP, a drain or `ifs down`, then unmounts and cleans up.
///
/// Makes the mount point if need be, clears a stale ifs mount from it, and refuses one that is busy or not empty.
pub fn serve(config: ifs_daemon::Config) -> anyhow::Result<()> {
    anyhow::bail!("{}: this build cannot mount", config.name)
}
