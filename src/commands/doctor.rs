//! `ifs doctor` checks what this machine or an allocation's nodes lack, and names the cure.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use ifs_launch::allocation;
use ifs_launch::checks::{Check, Verdict};
use ifs_launch::doctor::{self, Examination, Finding};
use ifs_launch::terminal::some_of;

use crate::args::{hosts, values};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Check only this machine [default: every node of the batch job, else this machine]
    #[arg(long)]
    local: bool,
    /// Check each host in FILE, over ssh
    #[arg(long, value_name = "FILE", conflicts_with = "local")]
    hostfile: Option<PathBuf>,
    /// Try only this network interface between the nodes
    #[arg(long, value_name = "NAME", conflicts_with = "local")]
    interface: Option<String>,
    /// Try these UDP ports between the nodes, as 50000-50100
    #[arg(long, value_name = "RANGE", value_parser = values::ports, conflicts_with = "local")]
    ports: Option<RangeInclusive<u16>>,
    /// How long to wait for every node to answer
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = values::duration)]
    join_timeout: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Args { local, hostfile, interface, ports, join_timeout, json }: Args) -> Result<()> {
    // Under `srun ifs doctor`, each copy checks its own machine.
    let is_local = local || hostfile.is_none() && allocation::started_several_times_by().is_some();
    let (findings, place) = match if is_local { None } else { hosts::find(hostfile.as_deref())? } {
        Some((launcher, hosts)) => {
            (doctor::examine(Examination { launcher, hosts, interface, ports, patience: join_timeout })?, "these nodes")
        }
        None => (doctor::examine_this_machine(), "this machine"),
    };
    let usable = findings.iter().all(|finding| finding.check.state != Verdict::Fail);
    if json {
        return output::json(&serde_json::json!({"ok": usable, "checks": findings}));
    }
    for Finding { check: Check { name, state, detail, cure }, nodes } in &findings {
        let verdict = match state {
            Verdict::Ok => "ok",
            Verdict::Warn => "warn",
            Verdict::Fail => "FAIL",
        };
        let nodes = if nodes.is_empty() { String::new() } else { format!(" [{}]", some_of(nodes)) };
        output::line(format_args!("{verdict:4}  {}", output::text(format!("{name}: {detail}{nodes}"))))?;
        cure.iter().try_for_each(|cure| output::line(format_args!("      {}", output::text(cure))))?;
    }
    ensure!(usable, "no pool can start on {place}");
    Ok(())
}
