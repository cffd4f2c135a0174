//! Reaching hosts over ssh, and the files that list them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::machine;

/// Marks a launched node with the destination that reached it.
pub const LABEL: &str = "ssh=";

/// Runs this same program, by its path here, on `destination`.
pub fn ifs_on(destination: &str, args: &[&str]) -> Result<Command> {
    ensure!(!destination.starts_with('-'), "{destination:?} is not a host name");
    let own = std::env::var("IFS_SSH").ok().filter(|words| !words.trim().is_empty());
    let words = shlex::split(own.as_deref().unwrap_or("ssh")).context("IFS_SSH has an open quote")?;
    let (program, options) = words.split_first().context("IFS_SSH names no program")?;
    let ifs = machine::own_program()?;
    let remote = [b"exec", ifs.as_os_str().as_bytes()].into_iter().chain(args.iter().map(|arg| arg.as_bytes()));
    let mut ssh = Command::new(program);
    ssh.args(options).args(["-T", "-o", "BatchMode=yes", destination]);
    ssh.arg(OsStr::from_bytes(&shlex::bytes::try_join(remote)?));
    Ok(ssh)
}

pub fn host_of(destination: &str) -> &str {
    destination.rsplit_once('@').map_or(destination, |(_, host)| host)
}
