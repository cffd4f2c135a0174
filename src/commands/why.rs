//! `ifs why` shows the task that made a file, and those behind it.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ifs_launch::pool_paths;
use ifs_proto::control::Command;
use ifs_proto::history::{Lineage, PastTask};
use serde_json::json;

use crate::args::pool_choice::PoolChoice;
use crate::output;

/// The most inputs or outputs of one task that the text names.
const MAX_NAMED: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    /// A regular file in the pool, which may be lost
    path: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print a graph for Graphviz
    #[arg(long, conflicts_with = "json")]
    dot: bool,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(Args { path, json, dot, pool }: Args) -> Result<()> {
    let mut client = pool.connect(std::slice::from_ref(&path))?;
    let info = pool_paths::stat_inside(&mut client, &path)?;
    ensure!(info.is_file(), "{path:?} is not a regular file");
    let Lineage { tasks, is_cut_short } = client.call(&Command::Why { inode: info.ino() })?;
    if is_cut_short {
        output::note(format_args!("there are more tasks behind {path:?} than these {}", tasks.len()));
    }
    match () {
        () if json => output::json(&json!({"tasks": tasks})),
        () if dot => output::line(graph(&tasks)),
        () if tasks.is_empty() => output::line(format_args!("no task has made {} as it is now", output::text(path))),
        () => output::line(Vec::from_iter(tasks.iter().map(describe)).join("\n\n")),
    }
}

fn command(task: &PastTask) -> String {
    let quoted = task.argv.iter().map(|word| shlex::try_quote(word).unwrap_or(word.into()));
    output::text(Vec::from_iter(quoted).join(" "))
}

fn describe(task: &PastTask) -> String {
    let PastTask { id, node, seconds, status, cwd, .. } = task;
    let mut lines = vec![
        command(task),
        format!(
            "  task {} on {} in {}: status {status} after {seconds:.1} s",
            id.0,
            output::text(node),
            output::text(cwd)
        ),
    ];
    for (verb, paths) in [("read ", &task.inputs), ("wrote", &task.outputs)] {
        let near = |path: &String| output::text(path.strip_prefix(&format!("{cwd}/")).unwrap_or(path));
        lines.extend(paths.iter().take(MAX_NAMED).map(|path| format!("  {verb} {}", near(path))));
        lines.extend((paths.len() > MAX_NAMED).then(|| format!("  {verb} {} more", paths.len() - MAX_NAMED)));
    }
    lines.extend(task.doubts.iter().map(|doubt| format!("  --once never skips it: {doubt}")));
    lines.join("\n")
}

fn graph(tasks: &[PastTask]) -> String {
    // Graphviz reads entities in labels too.
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;"));
    let files =
        Vec::from_iter(BTreeSet::from_iter(tasks.iter().flat_map(|task| task.inputs.iter().chain(&task.outputs))));
    let number = |path| files.binary_search(&path).unwrap_or_default();
    let mut lines =
        Vec::from_iter(files.iter().map(|path| format!("f{} [label={}]", number(path), quoted(&output::text(path)))));
    for task in tasks {
        let id = task.id.0;
        lines.push(format!("t{id} [shape=box, label={}]", quoted(&command(task))));
        lines.extend(task.inputs.iter().map(|path| format!("f{} -> t{id}", number(path))));
        lines.extend(task.outputs.iter().map(|path| format!("t{id} -> f{}", number(path))));
    }
    format!("digraph why {{\n{}}}", String::from_iter(lines.iter().map(|line| format!("  {line};\n"))))
}
