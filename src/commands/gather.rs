//! `ifs gather`.

use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::lists::PathList;
use crate::output::Usage;
use crate::pending_file::PendingFile;
use crate::pool::PoolChoice;
use crate::{archive, signals};

#[derive(clap::Args)]
pub struct Args {
    /// The tar to write, in or outside the pool; - is standard output
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Files fetched at once
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: u16,
    #[command(flatten)]
    paths: PathList,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    let paths = args.paths.required()?;
    args.pool.connect(&paths)?;
    let pack = |sink: &File| {
        let own = [sink.metadata(), args.output.metadata()].into_iter().flatten().filter(|info| info.is_file());
        let own: Vec<_> = own.map(|info| (info.dev(), info.ino())).collect();
        let style = ProgressStyle::with_template("{spinner} {bytes} {bytes_per_sec}")?;
        let bar = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
        let sink: &mut dyn Write = &mut BufWriter::with_capacity(1 << 20, sink);
        archive::pack(&paths, &own, args.jobs.into(), sink, |bytes| bar.inc(bytes))
    };
    if args.output == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), Usage("a tar is not for a terminal; redirect standard output".into()));
        return pack(&io::stdout().as_fd().try_clone_to_owned()?.into());
    }
    if args.output.metadata().is_ok_and(|info| !info.is_file()) {
        return pack(&File::create(&args.output).with_context(|| format!("cannot write {:?}", args.output))?);
    }
    let pending = PendingFile::beside(&args.output)?;
    let unfinished = pending.file.path().to_owned();
    signals::on(&signals::ENDING, move |caught| {
        let _ = fs::remove_file(&unfinished);
        let _ = signal_hook::low_level::emulate_default_handler(caught.signal.as_raw());
    })?;
    pack(pending.file.as_file())?;
    pending.publish()
}
