//! `ifs doctor` checks what this machine lacks, and names the cure.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use ifs_client::Mount;
use ifs_launch::network;
use ifs_launch::{machine, mounts, userns};
use serde::Serialize;

use crate::output::{self, size};

const OLDEST_KERNEL: [u32; 2] = [4, 18];
const AMPLE_SOCKET_BUFFER_BYTES: u64 = 2 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Pools work, with less comfort or speed.
    Warn,
    /// No pool can start.
    Fail,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    state: Verdict,
    detail: String,
    cure: Option<&'static str>,
}

impl Check {
    fn new(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, state: Verdict::Ok, detail: detail.into(), cure: None }
    }

    fn unless(self, good: bool, state: Verdict, cure: &'static str) -> Self {
        if good { self } else { Self { state, cure: Some(cure), ..self } }
    }
}

pub fn run(args: Args) -> Result<()> {
    let checks = [kernel(), device(), mounting(), other_users(), ram(), addresses(), socket_buffers(), stale_mounts()];
    let usable = checks.iter().all(|check| check.state != Verdict::Fail);
    if args.json {
        return output::json(&serde_json::json!({"ok": usable, "checks": checks}));
    }
    for Check { name, state, detail, cure } in &checks {
        let verdict = match state {
            Verdict::Ok => "ok",
            Verdict::Warn => "warn",
            Verdict::Fail => "FAIL",
        };
        output::line(format_args!("{verdict:4}  {name}: {}", output::text(detail)))?;
        cure.iter().try_for_each(|cure| output::line(format_args!("      {cure}")))?;
    }
    ensure!(usable, "no pool can start on this machine");
    Ok(())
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
    if !userns::is_needed() {
        return Check::new("mounting", "allowed, directly or through fusermount3");
    }
    let tried = machine::own_program().and_then(|ifs| Ok(Command::new(ifs).args(["internal", "userns"]).output()?));
    match tried.is_ok_and(|done| done.status.success()) {
        true => Check::new("mounting", "no setuid fusermount3, so `ifs run` uses a user namespace").unless(
            false,
            Verdict::Warn,
            "for `ifs up` and `ifs daemon`, ask for the fuse3 package",
        ),
        false => Check::new("mounting", "no setuid fusermount3, and user namespaces are refused").unless(
            false,
            Verdict::Fail,
            "ask for the fuse3 package, or for `sysctl user.max_user_namespaces=1000`",
        ),
    }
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
    Check::new("RAM tier", detail).unless(free >= 256 << 20, Verdict::Warn, "give --ram a larger tmpfs, or add --ssd")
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
