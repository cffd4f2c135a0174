//! Telling which names of a write-back folder are scratch.
//!
//! Each inode records which of its names are. Whoever makes a name decides that, by the directory's own record and the
//! folder's patterns. After a directory's rename, write-back corrects the records below it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use ifs_proto::limits::MAX_DEPTH;
use ifs_proto::scratch::Patterns;
use ifs_proto::{Attachment, Destination, Error, Inode, Origin, Result};

use super::Namespace;

/// Compiled patterns are kept for this many lists.
const MAX_COMPILED: usize = 64;

pub type Compiled = Vec<(Vec<String>, Arc<Patterns>)>;

/// Decides for the names in one directory.
#[derive(Default)]
pub struct ScratchRule {
    /// The directory is scratch itself.
    covers_all: bool,
    patterns: Option<Arc<Patterns>>,
    /// From the folder's top. Where no pattern names parents, any one name stands for all directories below the top.
    dir: PathBuf,
}

impl ScratchRule {
    pub fn covers(&self, name: &[u8], is_dir: bool) -> bool {
        let matches = |patterns: &Arc<Patterns>| patterns.match_name(&self.dir.join(OsStr::from_bytes(name)), is_dir);
        self.covers_all || self.patterns.as_ref().is_some_and(matches)
    }

    /// Whether the directory's path has a bearing on what is scratch below it.
    pub fn depends_on_path(&self) -> bool {
        self.patterns.as_ref().is_some_and(|patterns| patterns.may_reach_below(&self.dir))
    }
}

impl Namespace {
    /// `None` if the folder has no scratch.
    pub async fn patterns(&self, attachment: Attachment) -> Result<Option<Arc<Patterns>>> {
        if !attachment.writable {
            return Ok(None);
        }
        let root = self.inode(attachment.root).await?;
        let Some(list) = root.rules().map(|rules| &rules.scratch).filter(|list| !list.is_empty()) else {
            return Ok(None);
        };
        let mut compiled = self.compiled.lock();
        if let Some((_, patterns)) = compiled.iter().find(|known| known.0 == *list) {
            return Ok(Some(patterns.clone()));
        }
        let patterns = Arc::new(Patterns::new(list).map_err(Error::Failed)?);
        compiled.truncate(MAX_COMPILED - 1);
        compiled.insert(0, (list.clone(), patterns.clone()));
        Ok(Some(patterns))
    }

    pub async fn scratch_rule(&self, dir: &Inode) -> Result<ScratchRule> {
        let Some(origin) = dir.origin() else { return Ok(ScratchRule::default()) };
        if origin.is_scratch() {
            return Ok(ScratchRule { covers_all: true, ..ScratchRule::default() });
        }
        let patterns = self.patterns(origin.attachment).await?;
        let dir = match &patterns {
            Some(patterns) if patterns.name_parents() => self.path_in_folder(origin).await?,
            Some(_) if origin.root_path.is_none() => "below".into(),
            _ => PathBuf::new(),
        };
        Ok(ScratchRule { covers_all: false, patterns, dir })
    }

    async fn path_in_folder(&self, dir: &Origin) -> Result<PathBuf> {
        let (mut names, mut next) = (Vec::new(), dir.mount_names().next().cloned());
        while let Some(place) = next {
            let above = match self.inode(place.dir).await {
                // A directory on the way has been moved since it was read.
                Err(Error::Stale) => return Err(Error::Conflict),
                _ if names.len() > MAX_DEPTH => return Err(Error::NameTooLong),
                above => above?,
            };
            next = above.origin().and_then(|origin| origin.mount_names().next().cloned());
            names.push(place.name);
        }
        Ok(names.iter().rev().map(|name| OsStr::from_bytes(name)).collect())
    }

    /// What an inode that gets this name becomes part of. `None` outside the attached folders.
    pub(super) async fn destination(&self, dir: &Inode, name: &[u8], is_dir: bool) -> Result<Option<Destination>> {
        let Some(attachment) = dir.attachment() else { return Ok(None) };
        let rule = Box::pin(self.scratch_rule(dir)).await?;
        let affects_below = is_dir && rule.patterns.as_ref().is_some_and(|patterns| patterns.name_parents());
        Ok(Some(Destination { attachment, is_scratch: rule.covers(name, is_dir), affects_below }))
    }
}
