//! `ifs lost` lists the files with bytes that no live node holds.

use anyhow::Result;
use ifs_proto::control::{Command, LostFile};
use serde_json::json;

use crate::args::pool_choice::PoolChoice;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    let mut client = args.pool.connect(&[])?;
    let mut files: Vec<LostFile> = client.call(&Command::Lost)?;
    files.sort_by(|a, b| a.path.cmp(&b.path));
    let path = |file: &LostFile| client.mount().path().join(&file.path);
    if !args.json {
        return files.iter().try_for_each(|file| output::line(output::text(path(file))));
    }
    let entry = |file| json!({"path": path(file).to_string_lossy(), "size": file.size, "lost_bytes": file.lost_bytes});
    output::json(&json!({"files": files.iter().map(entry).collect::<Vec<_>>()}))
}
