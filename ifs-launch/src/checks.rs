//! Checks what one machine lacks for a pool, and names the cure.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use ifs_client::Mount;
use serde::{Deserialize, Serialize};

use crate::terminal::size;
use crate::{machine, mounts, network, userns};

const OLDEST_KERNEL: [u32; 2] = [4, 18];
const AMPLE_SOCKET_BUFFER_BYTES: u64 = 2 << 20;
const AMPLE_RAM_TIER_BYTES: u64 = 256 << 20;
pub const USER_NAMESPACES: &str = "user namespaces";
/// A check must fit in one line from a node.
const MAX_DETAIL_CHARS: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Pools work, with less comfort or speed.
    Warn,
    /// No pool can start.
    Fail,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub state: Verdict,
    pub detail: String,
    pub cure: Option<String>,
}

impl Check {
    pub fn new(name: &str, detail: impl Into<String>) -> Self {
        Self { name: name.into(), state: Verdict::Ok, detail: detail.into(), cure: None }
    }

    pub fn with_fault(self, state: Verdict, cure: impl Into<String>) -> Self {
        Self { state, cure: Some(cure.into()), ..self }
    }

    pub fn unless(self, good: bool, state: Verdict, cure: impl Into<String>) -> Self {
        if good { self } else { self.with_fault(state, cure) }
    }
}

pub fn of_this_machine() -> Vec<Check> {
    let mut checks = vec![kernel(), device(), mounting(), user_namespaces(), other_users(), ram(), temporary_dir()];
    checks.extend([addresses(), socket_buffers(), stale_mounts()]);
    checks.iter_mut().for_each(|check| check.detail = check.detail.chars().take(MAX_DETAIL_CHARS).collect());
    checks
}

fn kernel() -> Check {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version = release.split(['.', '-']).take(2).map(|part| part.parse().unwrap_or(0));
    let recent = version.ge(OLDEST_KERNEL);
    Check::new("kernel", release).unless(recent, Verdict::Fail, "ifs needs Linux 4.18 or later")
}

fn device() -> Check {
    let opened = File::options().read(true).write(true).open("/dev/fuse");
    Check::new("/dev/fuse", opened.as_ref().map_or_else(ToString::to_string, |_| "can be opened".into())).unless(
        opened.is_ok(),
        Verdict::Fail,
        "ask for `modprobe fuse` and `chmod 666 /dev/fuse`; give a container `--device /dev/fuse`",
    )
}

fn mounting() -> Check {
    let check = |detail: &str| Check::new("mounting", detail);
    match ifs_fuse::fusermount::find() {
        _ if userns::is_privileged() => check("allowed"),
        Some(program) => check(&format!("allowed through {}", program.display())),
        None if can_make_user_namespace() => check("no setuid fusermount, so `ifs run` uses a user namespace")
            .with_fault(Verdict::Warn, "for `ifs up` and `ifs daemon`, ask for the fuse3 package"),
        None => check("no setuid fusermount, and user namespaces are refused")
            .with_fault(Verdict::Fail, format!("ask for the fuse3 package, or {}", userns::cure())),
    }
}

fn user_namespaces() -> Check {
    let allowed = can_make_user_namespace();
    let detail = if allowed { "allowed" } else { "refused" };
    Check::new(USER_NAMESPACES, detail).unless(
        allowed,
        Verdict::Warn,
        format!("only if `ifs run` needs one: {}", userns::cure()),
    )
}

/// Another process tries, since there is no way back out of a namespace.
fn can_make_user_namespace() -> bool {
    let tried = machine::own_program().and_then(|ifs| Ok(Command::new(ifs).args(["internal", "userns"]).output()?));
    tried.is_ok_and(|done| done.status.success())
}

fn other_users() -> Check {
    let settings = fs::read_to_string("/etc/fuse.conf").unwrap_or_default();
    let allowed =
        rustix::process::geteuid().is_root() || settings.lines().any(|line| line.trim() == "user_allow_other");
    Check::new("--allow-other", if allowed { "allowed" } else { "not allowed" }).unless(
        allowed,
        Verdict::Warn,
        "only if other users need your pool: ask for `user_allow_other` in /etc/fuse.conf",
    )
}

fn ram() -> Check {
    let dir = Path::new("/dev/shm");
    let free = machine::disk_space(dir).ok().filter(|_| machine::is_writable(dir)).map_or(0, |space| space.free_bytes);
    let detail = format!("{} free in /dev/shm, {} of memory", size(free), size(machine::memory_bytes()));
    let cure = "give --ram a larger tmpfs, or add --ssd";
    Check::new("RAM tier", detail).unless(free >= AMPLE_RAM_TIER_BYTES, Verdict::Warn, cure)
}

fn temporary_dir() -> Check {
    let check = |detail| Check::new("TMPDIR", detail);
    match machine::user_dir() {
        Ok(dir) if Mount::is_on_file_server(&dir) => check(format!("{} is on a shared file system", dir.display()))
            .with_fault(Verdict::Warn, "set TMPDIR to a folder on the node itself, or give --mount one"),
        Ok(dir) => check(format!("default mount points are in {}", dir.display())),
        Err(error) => {
            check(format!("{error:#}")).with_fault(Verdict::Fail, "set TMPDIR to a folder that you can write")
        }
    }
}

fn addresses() -> Check {
    let found: Vec<_> = network::candidates(None).unwrap_or_default().iter().map(|address| address.0).collect();
    let detail = found.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let reachable = found.iter().any(|ip| !ip.is_loopback());
    Check::new("addresses", detail).unless(reachable, Verdict::Warn, "without a network, only --local pools work")
}

fn socket_buffers() -> Check {
    let limit = fs::read_to_string("/proc/sys/net/core/rmem_max").ok().and_then(|text| text.trim().parse().ok());
    Check::new("UDP buffers", limit.map_or("unknown".into(), size)).unless(
        limit.is_none_or(|bytes| bytes >= AMPLE_SOCKET_BUFFER_BYTES),
        Verdict::Warn,
        "for fast networks, ask for `sysctl net.core.rmem_max=8388608 net.core.wmem_max=8388608`",
    )
}

fn stale_mounts() -> Check {
    let stale = Mount::all().unwrap_or_default().into_iter().filter(mounts::is_stale);
    let stale: Vec<_> = stale.map(|mount| mount.path().display().to_string()).collect();
    Check::new("stale mounts", if stale.is_empty() { "none".into() } else { stale.join(", ") }).unless(
        stale.is_empty(),
        Verdict::Warn,
        "the next start there clears each, and so does `ifs down --force --mount DIR`",
    )
}
