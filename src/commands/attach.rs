//! `ifs attach` shows a folder of the global file system in the pool.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ifs_client::{Client, Mount};
use ifs_launch::machine;
use ifs_launch::pool_paths::{self, MountPoints};
use ifs_proto::control::Command;

use crate::args::pool_choice::PoolChoice;
use crate::args::scratch::ScratchFlags;

#[derive(clap::Args)]
pub struct Args {
    /// Make it writable; changes reach the folder in the background
    #[arg(long)]
    write_back: bool,
    #[command(flatten)]
    scratch: ScratchFlags,
    /// The job sees the folder at its own path, so symbolic links keep their text
    #[arg(long, hide = true)]
    in_place: bool,
    /// Has no effect: attaching the same folder at the same place again always succeeds
    #[arg(long, hide = true)]
    if_missing: bool,
    /// A folder of the global file system
    source: PathBuf,
    /// Where it appears in the pool: a new or empty directory
    path: PathBuf,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    let target = args.source.canonicalize().unwrap_or_else(|_| args.source.clone());
    let scratch = args.scratch.read(args.write_back.then_some(&*target).as_slice())?;
    let mut client = args.pool.connect(std::slice::from_ref(&args.path))?;
    let path = Mount::resolve(&args.path).with_context(|| format!("{:?} is not a usable path", args.path))?;
    let inside = MountPoints::of(&mut client)?.inside(&path).is_some();
    ensure!(inside, "{:?} is not in the pool at {:?}", args.path, client.mount().path());
    let source = pool_paths::resolve_outside(&mut client, &args.source)?;
    if args.write_back {
        fs::create_dir_all(&source).with_context(|| format!("cannot create {:?}", args.source))?;
    }
    machine::check_searchable(&source).with_context(|| format!("cannot attach {:?}", args.source))?;
    let new: Vec<_> = path.ancestors().take_while(|dir| !dir.exists()).collect();
    let attached = attach(&mut client, source, &path, &args, scratch);
    if attached.is_err() {
        new.into_iter().for_each(|dir| _ = fs::remove_dir(dir));
    }
    attached.with_context(|| format!("cannot attach at {:?}", args.path))
}

fn attach(client: &mut Client, source: PathBuf, path: &Path, args: &Args, scratch: Vec<String>) -> Result<()> {
    fs::create_dir_all(path)?;
    let inode = pool_paths::stat_inside(client, path)?.ino();
    let &Args { write_back, in_place, .. } = args;
    Ok(client.call(&Command::Attach { source: source.into(), inode, write_back, in_place, scratch })?)
}
