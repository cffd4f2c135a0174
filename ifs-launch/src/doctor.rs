//! Checks every node of an allocation, and what they need to work together, for `ifs doctor`.
//!
//! The nodes are started and surveyed just as for a pool, but one that fails does not stop the others.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::Result;
use ifs_proto::control::LauncherKind;
use serde::Serialize;

use crate::checks::{self, Check, Verdict};
use crate::launcher::{self, slurm};
use crate::node_group::{NodeGroup, Update};
use crate::processes::Variable;
use crate::protocol::{Assignment, NodeEvent, NodeFacts, Questions};
use crate::survey::{self, Answers, Candidates};
use crate::userns;

type ByNode<T> = Vec<(String, T)>;

/// Where to look, and with which of a pool's flags.
pub struct Examination {
    pub launcher: LauncherKind,
    pub hosts: Vec<String>,
    pub interface: Option<String>,
    pub ports: Option<RangeInclusive<u16>>,
    pub patience: Duration,
}

/// A check that came out alike on some nodes. It names none if it is about this machine, or about the whole allocation.
#[derive(Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub check: Check,
    pub nodes: Vec<String>,
}

pub fn examine_this_machine() -> Vec<Finding> {
    checks::of_this_machine().into_iter().map(|check| Finding { check, nodes: Vec::new() }).collect()
}

pub fn examine(examination: Examination) -> Result<Vec<Finding>> {
    let Examination { launcher, hosts, interface, ports, patience } = examination;
    let mut candidates = Candidates::new()?;
    candidates.offer_mounts(&*launcher::of(&launcher))?;
    candidates.offer_pool_dirs(&*launcher::of(&launcher), hosts.len(), std::env::current_dir().ok().as_deref())?;
    let (mounts, pool_dirs) = (candidates.mounts.clone(), candidates.pool_dirs.clone());
    let questions = Questions { interface, ports, probe_token: Some(Variable::unique_value()), mounts, pool_dirs };
    let mut group = NodeGroup::new(&launcher, &hosts, Assignment::Examine(questions));
    let findings = group.start().map(|()| {
        let (on_nodes, answers) = hear_nodes(&mut group, patience);
        let lacks_userns =
            on_nodes.iter().any(|(_, check)| check.name == checks::USER_NAMESPACES && check.cure.is_some());
        let mut together = Vec::from_iter(group.warnings.iter().map(|warning| {
            let (detail, cure) = warning.split_once("; ").unwrap_or((warning, "see the manual"));
            Check::new("launcher", detail).with_fault(Verdict::Warn, cure)
        }));
        if !answers.is_empty() {
            together.extend([pool_dir(&mut candidates, &answers), mount_point(&candidates, &answers)]);
            together.push(mount_tables(&group, &answers, patience, lacks_userns));
            together.push(network(&mut group, &answers, patience));
        }
        if let LauncherKind::Slurm { job } = &launcher {
            together.extend(slurm_checks(job, hosts.len()));
        }
        let together = together.into_iter().map(|check| Finding { check, nodes: Vec::new() });
        merge(on_nodes).into_iter().chain(together).collect()
    });
    group.abort();
    findings
}

/// Gives each node's checks, the first of which says whether it started, and the answers of those that did.
fn hear_nodes(group: &mut NodeGroup, patience: Duration) -> (ByNode<Check>, ByNode<NodeFacts>) {
    let (names, deadline) = (group.names(), Instant::now() + patience);
    let mut heard = HashMap::<String, (Vec<Check>, Option<Result<NodeFacts, String>>)>::new();
    let mut finished = 0;
    while finished < names.len() {
        let outcomes = match group.next(Some(deadline)) {
            Some(Update::Report(node, NodeEvent::Checked(check))) => {
                heard.entry(node).or_default().0.push(check);
                continue;
            }
            Some(Update::Report(node, NodeEvent::Facts(facts))) => vec![(node, Ok(facts))],
            Some(Update::Gone(nodes, error)) => {
                nodes.into_iter().map(|node| (node, Err(error.clone().unwrap_or("stopped".into())))).collect()
            }
            Some(_) => continue,
            None => break,
        };
        for (node, outcome) in outcomes {
            finished += usize::from(heard.entry(node).or_default().1.replace(outcome).is_none());
        }
    }
    let (mut on_nodes, mut answers) = (Vec::new(), Vec::new());
    for name in names {
        let (checks, outcome) = heard.remove(&name).unwrap_or_default();
        let start = match outcome.unwrap_or(Err(format!("no answer within {}", humantime::format_duration(patience)))) {
            Ok(facts) => {
                answers.push((name.clone(), facts));
                Check::new("start", "ifs starts")
            }
            Err(error) => Check::new("start", error).with_fault(
                Verdict::Fail,
                "every node must let you in with no password, have ifs at the same path, and have the --interface",
            ),
        };
        on_nodes.extend([start].into_iter().chain(checks).map(|check| (name.clone(), check)));
    }
    (on_nodes, answers)
}

