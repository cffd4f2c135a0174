//! `ifs status` shows the nodes as a table, as JSON, or in Prometheus's text format.

use std::fmt::Write;
use std::process::ExitCode;

use anyhow::Result;
use ifs_client::{Node, NodeState, Space, Status};
use ifs_launch::remote_pool;
use ifs_proto::control::{Command, NodeJobs};

use crate::args::pool_choice::PoolChoice;
use crate::output::{self, size, text};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print metrics for a Prometheus scraper
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
    /// Print the names of the nodes that are up, one a line
    #[arg(long, conflicts_with_all = ["json", "prometheus"])]
    names: bool,
    /// List each daemon's background jobs
    #[arg(long, conflicts_with_all = ["prometheus", "names"])]
    jobs: bool,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(status) = remote_pool::forward(args.pool.named())? {
        return Ok(status);
    }
    if args.jobs {
        return print_jobs(args.pool.connect(&[])?.query(&Command::Jobs)?, args.json).map(|()| ExitCode::SUCCESS);
    }
    let mut status = args.pool.connect(&[])?.status()?;
    if !args.json {
        sort_by_name(&mut status);
    }
    if args.json {
        output::json(&status)?;
    } else if args.prometheus {
        output::line(metrics(&status)?.trim_end())?;
    } else if args.names {
        let mut up = status.nodes.iter().filter(|node| node.state == NodeState::Up);
        up.try_for_each(|node| output::line(text(&node.name)))?;
    } else {
        output::line(table(&status))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn print_jobs(nodes: Vec<NodeJobs>, json: bool) -> Result<()> {
    if json {
        return output::json(&serde_json::json!({"nodes": nodes}));
    }
    let rows = nodes.iter().flat_map(|node| {
        let jobs = node.jobs.iter();
        jobs.map(|(job, count)| vec![text(&node.name), text(job), count.running.to_string(), count.started.to_string()])
    });
    output::line(output::table(&["NODE", "JOB", "RUNNING", "STARTED"], rows))
}

/// Sorts `n2` before `n10`. Nodes join in any order, and scripts share out work by this list.
pub fn sort_by_name(status: &mut Status) {
    status.nodes.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
}

fn table(status: &Status) -> String {
    let rows = status.nodes.iter().map(|node| {
        let bytes = [node.local_read_bytes, node.remote_read_bytes, node.global_read_bytes, node.written_bytes];
        node_columns(node).into_iter().chain(bytes.map(size)).chain([backlog(node)]).collect()
    });
    let header = ["NODE", "STATE", "RAM", "SSD", "READ LOCAL", "REMOTE", "GLOBAL", "WRITTEN", "UNSAVED"];
    format!("{}\n{}\ndegraded: {}", output::table(&header, rows), global_traffic(status), status.degraded)
}

/// Sums up the whole pool's dealings with the global file system in one line.
fn global_traffic(status: &Status) -> String {
    let total = |figure: fn(&Node) -> u64| status.nodes.iter().map(figure).sum::<u64>();
    let count = |figure, noun| output::count(total(figure) as usize, noun);
    format!(
        "global file system: {}; {} read, {} of cache hits; {} saved ({}), {} waiting ({})",
        count(|node| node.global_calls, "call"),
        size(total(|node| node.global_read_bytes)),
        size(total(|node| node.cache_hit_bytes)),
        count(|node| node.saved_files, "file"),
        size(total(|node| node.global_written_bytes)),
        total(|node| node.unsaved_files),
        size(total(|node| node.unsaved_bytes)),
    )
}

/// Formats a node's name, state, RAM and SSD.
pub fn node_columns(node: &Node) -> [String; 4] {
    let space = |tier: Space| match tier.size_bytes {
        0 => "-".into(),
        whole => format!("{} / {}", size(tier.used_bytes), size(whole)),
    };
    [text(&node.name), node.state.to_string(), space(node.ram), space(node.ssd)]
}

pub fn backlog(node: &Node) -> String {
    match node.unsaved_files {
        0 => "-".into(),
        files => format!("{}, {}", output::count(files as usize, "file"), size(node.unsaved_bytes)),
    }
}

/// A metric's name and help, and a node's samples: further labels, and the value. Names in `_total` are counters.
type Family = (&'static str, &'static str, fn(&Node) -> Vec<(&'static str, u64)>);

const FAMILIES: [Family; 14] = [
    ("node_state", "1 for the state that the node is in", |node| {
        let states = [
            (",state=\"up\"", NodeState::Up),
            (",state=\"slow\"", NodeState::Slow),
            (",state=\"draining\"", NodeState::Draining),
            (",state=\"down\"", NodeState::Down),
        ];
        states.map(|(label, state)| (label, u64::from(node.state == state))).into()
    }),
    ("size_bytes", "Space given to the tier", |node| by_tier(node, |tier| tier.size_bytes)),
    ("used_bytes", "Bytes that cannot be evicted", |node| by_tier(node, |tier| tier.used_bytes)),
    ("cached_bytes", "Copies that give way to new data", |node| by_tier(node, |tier| tier.cached_bytes)),
    ("read_bytes_total", "Bytes read, by where they came from", |node| {
        vec![
            (",source=\"local\"", node.local_read_bytes),
            (",source=\"remote\"", node.remote_read_bytes),
            (",source=\"global\"", node.global_read_bytes),
        ]
    }),
    ("written_bytes_total", "Bytes written through the mount", |node| vec![("", node.written_bytes)]),
    ("sent_bytes_total", "Bytes served to other nodes", |node| vec![("", node.sent_bytes)]),
    ("requests_total", "File calls answered", |node| vec![("", node.requests)]),
    ("global_calls_total", "Calls to the global file system", |node| vec![("", node.global_calls)]),
    ("global_written_bytes_total", "Bytes written back", |node| vec![("", node.global_written_bytes)]),
    ("saved_files_total", "Files written back", |node| vec![("", node.saved_files)]),
    ("cache_hit_bytes_total", "Bytes of attached files read from the pool", |node| vec![("", node.cache_hit_bytes)]),
    ("unsaved_files", "Files that wait for write-back", |node| vec![("", node.unsaved_files)]),
    ("unsaved_bytes", "Bytes that wait for write-back", |node| vec![("", node.unsaved_bytes)]),
];

fn by_tier(node: &Node, figure: fn(Space) -> u64) -> Vec<(&'static str, u64)> {
    vec![(",tier=\"ram\"", figure(node.ram)), (",tier=\"ssd\"", figure(node.ssd))]
}

fn metrics(status: &Status) -> Result<String> {
    let mut page = String::from("# HELP ifs_degraded Files, logs and voters that lack a copy or stand-in\n");
    writeln!(page, "# TYPE ifs_degraded gauge\nifs_degraded {}", status.degraded)?;
    for (name, help, samples) in FAMILIES {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        writeln!(page, "# HELP ifs_{name} {help}\n# TYPE ifs_{name} {kind}")?;
        // Zeros for a node that did not answer would read as a counter's reset.
        for node in status.nodes.iter().filter(|node| node.mounted || name == "node_state") {
            let label = text(&node.name).replace('\\', "\\\\").replace('"', "\\\"");
            for (labels, value) in samples(node) {
                writeln!(page, "ifs_{name}{{node=\"{label}\"{labels}}} {value}")?;
            }
        }
    }
    Ok(page)
}
