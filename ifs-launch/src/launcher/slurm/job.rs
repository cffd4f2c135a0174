//! Asks Slurm about a job: its nodes and their GPUs, its time limit, and how it will end.
//!
//! The controller is asked and the environment is not, because that describes only the first component of a
//! heterogeneous job, and still lists nodes that have failed.

use std::collections::{BTreeMap, HashSet};
use std::env;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Nodes of one component of a job that have the same GPUs, so that one step can ask for all of those.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSet {
    pub nodes: Vec<String>,
    /// The component's number, if the job is heterogeneous.
    pub het_group: Option<usize>,
    /// The GPUs that the job holds on each of them, such as `gpu:a100` and 2.
    pub gpus: Vec<(String, u32)>,
    /// What the job asked to have on every node, such as `gpu:2` or `nvme:1`.
    pub asked_per_node: Vec<String>,
    /// Whether it asked for GPUs by a total, which a step on fewer nodes would inherit and be refused.
    pub asked_for_total: bool,
}

/// Lists the job's nodes, the first node first. A node that two components share counts in the first.
pub fn node_sets(job: &str) -> Result<Vec<NodeSet>> {
    let shown = ask("scontrol", &["--details", "show", "job", job])?;
    let sets = parse_node_sets(job, &shown, expand)?;
    ensure!(!sets.is_empty(), "it has no nodes");
    Ok(sets)
}

pub fn expand(list: &str) -> Result<Vec<String>> {
    Ok(ask("scontrol", &["show", "hostnames", list])?.split_whitespace().map(String::from).collect())
}

fn parse_node_sets(job: &str, shown: &str, expand: impl Fn(&str) -> Result<Vec<String>>) -> Result<Vec<NodeSet>> {
    // The last task of an array has the id of the whole array, so the other tasks are shown with it.
    let is_ours = |record: &&str| {
        let heading = record.lines().next().unwrap_or_default();
        [word(heading, "JobId="), word(heading, "HetJobId=")].contains(&Some(job))
    };
    let records: Vec<_> = shown.split("\n\n").map(str::trim_start).filter(is_ours).collect();
    let (mut sets, mut seen) = (Vec::<NodeSet>::new(), HashSet::new());
    for record in &records {
        let line = |key| {
            record.lines().map(str::trim_start).find_map(|line| word(line, key).filter(|_| line.starts_with(key)))
        };
        let mut lists_by_gpus = BTreeMap::<_, Vec<_>>::new();
        for detail in record.lines().map(str::trim_start).filter(|line| line.starts_with("Nodes=")) {
            let gpus = parse_gpus(word(detail, "GRES=").unwrap_or_default());
            lists_by_gpus.entry(gpus).or_default().extend(word(detail, "Nodes="));
        }
        let mut gpus_of = BTreeMap::new();
        for (gpus, lists) in lists_by_gpus.iter().filter(|(gpus, _)| !gpus.is_empty()) {
            gpus_of.extend(expand(&lists.join(","))?.into_iter().map(|node| (node, gpus)));
        }
        let component = NodeSet {
            het_group: word(record, "HetJobOffset=")
                .and_then(|offset| offset.parse().ok())
                .filter(|_| records.len() > 1),
            asked_per_node: line("TresPerNode=").into_iter().flat_map(|list| list.split(',')).map(gres_name).collect(),
            asked_for_total: line("TresPerJob=").is_some_and(|list| list.contains("gpu")),
            ..NodeSet::default()
        };
        let Some(list) = line("NodeList=").filter(|list| !["", "(null)"].contains(list)) else { continue };
        for node in expand(list)?.into_iter().filter(|node| seen.insert(node.clone())) {
            let gpus = gpus_of.get(&node).map(|&gpus| gpus.clone()).unwrap_or_default();
            match sets.iter_mut().find(|set| set.het_group == component.het_group && set.gpus == gpus) {
                Some(set) => set.nodes.push(node),
                None => sets.push(NodeSet { nodes: vec![node], gpus, ..component.clone() }),
            }
        }
    }
    Ok(sets)
}

/// Finds the value of the first word that starts with `key`.
fn word<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.split_whitespace().find_map(|word| word.strip_prefix(key))
}

/// Turns `gres:gpu:2`, or `gres/gpu:2` from Slurm 23.11 on, into the `gpu:2` that `--gres` takes.
fn gres_name(tres: &str) -> String {
    tres.strip_prefix("gres:").or(tres.strip_prefix("gres/")).unwrap_or(tres).replace('=', ":")
}

/// Reads a list such as `gpu:a100:2(IDX:0,3),nvme:1(CNT:1)`.
fn parse_gpus(list: &str) -> Vec<(String, u32)> {
    let gpu = |item: &str| {
        let (name, count) = item.split('(').next()?.rsplit_once(':')?;
        let name = name.trim_end_matches(':');
        (is_gpu(name)).then_some((name.to_owned(), count.parse().ok().filter(|&count| count > 0)?))
    };
    list.split(',').filter_map(gpu).collect()
}

pub fn is_gpu(gres: &str) -> bool {
    gres.split(':').next() == Some("gpu")
}

/// Gives one `squeue` column of exactly this job, and not of the other tasks of its array or its other components.
pub fn column(job: &str, format: &str) -> Result<String> {
    let table = ask("squeue", &["--noheader", &format!("--format=%A {format}"), "--jobs", job])?;
    let own = table.lines().filter_map(|line| line.trim().split_once(' ')).find(|(id, _)| *id == job);
    Ok(own.with_context(|| format!("squeue does not list job {job}"))?.1.to_owned())
}

