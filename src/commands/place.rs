//! `ifs place` picks the node for one task, or for each of a stream of them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::{iter, thread};

use anyhow::{Context, Result, anyhow, ensure};
use scheduler_hook::{Candidate, Placer};
use serde_json::{Value, json};

use crate::args::lists::PathList;
use crate::args::pool_choice::PoolChoice;
use crate::args::requirements::{Requirements, TaskLine, complaint};
use crate::output::{self, Usage};

const MAX_LINE_BYTES: u64 = 64 << 20;
/// Tasks that have arrived together are looked up together, up to this many.
const MAX_BATCH: usize = 32_768;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    paths: PathList,
    /// Place many tasks: lines of {"id", "inputs", "seconds"?} in, {"id", "node"} out; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["paths", "from", "count"])]
    tasks: Option<PathBuf>,
    /// Pick N different nodes, and print them as a hostfile
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    count: Option<u32>,
    #[command(flatten)]
    requirements: Requirements,
    /// Print the whole ranking as JSON, and count the task toward no node's load
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(file) = &args.tasks {
        return place_stream(file, &args.requirements, &args.pool);
    }
    let is_described = args.paths.is_given() || args.requirements.is_given() || args.count.is_some();
    ensure!(is_described, Usage("give the task's input PATHs, or --tasks FILE".into()));
    let paths = args.paths.read()?;
    let mut placer = Placer::new(args.pool.connect(&paths)?);
    let (task, count) = (args.requirements.task(paths), args.count.map(|count| count as usize));
    if args.json {
        let mut ranked = placer.rank_at_least(&task, count.unwrap_or(1))?;
        ranked.truncate(count.unwrap_or(usize::MAX));
        return output::json(&json!({"nodes": ranking(&ranked)}));
    }
    placer.book(&task, count.unwrap_or(1))?.iter().try_for_each(|node| output::line(output::text(&node.name)))
}

pub fn ranking(nodes: &[Candidate]) -> Value {
    nodes
        .iter()
        .map(|node| json!({"name": node.name, "local_bytes": node.local_bytes, "seconds": node.seconds}))
        .collect()
}

/// Answers all that came before a line that cannot be read. A task that fits nowhere gets `"node": null`.
fn place_stream(file: &Path, requirements: &Requirements, pool: &PoolChoice) -> Result<()> {
    let source: Box<dyn Read + Send> = if file == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(file).with_context(|| format!("cannot read {file:?}"))?)
    };
    let (sender, arrived) = mpsc::sync_channel(MAX_BATCH);
    let reader = thread::spawn(move || read_tasks(BufReader::new(source), &sender));
    let mut arrivals = arrived.iter().peekable();
    if let Some(first) = arrivals.peek() {
        let inputs: Vec<PathBuf> = first.inputs.iter().map(|path| path.0.clone()).collect();
        let mut placer = Placer::new(pool.connect(&inputs)?);
        for next in arrivals {
            let batch = iter::once(next).chain(arrived.try_iter().take(MAX_BATCH));
            let (ids, tasks): (Vec<_>, Vec<_>) =
                batch.map(|mut line| (line.id.take(), line.task(requirements))).unzip();
            let mut answers = Vec::new();
            for (id, placed) in ids.iter().zip(placer.place_all(&tasks)?) {
                let id = id.as_ref().map_or("null", |id| id.get());
                match placed {
                    Ok(placement) => writeln!(answers, r#"{{"id":{id},"node":{}}}"#, json!(placement.node))?,
                    Err(error) => {
                        writeln!(answers, r#"{{"id":{id},"node":null,"error":{}}}"#, json!(error.to_string()))?;
                    }
                }
            }
            io::stdout().write_all(&answers)?;
        }
    }
    reader.join().unwrap_or_else(|bug| std::panic::resume_unwind(bug)).with_context(|| format!("{file:?}"))
}

fn read_tasks(mut source: impl BufRead, tasks: &SyncSender<TaskLine>) -> Result<()> {
    let mut line = Vec::new();
    for number in 1u64.. {
        line.clear();
        if (&mut source).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        ensure!(line.len() as u64 <= MAX_LINE_BYTES, "line {number} is longer than the limit of 64 MiB");
        ensure!(!line.contains(&0), "line {number} holds NUL bytes: save the list as UTF-8");
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        ensure!(!text.starts_with(b"["), "line {number} starts an array: give one task a line, as `jq -c '.[]'` does");
        let example = r#"{"id": 1, "inputs": ["a"]}"#;
        ensure!(matches!(text, [] | [b'{', ..]), "line {number} is not a JSON object such as {example}");
        for task in serde_json::Deserializer::from_slice(text).into_iter::<TaskLine>() {
            let task = task.map_err(|error| anyhow!("line {number}: {}", complaint(&error)))?;
            ensure!(task.id.is_some(), "line {number}: missing field `id`");
            tasks.send(task).map_err(|_| anyhow!("the answers have ended"))?;
        }
    }
    Ok(())
}
