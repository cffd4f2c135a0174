//! `ifs hint`. A hint is an extended attribute, so the kernel checks the caller's rights and the daemon the value.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ifs_launch::pool_paths;
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::args::pool_choice::PoolChoice;
use crate::output;

/// Each key, and what it takes.
const HINTS: [(&str, &str); 4] = [
    ("replicas", "1 to 4"),
    ("placement", "local, stripe, broadcast or with:GROUP"),
    ("tier", "ram or ssd"),
    ("pin", "true or false"),
];

#[derive(clap::Args)]
pub struct Args {
    /// A file, or a directory whose tree inherits the hints
    path: PathBuf,
    /// replicas=K, placement=local|stripe|broadcast|with:GROUP, tier=ram|ssd or pin. KEY= clears; none shows them
    #[arg(value_name = "KEY=VALUE")]
    hints: Vec<String>,
    /// Show them as JSON
    #[arg(long, conflicts_with = "hints")]
    json: bool,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    let path = &args.path;
    pool_paths::stat_inside(&mut args.pool.connect(std::slice::from_ref(path))?, path)?;
    if args.hints.is_empty() {
        return show(path, args.json);
    }
    for hint in &args.hints {
        let (key, value) = hint.split_once('=').unwrap_or((hint, "true"));
        let Some((_, takes)) = HINTS.iter().find(|(known, _)| *known == key) else {
            bail!("{hint:?}: Invalid argument; the hints are replicas, placement, tier and pin");
        };
        let set = match value {
            "" => rustix::fs::removexattr(path, attribute(key)),
            _ => rustix::fs::setxattr(path, attribute(key), value.as_bytes(), XattrFlags::empty()),
        };
        match set {
            Ok(()) | Err(Errno::NODATA) => (),
            Err(Errno::INVAL) => bail!("{hint:?}: Invalid argument; {key} takes {takes}"),
            Err(error) => return Err(error).with_context(|| format!("cannot set {hint:?} on {path:?}")),
        }
    }
    Ok(())
}

fn attribute(key: &str) -> String {
    format!("user.ifs.{key}")
}

fn show(path: &Path, json: bool) -> Result<()> {
    let mut found = std::collections::BTreeMap::new();
    for (key, _) in HINTS {
        let mut value = [0; 512];
        match rustix::fs::getxattr(path, attribute(key), &mut value[..]) {
            Ok(length) => _ = found.insert(key, String::from_utf8_lossy(&value[..length]).into_owned()),
            Err(Errno::NODATA) => (),
            Err(error) => return Err(error).with_context(|| format!("cannot read the hints of {path:?}")),
        }
    }
    if json {
        return output::json(&found);
    }
    found.iter().try_for_each(|(key, value)| output::line(format_args!("{key}={}", output::text(value))))
}
