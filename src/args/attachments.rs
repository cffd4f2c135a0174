//! Reads `--input SOURCE[:NAME]` and `--output TARGET[:NAME]`, and checks the folders that they name.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ifs_launch::machine;
use ifs_launch::settings::{AbsolutePath, Attachment};

use super::scratch::ScratchFlags;
use crate::output::Usage;

/// Checks them all, so that a mistake shows before any node starts.
pub fn parse(inputs: &[OsString], outputs: &[OsString]) -> Result<Vec<Attachment>> {
    let mut all: Vec<Attachment> = Vec::new();
    for (word, write_back) in inputs.iter().map(|word| (word, false)).chain(outputs.iter().map(|word| (word, true))) {
        let flag = if write_back { "--output" } else { "--input" };
        let new = one(word, write_back).with_context(|| format!("{flag} {word:?}"))?;
        let holds = |outer: &Attachment, inner: &Attachment| Path::new(&inner.name).starts_with(&outer.name);
        let clash = all.iter().any(|old| holds(old, &new) || holds(&new, old));
        ensure!(!clash, Usage(format!("{flag} {word:?}: the name {:?} is taken; add :NAME", new.name)));
        all.push(new);
    }
    Ok(all)
}

fn one(word: &OsStr, write_back: bool) -> Result<Attachment> {
    let bytes = word.as_bytes();
    let colon = bytes.iter().rposition(|&byte| byte == b':').filter(|_| !Path::new(word).exists());
    let folder = std::path::absolute(OsStr::from_bytes(&bytes[..colon.unwrap_or(bytes.len())]))?;
    let name = match colon {
        Some(at) => PathBuf::from(OsStr::from_bytes(&bytes[at + 1..])),
        None => folder.file_name().unwrap_or_default().into(),
    };
    let plain = name.file_name().is_some() && name.components().all(|step| matches!(step, Component::Normal(_)));
    ensure!(plain, Usage("it needs a :NAME, which is a relative path without `..`".into()));
    if write_back {
        std::fs::create_dir_all(&folder)?;
    }
    machine::check_searchable(&folder)?;
    ensure!(!write_back || machine::is_writable(&folder), "cannot write there");
    let name = name.components().collect::<PathBuf>().into();
    let folder = AbsolutePath::new(folder.canonicalize()?)?;
    Ok(Attachment { folder, name, write_back, in_place: false, scratch: Vec::new() })
}

/// Gives the patterns to every folder that is written back to.
pub fn set_scratch(attachments: &mut [Attachment], flags: &ScratchFlags) -> Result<()> {
    let targets: Vec<_> = attachments.iter().filter(|it| it.write_back).map(|it| &*it.folder).collect();
    let patterns = flags.read(&targets)?;
    attachments.iter_mut().filter(|it| it.write_back).for_each(|it| it.scratch = patterns.clone());
    Ok(())
}
