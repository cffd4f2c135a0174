//! `ifs queries`, the Python package's connection: each line in is a [`Question`], and each line out is
//! `{"done": ANSWER}` or `{"error": TEXT}`. Wheel and binary are installed apart, so questions and keys are only added.

use std::collections::HashMap;
use std::io::{self, BufRead};
use std::net::SocketAddr;

use anyhow::{Result, anyhow};
use ifs_proto::control::{Command, Identity, NodeStatus, PoolStatus};
use scheduler_hook::{Placement, Placer};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::args::pool_choice::PoolChoice;
use crate::args::requirements::{JsonPath, Requirements, TaskLine, complaint};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pool: PoolChoice,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Question {
    Locate(Vec<JsonPath>),
    Rank(TaskLine),
    /// With a key, the task counts until that key is finished.
    Place {
        task: TaskLine,
        key: Option<String>,
    },
    Finish(String),
    Nodes,
}

pub fn run(args: Args) -> Result<()> {
    let mut placer = Placer::new(args.pool.connect(&[])?);
    let mut unfinished = HashMap::new();
    for line in io::stdin().lock().split(b'\n') {
        let question = serde_json::from_slice(&line?).map_err(|error| anyhow!(complaint(&error)));
        match question.and_then(|question| answer(question, &mut placer, &mut unfinished)) {
            Ok(done) => output::json(&json!({"done": done}))?,
            // The caller starts a new process, and so a new connection, for its next question.
            Err(error) if is_cut_off(&error) => return Err(error),
            Err(error) => output::json(&json!({"error": format!("{error:#}")}))?,
        }
    }
    Ok(())
}

fn is_cut_off(error: &anyhow::Error) -> bool {
    let pool_error = match error.downcast_ref() {
        Some(scheduler_hook::Error::Pool(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    matches!(pool_error, Some(ifs_client::Error::Unreachable { .. }))
}

fn answer(question: Question, placer: &mut Placer, unfinished: &mut HashMap<String, Placement>) -> Result<Value> {
    Ok(match question {
        Question::Locate(paths) => {
            let found = placer.client().locate(&paths.iter().map(|path| &path.0).collect::<Vec<_>>())?.into_iter();
            found
                .map(|at| json!({"size": at.as_ref().map(|at| at.size), "nodes": at.unwrap_or_default().nodes}))
                .collect()
        }
        Question::Rank(task) => super::place::ranking(&placer.rank(&task.task(&Requirements::default()))?),
        Question::Place { task, key: None } => placer.place(&task.task(&Requirements::default()))?.node.into(),
        Question::Place { task, key: Some(key) } => {
            let placement = placer.place(&task.task(&Requirements::default()).until_finished())?;
            unfinished.insert(key, placement.clone());
            placement.node.into()
        }
        Question::Finish(key) => {
            unfinished.remove(&key).inspect(|placement| placer.finish(placement));
            Value::Null
        }
        Question::Nodes => {
            let here = placer.client().query::<Identity>(&Command::Identify)?.node;
            placer.client().query::<PoolStatus>(&Command::Status)?.nodes.iter().map(|at| node(at, &here)).collect()
        }
    })
}

fn node(node: &NodeStatus, here: &str) -> Value {
    json!({
        "name": node.name,
        "state": node.state,
        "address": node.address.parse().map_or(String::new(), |address: SocketAddr| address.ip().to_string()),
        "hostname": node.hostname,
        "cores": node.report.as_ref().map_or(0, |report| report.load.cores),
        "here": node.name == here,
    })
}
