//! Works out, from `--overlay` and `--cache`, what a pool attaches and what the job's [`view`](crate::view) binds.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ifs_client::Mount;
use ifs_proto::scratch::Patterns;

use crate::settings::{AbsolutePath, Attachment, Bind, Settings};
use crate::terminal::Usage;

/// The folder of the pool in which they are attached.
const PARENT: &str = ".in-place";
const MAX_FOLDERS: usize = 64;
/// The part of a folder's own name that its name in the pool keeps.
const MAX_NAME_CHARS: usize = 40;

/// `folder` must be free of links. Its name in the pool is the same in every job, so that a checkpoint finds it again.
pub fn attachment(folder: PathBuf, write_back: bool) -> Result<Attachment> {
    let own = String::from_iter(folder.file_name().unwrap_or_default().to_string_lossy().chars().take(MAX_NAME_CHARS));
    let name = format!("{PARENT}/{own}-{:016x}", ifs_proto::hash_bytes(folder.as_os_str().as_bytes())).into();
    Ok(Attachment { folder: AbsolutePath::new(folder)?, name, write_back, in_place: true, scratch: Vec::new() })
}

/// Merges folders that lie in each other, refuses what cannot work, and sets the binds.
pub fn arrange(attachments: &mut Vec<Attachment>, settings: &mut Settings) -> Result<()> {
    let mut asked = Vec::from_iter(attachments.extract_if(.., |it| it.in_place));
    ensure!(asked.len() <= MAX_FOLDERS, Usage(format!("--overlay and --cache take at most {MAX_FOLDERS} folders")));
    asked.sort_by_key(|it| it.folder.components().count());
    let mut kept = Vec::<Attachment>::new();
    for inner in asked {
        check(&inner, settings)?;
        if let Some(outer) = kept.iter_mut().rfind(|outer| inner.folder.starts_with(&outer.folder)) {
            let is_alike = outer.write_back == inner.write_back;
            let both = || Usage(format!("{:?} is given to both --overlay and --cache", &*inner.folder));
            ensure!(is_alike || outer.folder != inner.folder, both());
            if is_alike && merge(outer, &inner)? {
                continue;
            }
        }
        kept.push(inner);
    }
    let is_covered = |path: &PathBuf| kept.iter().any(|it| path.starts_with(&it.folder));
    let real = written_from_outside(settings)
        .filter(is_covered)
        .map(|path| Ok(Bind { path: AbsolutePath::new(path)?, name: None }));
    let pooled = kept.iter().map(|it| Ok(Bind { path: it.folder.clone(), name: Some(OsString::from(&it.name)) }));
    settings.binds = pooled.chain(real).collect::<Result<_>>()?;
    attachments.extend(kept);
    Ok(())
}

fn check(attachment: &Attachment, settings: &Settings) -> Result<()> {
    let (flag, folder) = (if attachment.write_back { "--overlay" } else { "--cache" }, &*attachment.folder);
    let refuse = |fault: &str| Err(Usage(format!("{flag} {folder:?} {fault}")).into());
    let real = |path: Option<&Path>| Mount::resolve(path?);
    if folder == Path::new("/") || ["/proc", "/sys"].iter().any(|system| folder.starts_with(system)) {
        return refuse("would cover the system itself; name the project's folder");
    }
    // A script that starts itself again under `ifs run` would otherwise do so without end.
    if attachment.write_back && Mount::all()?.iter().any(|mount| mount.has_binds() && mount.shows(folder)) {
        return refuse("is in a pool already; inside `ifs run`, start the command without it");
    }
    let own = [
        (Some(settings.ram_dir()), "holds the pool's RAM tier; name a folder below it, or give --ram another"),
        (settings.ssd.as_deref(), "holds the pool's SSD tier; give --ssd a folder outside it"),
        (settings.mount.as_deref(), "holds the pool's mount point; give --mount a folder outside it"),
        (Some(Path::new("/tmp")), "holds the pool's sockets; name a folder below it"),
    ];
    if let Some((_, fault)) = own.iter().find(|(path, _)| real(*path).is_some_and(|path| path.starts_with(folder))) {
        return refuse(fault);
    }
    if [&settings.checkpoint, &settings.restore].iter().any(|dir| real(dir.as_deref()).is_some_and(|dir| dir == folder))
    {
        return refuse("is the checkpoint's folder too; give the checkpoint a folder of its own, which may be inside");
    }
    Ok(())
}

/// Has `outer` serve for `inner` too, so that a file can be renamed from one to the other. That cannot be if `inner`
/// is scratch to `outer`.
fn merge(outer: &mut Attachment, inner: &Attachment) -> Result<bool> {
    let (below, patterns) = (inner.folder.strip_prefix(&outer.folder)?, Patterns::new(&outer.scratch).map_err(Usage)?);
    if below.as_os_str().is_empty() {
        return Ok(true);
    }
    let is_scratch = below.ancestors().any(|dir| !dir.as_os_str().is_empty() && patterns.match_name(dir, true));
    let Some(below) = below.to_str().filter(|_| !is_scratch) else { return Ok(false) };
    let escaped =
        String::from_iter(below.chars().flat_map(|it| "\\*?[]{}".contains(it).then_some('\\').into_iter().chain([it])));
    // Only a pattern with a slash before its end counts from the top. The others follow it so as to keep their order.
    let moved = |pattern: &String| {
        let (sign, rest) = pattern.split_at(usize::from(pattern.starts_with('!')));
        let depth = if rest.trim_end_matches('/').contains('/') { "" } else { "**/" };
        format!("{sign}/{escaped}/{depth}{}", rest.trim_start_matches('/'))
    };
    if inner.scratch.iter().any(|pattern| pattern.trim_end_matches('/').contains('/')) {
        outer.scratch.extend(inner.scratch.iter().map(moved));
    }
    Patterns::new(&outer.scratch).map_err(Usage)?;
    Ok(true)
}

/// The checkpoint and the job's log are written past the pool, so the job must see the real ones.
fn written_from_outside(settings: &Settings) -> impl Iterator<Item = PathBuf> {
    let logs = ["/proc/self/fd/1", "/proc/self/fd/2"].into_iter().filter_map(|stream| fs::canonicalize(stream).ok());
    let checkpoints =
        [&settings.checkpoint, &settings.restore].into_iter().flatten().filter_map(|dir| Mount::resolve(dir));
    let mut all = Vec::from_iter(logs.filter(|log| log.is_file()).chain(checkpoints));
    all.dedup();
    all.into_iter()
}
