//! Reports on jobs that are too large or too long to run in a test.

use ifs_proto::control::{FileCount, NodeReport, TierSpace};
use ifs_proto::figures::{Figures, NodeFigures, SpaceSample, Span};
use ifs_proto::tasks::TaskId;

use super::{Report, page};

const HOUR: f64 = 3600.0;
const GIB: u64 = 1 << 30;

/// Each node runs tasks of a minute, one after another, until the time that `busy_until` gives for it.
fn job(nodes: usize, busy_until: impl Fn(usize) -> f64) -> Figures {
    let ram = TierSpace { size_bytes: GIB, ..TierSpace::default() };
    let report = NodeReport { ram, local_read_bytes: GIB, remote_read_bytes: GIB / 2, ..NodeReport::default() };
    let node = |at| NodeFigures { name: format!("n{at}"), report: Some(report.clone()), ..NodeFigures::default() };
    let sample =
        |at| SpaceSample { at: f64::from(at) * HOUR / 512.0, used_bytes: GIB / 2, capacity_bytes: nodes as u64 * GIB };
    let (nodes, space) = (Vec::from_iter((0..nodes).map(node)), (0..512).map(sample).collect());
    let mut figures = Figures { seconds: HOUR, nodes, space, ..Figures::default() };
    for (at, node) in figures.nodes.iter().enumerate() {
        for minute in (0..).map(f64::from).take_while(|minute| 60.0 * minute < busy_until(at)) {
            let (node, command, status) = (node.name.clone(), "x".repeat(200), (at % 2) as u8);
            figures.tasks.add(Span { id: TaskId(0), node, start: 60.0 * minute, seconds: 60.0, status, command }, HOUR);
        }
    }
    figures.tasks.merge(Default::default());
    figures
}

fn advice(figures: Figures) -> String {
    Report::of(figures).totals.advice.concat()
}

#[test]
fn the_page_stays_small_however_many_tasks_and_nodes_there_are() {
    for (nodes, tasks) in [(33, 1980), (2000, 120_000)] {
        let Report { figures, totals } = Report::of(job(nodes, |_| HOUR));
        let bytes = page::render(&figures, &totals).unwrap().len();
        assert!(totals.tasks == tasks && bytes < 2 << 20, "{} tasks take {bytes} bytes", totals.tasks);
    }
}

#[test]
fn advice_follows_from_the_figures() {
    let even = || job(8, |_| HOUR);
    assert_eq!(advice(even()), "");
    assert!(advice(job(8, |node| if node < 3 { HOUR } else { 0.0 })).contains("at most 3 nodes of 8"));
    assert!(advice(job(8, |node| if node < 1 { HOUR } else { HOUR / 2.0 })).starts_with("For the last 30m"));
    let mut full = even();
    full.space[7].used_bytes = 7 * GIB;
    assert!(advice(full).contains("88% full, with 7.0 GiB. Give it more RAM"));
    let mut wasteful = even();
    wasteful.nodes[1].short_lived.insert("*.tmp".into(), FileCount { files: 500, bytes: 9 });
    assert!(advice(wasteful).ends_with("add --scratch '*.tmp'."));
}
