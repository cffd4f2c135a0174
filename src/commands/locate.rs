//! `ifs locate` shows which nodes hold the bytes of files.

use anyhow::Result;
use serde_json::json;

use crate::args::lists::PathList;
use crate::args::pool_choice::PoolChoice;
use crate::output::{self, size, text};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    paths: PathList,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    let paths = args.paths.required()?;
    let found = paths.iter().zip(args.pool.connect(&paths)?.locate(&paths)?);
    if args.json {
        let files = found.map(|(path, found)| {
            let size = found.as_ref().map(|found| found.size);
            json!({"path": path.to_string_lossy(), "size": size, "nodes": found.unwrap_or_default().nodes})
        });
        return output::json(&json!({"files": files.collect::<Vec<_>>()}));
    }
    let rows = found.map(|(path, found)| match found {
        None => vec![text(path), "missing".into()],
        Some(found) => {
            let nodes = found.nodes.iter().map(|(node, &bytes)| format!("{}: {}", text(node), size(bytes)));
            vec![text(path), size(found.size), nodes.collect::<Vec<_>>().join(", ")]
        }
    });
    output::line(output::table(&["PATH", "SIZE", "NODES"], rows))
}