/// Makes one finding of the checks that found nothing wrong, and one of each set that found the same fault.
fn merge(on_nodes: ByNode<Check>) -> Vec<Finding> {
    let mut merged = Vec::<(Finding, bool)>::new();
    for (node, check) in on_nodes {
        let is_alike = |other: &Check| {
            other.name == check.name
                && other.cure == check.cure
                && (check.cure.is_none() || other.detail == check.detail)
        };
        match merged.iter_mut().find(|(finding, _)| is_alike(&finding.check)) {
            Some((finding, details_differ)) => {
                *details_differ |= finding.check.detail != check.detail;
                finding.nodes.push(node);
            }
            None => {
                let after = merged.iter().rposition(|(finding, _)| finding.check.name == check.name);
                merged.insert(after.map_or(merged.len(), |at| at + 1), (Finding { check, nodes: vec![node] }, false));
            }
        }
    }
    for (finding, _) in merged.iter_mut().filter(|(_, details_differ)| *details_differ) {
        finding.check.detail += &format!(" on {}", finding.nodes[0]);
    }
    merged.into_iter().map(|(finding, _)| finding).collect()
}

fn pool_dir(candidates: &mut Candidates, answers: &Answers) -> Check {
    match candidates.shared_pool_dir(answers) {
        Some(dir) => {
            Check::new("pool folder", format!("every node can write {}", dir.parent().unwrap_or(&dir).display()))
        }
        None => Check::new("pool folder", "neither your home nor the current directory can be written on every node")
            .with_fault(Verdict::Fail, "give --pool a folder that can, or start from one"),
    }
}

fn mount_point(candidates: &Candidates, answers: &Answers) -> Check {
    match candidates.free_mount(answers) {
        Some(point) => Check::new("mount point", point.display().to_string()),
        None => Check::new("mount point", "no default can be used on every node")
            .with_fault(Verdict::Fail, "give --mount a folder on the nodes' own disks"),
    }
}

fn mount_tables(group: &NodeGroup, answers: &Answers, patience: Duration, lacks_userns: bool) -> Check {
    let check = |detail| Check::new("mount tables", detail);
    match survey::has_private_mounts(group, answers, patience) {
        false => check("a command can see the nodes' mounts"),
        true if lacks_userns => check("each step or login has its own, and user namespaces are refused")
            .with_fault(Verdict::Fail, format!("ask for one table for each job, or {}", userns::cure())),
        true => check("each step or login has its own, so `ifs run` uses a user namespace")
            .with_fault(Verdict::Warn, "for `ifs up`, ask for one table for each job, as job_container/tmpfs gives"),
    }
}

fn network(group: &mut NodeGroup, answers: &Answers, patience: Duration) -> Check {
    match survey::choose_network(group, answers, patience) {
        Ok(chosen) if chosen.faults.is_empty() => {
            let (node, facts) = &answers[0];
            Check::new("network", format!("UDP passes, with {node} at {}", chosen.addresses[&facts.net_namespace]))
        }
        Ok(chosen) => Check::new("network", format!("a slower one is used, because {}", chosen.faults.join("; ")))
            .with_fault(Verdict::Warn, "ask for UDP on the fast network, or give --ports a range that is open there"),
        Err(error) => {
            let error = format!("{error:#}");
            Check::new("network", error.split(". If ").next().unwrap_or(&error))
                .with_fault(Verdict::Fail, "give --ports a range that the firewall leaves open for UDP, or ask for one")
        }
    }
}

fn slurm_checks(job: &str, node_count: usize) -> Vec<Check> {
    let version = slurm::version().map(|version @ (year, month)| {
        Check::new("Slurm", format!("{year}.{month:02}")).unless(
            version >= slurm::FULL_OVERLAP,
            Verdict::Warn,
            "give your own srun --overlap, and start tasks that need GPUs with `ifs exec`",
        )
    });
    // A smaller pool cannot outlive a node in any case.
    let failure = (node_count >= 3).then(|| match slurm::outlives_nodes(job) {
        true => Check::new("node failure", "the job goes on"),
        false => Check::new("node failure", "ends the job, unless that was submitted with --no-kill")
            .with_fault(Verdict::Warn, "only if the pool is to outlive a node: add `#SBATCH --no-kill`"),
    });
    version.into_iter().chain(failure).collect()
}
