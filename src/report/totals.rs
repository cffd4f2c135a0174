//! A job's figures, added up over its nodes.

use std::time::Duration;

use ifs_launch::saving::Spared;
use ifs_proto::control::NodeReport;
use ifs_proto::figures::Figures;

use crate::output::{count, size};

/// Its fields are the keys of `ifs report --json`.
#[derive(serde::Serialize)]
pub struct Totals {
    pub seconds: f64,
    pub nodes: usize,
    /// The traffic of these is not counted.
    pub dead_nodes: usize,
    pub tasks: u64,
    pub failed_tasks: u64,
    pub skipped_tasks: u64,
    pub remade_files: u64,
    pub written_bytes: u64,
    pub local_read_bytes: u64,
    pub remote_read_bytes: u64,
    pub global_read_bytes: u64,
    pub global_written_bytes: u64,
    pub spared_bytes: u64,
    pub spared_calls: u64,
    pub peak_used_bytes: u64,
    /// The most that the pool has had room for.
    pub capacity_bytes: u64,
    pub advice: Vec<String>,
}

impl Totals {
    pub fn of(Figures { seconds, nodes, tasks, space }: &Figures) -> Self {
        let reports = Vec::from_iter(nodes.iter().flat_map(|node| &node.report));
        let total = |field: fn(&NodeReport) -> u64| reports.iter().copied().map(field).sum();
        let spared = Spared::by(&reports);
        Self {
            seconds: *seconds,
            nodes: nodes.len(),
            dead_nodes: nodes.len() - reports.len(),
            tasks: tasks.count,
            failed_tasks: tasks.failed_count,
            skipped_tasks: total(|it| it.skipped_tasks),
            remade_files: total(|it| it.remade_files),
            written_bytes: total(|it| it.written_bytes),
            local_read_bytes: total(|it| it.local_read_bytes),
            remote_read_bytes: total(|it| it.remote_read_bytes),
            global_read_bytes: total(|it| it.global_read_bytes),
            global_written_bytes: total(|it| it.global_written_bytes),
            spared_bytes: spared.bytes,
            spared_calls: spared.calls,
            peak_used_bytes: space.iter().map(|sample| sample.used_bytes).max().unwrap_or(0),
            capacity_bytes: space.iter().map(|sample| sample.capacity_bytes).max().unwrap_or(0),
            advice: Vec::new(),
        }
    }

    pub fn lines(&self) -> Vec<(&'static str, String)> {
        let also = |number: u64, words: &str| if number > 0 { format!(", {number} {words}") } else { String::new() };
        let (failed, skipped) = (also(self.failed_tasks, "failed"), also(self.skipped_tasks, "skipped as done"));
        let dead = also(self.dead_nodes as u64, "of which died with their counters");
        let [local, remote, global] = [self.local_read_bytes, self.remote_read_bytes, self.global_read_bytes].map(size);
        let mut lines = vec![
            ("Time", format!("{} on {}{dead}", duration(self.seconds), count(self.nodes, "node"))),
            ("Tasks", format!("{} ran{failed}{skipped}", self.tasks)),
            ("Space", format!("at most {} of {}", size(self.peak_used_bytes), size(self.capacity_bytes))),
            ("Written", format!("{}, and {} saved", size(self.written_bytes), size(self.global_written_bytes))),
            ("Read", format!("{local} local, {remote} remote, {global} from the global file system")),
            (
                "Global file system spared",
                format!("{} and {}", size(self.spared_bytes), count(self.spared_calls as usize, "call")),
            ),
        ];
        lines.extend((self.remade_files > 0).then(|| ("Made again", count(self.remade_files as usize, "lost file"))));
        lines
    }
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        ..60.0 => format!("{seconds:.1} s"),
        _ => humantime::format_duration(Duration::from_secs(seconds as u64)).to_string(),
    }
}
