//! What a job's figures suggest for its next run. Each piece of advice names the figure that it rests on.

use std::collections::BTreeMap;

use ifs_proto::control::FileCount;
use ifs_proto::figures::{Figures, PERIODS};

use super::totals::{Totals, duration};
use crate::output::{count, size};

/// A job that is shorter, or has moved less, is too small to judge by.
const MIN_SECONDS: f64 = 10.0;
const MIN_BYTES: u64 = 64 << 20;
const MIN_FILES: u64 = 100;

pub fn of(figures: &Figures, totals: &Totals) -> Vec<String> {
    [nodes(figures), space(figures, totals), scratch(figures), placement(totals)].into_iter().flatten().collect()
}

fn nodes(Figures { seconds, nodes, tasks, .. }: &Figures) -> Option<String> {
    let busy_in = |period: usize| tasks.running.values().filter(|running| running[period] > 0.0).count();
    let busy = Vec::from_iter((0..PERIODS).map(busy_in));
    let most = busy.iter().copied().max().filter(|_| *seconds >= MIN_SECONDS && tasks.count > 0)?;
    let staying = nodes.iter().filter(|node| node.left.is_none() && node.report.is_some()).count();
    let last = busy.iter().rposition(|&count| count > 0)?;
    let tail = busy[..=last].iter().rev().take_while(|&&count| 2 * count <= staying).count();
    if 2 * most <= staying {
        let (most, all) = (count(most, "node"), nodes.len());
        Some(format!(
            "Ask for fewer nodes: tasks ran on at most {most} of {all} at once, unless other programs use the rest."
        ))
    } else {
        let time = duration(seconds * tail as f64 / PERIODS as f64);
        (4 * tail >= PERIODS).then(|| {
            format!("For the last {time} of tasks, half of the nodes or more had none. --release-idle gives such nodes back.")
        })
    }
}

fn space(figures: &Figures, totals: &Totals) -> Option<String> {
    let share = |used: u64, capacity: u64| used as f64 / capacity.max(1) as f64;
    let fullest = figures.space.iter().map(|it| share(it.used_bytes, it.capacity_bytes)).fold(0.0, f64::max);
    let reports = figures.nodes.iter().flat_map(|node| &node.report);
    let (ram, peak) = (reports.map(|report| report.ram.size_bytes).sum::<u64>(), size(totals.peak_used_bytes));
    if fullest >= 0.8 {
        let percent = (100.0 * fullest).min(100.0);
        Some(format!("The pool was {percent:.0}% full, with {peak}. Give it more RAM with --ram-size, or add --ssd."))
    } else {
        (totals.peak_used_bytes > ram && totals.dead_nodes == 0).then(|| {
            format!(
                "The pool held {peak}, and its RAM takes {}. A larger --ram-size keeps the rest off the SSD.",
                size(ram)
            )
        })
    }
}

fn scratch(figures: &Figures) -> Option<String> {
    let mut counts = BTreeMap::<_, FileCount>::new();
    figures
        .nodes
        .iter()
        .flat_map(|node| &node.short_lived)
        .for_each(|(pattern, it)| *counts.entry(pattern).or_default() += *it);
    let (pattern, FileCount { files, bytes }) = counts.into_iter().max_by_key(|(_, it)| it.bytes + (it.files << 20))?;
    let (saved, quoted) = (count(files as usize, "file"), shlex::try_quote(pattern).ok()?);
    (files >= MIN_FILES || bytes >= MIN_BYTES).then(|| {
        format!(
            "The job saved {saved} ({}) that it later removed. If nothing that matches is a result, add --scratch {quoted}.",
            size(bytes)
        )
    })
}

fn placement(totals: &Totals) -> Option<String> {
    let is_mostly_remote = totals.remote_read_bytes >= MIN_BYTES && totals.remote_read_bytes > totals.local_read_bytes;
    let cure = match totals.tasks {
        0 => "Start tasks with `ifs exec`, which runs each beside its inputs.",
        _ => "If a task's words do not name its largest inputs, give them with `ifs exec --input`.",
    };
    is_mostly_remote.then(|| {
        format!("{} came from other nodes, which is most of what was read. {cure}", size(totals.remote_read_bytes))
    })
}
