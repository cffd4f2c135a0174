//! `ifs ps` lists the tasks that wait or run.

use anyhow::Result;
use ifs_proto::control::Command;
use ifs_proto::tasks::{TaskState, TaskStatus};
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
    let tasks: Vec<TaskStatus> = args.pool.connect(&[])?.query(&Command::Tasks)?;
    if args.json {
        return output::json(&json!({"tasks": tasks}));
    }
    let row = |TaskStatus { id, node, argv, state, seconds }| {
        let state = if state == TaskState::Running { "running" } else { "waiting" };
        vec![id.0.to_string(), output::text(node), state.into(), format!("{seconds:.1}"), output::text(argv.join(" "))]
    };
    output::line(output::table(&["ID", "NODE", "STATE", "SECONDS", "COMMAND"], tasks.into_iter().map(row)))
}
