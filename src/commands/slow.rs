//! `ifs slow` shows the nodes' forecasts, and shows or changes what makes a node slow.

use anyhow::Result;
use ifs_proto::control::{Command, PoolStatus};
use ifs_proto::load::SlowRule;
use serde_json::json;

use crate::args::pool_choice::PoolChoice;
use crate::args::slow::SlowFlags;
use crate::output::{self, size, text};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pool: PoolChoice,
    #[command(flatten)]
    flags: SlowFlags,
}

pub fn run(args: Args) -> Result<()> {
    let mut client = args.pool.connect(&[])?;
    let rule: SlowRule = client.query(&Command::Slow(args.flags.change()))?;
    let nodes = client.query::<PoolStatus>(&Command::Status)?.nodes;
    let nodes = nodes.iter().filter_map(|node| Some((node, &node.report.as_ref()?.load)));
    if args.json {
        let nodes = nodes.map(|(node, load)| {
            json!({
                "name": node.name,
                "state": node.state,
                "service_seconds": load.service_seconds,
                "cores": load.cores,
                "busy_cores": load.busy_cores,
                "free_memory_bytes": load.free_memory_bytes,
                "fetch_bytes_per_second": load.fetch_bytes_per_second,
            })
        });
        return output::json(&json!({
            "period_seconds": rule.period.as_secs_f64(),
            "share": rule.share,
            "periods": rule.periods,
            "drain": rule.drain,
            "nodes": nodes.collect::<Vec<_>>(),
        }));
    }
    let rows = nodes.map(|(node, load)| {
        vec![
            text(&node.name),
            format!("{:?}", node.state).to_lowercase(),
            load.service_seconds.map_or("-".into(), |seconds| format!("{:.1} ms", seconds * 1e3)),
            format!("{:.1} of {}", load.busy_cores, load.cores),
            size(load.free_memory_bytes),
            load.fetch_bytes_per_second.map_or("-".into(), |rate| format!("{}/s", size(rate as u64))),
        ]
    });
    output::line(output::table(&["NODE", "STATE", "SERVICE", "BUSY CORES", "FREE MEMORY", "FETCHES AT"], rows))?;
    output::line(format_args!(
        "\nA node is slow after {} periods of {} at {:.0}% worse than its history and its peers, and is {}.",
        rule.periods,
        humantime::format_duration(rule.period),
        rule.share * 100.0,
        if rule.drain { "then drained" } else { "not drained" },
    ))
}