/// Gives the time until the job's limit, or `None` if it has none.
pub fn time_left(job: &str) -> Result<Option<Duration>> {
    Ok(parse_time(&column(job, "%L")?))
}

pub fn is_completing(job: &str) -> bool {
    column(job, "%T").is_ok_and(|state| state == "COMPLETING")
}

/// Whether the job is known to have `--no-kill`. Slurm shows that setting nowhere, so this looks where users put it.
pub fn outlives_nodes(job: &str) -> bool {
    let is_set = |name| env::var(name).is_ok_and(|value| !["off", "no"].contains(&value.as_str()));
    let has_flag = |text: Result<String>, start: &str| {
        let is_flag = |word: &str| matches!(word, "-k" | "--no-kill");
        let has_it = |line: &str| line.trim_start().starts_with(start) && line.split_whitespace().any(is_flag);
        text.is_ok_and(|text| text.lines().any(has_it))
    };
    ["SBATCH_NO_KILL", "SALLOC_NO_KILL"].into_iter().any(is_set)
        || has_flag(ask("scontrol", &["write", "batch_script", job, "-"]), "#SBATCH")
        || has_flag(ask("scontrol", &["show", "job", job]), "SubmitLine=")
}

/// Gives the time that this cluster leaves between SIGTERM and SIGKILL.
pub fn kill_wait() -> Option<Duration> {
    parse_kill_wait(&ask("scontrol", &["show", "config"]).ok()?)
}

/// Gives the year and month of Slurm's release, such as `(22, 5)`.
pub fn version() -> Option<(u32, u32)> {
    static VERSION: OnceLock<Option<(u32, u32)>> = OnceLock::new();
    *VERSION.get_or_init(|| {
        let said = ask("srun", &["--version"]).ok()?;
        let mut numbers = said.split_whitespace().last()?.split('.').map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    })
}

pub fn ask(program: &str, args: &[&str]) -> Result<String> {
    answer_of(Command::new(program).args(args))
}

pub fn answer_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    // With these the user filters and formats their own queries.
    let is_preference =
        |name: &str| ["SQUEUE_", "SCONTROL_", "SLURM_JSON", "SLURM_YAML"].iter().any(|start| name.starts_with(start));
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_preference)) {
        command.env_remove(name);
    }
    let done = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(done.status.success(), "{program}: {}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}

fn parse_kill_wait(config: &str) -> Option<Duration> {
    let value = config.lines().find_map(|line| line.strip_prefix("KillWait")?.trim_start().strip_prefix('='))?;
    Some(Duration::from_secs(value.split_whitespace().next()?.parse::<u16>().ok()?.into()))
}

/// Reads `[days-][hours:]minutes:seconds`.
fn parse_time(text: &str) -> Option<Duration> {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds = parts.map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit)).sum::<Option<u64>>();
    seconds.map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sets(job: &str, shown: &str) -> Vec<NodeSet> {
        parse_node_sets(job, shown, |list| Ok(list.split(',').map(String::from).collect())).unwrap()
    }

    #[test]
    fn nodes_are_grouped_by_their_gpus_and_failed_ones_are_left_out() {
        let shown = "JobId=7 JobName=x\n   ReqNodeList=(null) ExcNodeList=z\n   NodeList=a,b,c\n   \
            JOB_GRES=gpu:a100:7\n     Nodes=a CPU_IDs=0 Mem=1 GRES=gpu:a100:2(IDX:0,3),nvme:1(CNT:1)\n     \
            Nodes=b CPU_IDs=0 Mem=1 GRES=gpu:a100:1(IDX:0),gpu:v100:0(IDX:)\n     \
            Nodes=c,failed CPU_IDs=1 Mem=1 GRES=gpu:a100:2(IDX:0-1)\n   \
            TresPerJob=gres/gpu:7\n   TresPerNode=gres/nvme=1\n\n";
        let set = |nodes: &[&str], count| NodeSet {
            nodes: nodes.iter().map(ToString::to_string).collect(),
            het_group: None,
            gpus: vec![("gpu:a100".into(), count)],
            asked_per_node: vec!["nvme:1".into()],
            asked_for_total: true,
        };
        assert_eq!(sets("7", shown), [set(&["a", "c"], 2), set(&["b"], 1)]);
    }

    #[test]
    fn components_count_and_other_tasks_of_an_array_do_not() {
        let places =
            |shown| Vec::from_iter(sets("7", shown).into_iter().map(|set| (set.nodes.concat(), set.het_group)));
        let components =
            "JobId=7 HetJobId=7 HetJobOffset=0\n NodeList=a\n\nJobId=8 HetJobId=7 HetJobOffset=1\n NodeList=a,b\n";
        assert_eq!(places(components), [("a".into(), Some(0)), ("b".into(), Some(1))]);
        let array =
            "JobId=8 ArrayJobId=7 ArrayTaskId=0\n NodeList=a\n\nJobId=7 ArrayJobId=7 ArrayTaskId=1\n NodeList=b\n";
        assert_eq!(places(array), [("b".into(), None)]);
    }

    #[test]
    fn reads_the_time_left() {
        assert_eq!(parse_time("0:59"), Some(Duration::from_secs(59)));
        assert_eq!(parse_time("2-03:04:05"), Some(Duration::from_secs(183_845)));
        assert_eq!(parse_time("UNLIMITED"), None);
    }

    #[test]
    fn reads_the_kill_wait() {
        let config = "KillOnBadExit           = 0\nKillWait                = 45 sec\n";
        assert_eq!(parse_kill_wait(config), Some(Duration::from_secs(45)));
    }
}
