//! Packs files into one tar, and puts that where the user asked for it.

use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ifs_launch::signals;
use ifs_launch::terminal::Usage;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::archive;
use crate::pending_file::PendingFile;

/// Fetches `jobs` files at once. An `output` of `-` is standard output, and a regular file appears whole or not at all.
pub fn gather(paths: &[PathBuf], output: &Path, jobs: usize) -> Result<()> {
    let pack = |sink: &File| {
        let own = [sink.metadata(), output.metadata()].into_iter().flatten().filter(|info| info.is_file());
        let own: Vec<_> = own.map(|info| (info.dev(), info.ino())).collect();
        let style = ProgressStyle::with_template("{spinner} {bytes} {bytes_per_sec}")?;
        let bar = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
        let sink: &mut dyn Write = &mut BufWriter::with_capacity(1 << 20, sink);
        archive::pack(paths, &own, jobs, sink, |bytes| bar.inc(bytes))
    };
    if output == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), Usage("a tar is not for a terminal; redirect standard output".into()));
        return pack(&io::stdout().as_fd().try_clone_to_owned()?.into());
    }
    if output.metadata().is_ok_and(|info| !info.is_file()) {
        return pack(&File::create(output).with_context(|| format!("cannot write {:?}", output))?);
    }
    let pending = PendingFile::beside(output)?;
    let unfinished = pending.file.path().to_owned();
    signals::on(&signals::ENDING, move |caught| {
        let _ = fs::remove_file(&unfinished);
        let _ = signal_hook::low_level::emulate_default_handler(caught.signal.as_raw());
    })?;
    pack(pending.file.as_file())?;
    pending.publish()
}
