//! Writes output files so that they appear whole or not at all.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ifs_client::Mount;
use tempfile::NamedTempFile;

/// A hidden file beside its destination. It is removed unless it is published.
pub struct PendingFile {
    pub file: NamedTempFile,
    destination: PathBuf,
}

impl PendingFile {
    /// The file gets the destination's extension, from which many programs take the format.
    pub fn beside(output: &Path) -> Result<Self> {
        let destination = Mount::resolve(output).with_context(|| format!("{output:?} is not a usable path"))?;
        ensure!(destination.metadata().map_or(true, |info| info.is_file()), "{output:?} is not a regular file");
        let folder = destination.parent().unwrap_or(Path::new("/"));
        ensure!(folder.is_dir(), "cannot write {output:?}: there is no folder {folder:?}");
        let suffix = extension(output);
        let mut builder = tempfile::Builder::new();
        builder.prefix(".ifs-draft-").suffix(&suffix).permissions(Permissions::from_mode(0o666));
        Ok(Self { file: builder.tempfile_in(folder).with_context(|| format!("cannot write {output:?}"))?, destination })
    }

    /// Renames whatever is at the pending file's path by now over the destination.
    pub fn publish(self) -> Result<()> {
        let attempt = || -> std::io::Result<()> {
            std::fs::File::open(self.file.path())?.sync_all()?;
            self.file.persist(&self.destination)?;
            Ok(())
        };
        attempt().with_context(|| format!("cannot write {:?}", self.destination))
    }
}

/// Gives the extension with its dot, or nothing if there is none of a usual length.
pub fn extension(path: &Path) -> String {
    let usual = path.extension().and_then(|text| text.to_str()).filter(|text| text.len() <= 16);
    usual.map(|text| format!(".{text}")).unwrap_or_default()
}
