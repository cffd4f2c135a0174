use std::time::Duration;

use super::*;
use crate::wire::NodeReport;

const MB: u64 = 1_000_000;

/// Nodes `n0`, `n1`, … on machines of their own, each with two cores and 100 MB/s.
fn board(count: usize, change: impl Fn(usize, &mut NodeStatus, &mut NodeLoad)) -> Board {
    let member = |at: usize| {
        let mut status = NodeStatus { name: format!("n{at}"), state: NodeState::Up, labels: Vec::new(), report: None };
        let mut load =
            NodeLoad { machine: at as u64, cores: 2, fetch_bytes_per_second: Some(1e8), ..NodeLoad::default() };
        change(at, &mut status, &mut load);
        NodeStatus { report: Some(NodeReport { load }), ..status }
    };
    let mut board = Board::default();
    board.set_nodes(&(0..count).map(member).collect::<Vec<_>>());
    board.set_bookings(&[], 0.0);
    board
}

fn task(seconds: f64) -> Task {
    Task::new(["input"]).duration(Duration::from_secs_f64(seconds))
}

fn on<'a>(task: &'a Task, node: &str, size: u64) -> Holdings<'a> {
    [(&task.inputs[0], Holding { size, nodes: [(node.to_owned(), size)].into() })].into_iter().collect()
}

fn order(board: &Board, task: &Task, holder: &str, size: u64) -> Vec<String> {
    board.rank(task, &on(task, holder, size), 1, 0.0).unwrap().into_iter().map(|node| node.name).collect()
}

fn tally(board: &mut Board, task: &Task, size: u64, tasks: usize) -> Vec<usize> {
    let mut counts = vec![0; board.nodes.len()];
    for _ in 0..tasks {
        let node = board.place(task, &on(task, "n0", size), 0.0).unwrap().node;
        counts[board.index[&node]] += 1;
    }
    counts
}

#[test]
fn the_holder_is_first_and_the_rest_follow_by_bandwidth() {
    let board = board(3, |at, _, load| load.fetch_bytes_per_second = Some([1e7, 1e8, 1e8][at]));
    let task = task(1.0);
    let ranked = board.rank(&task, &on(&task, "n2", 100 * MB), 1, 0.0).unwrap();
    let seen: Vec<_> = ranked.iter().map(|node| (&*node.name, node.local_bytes, node.seconds.round())).collect();
    assert_eq!(seen, [("n2", 100 * MB, 0.0), ("n1", 0, 1.0), ("n0", 0, 10.0)]);
}

#[test]
fn a_node_that_has_fetched_nothing_is_taken_to_be_like_the_others() {
    let board = board(3, |at, _, load| load.fetch_bytes_per_second = (at == 1).then_some(1e6));
    let task = task(1.0);
    assert_eq!(board.rank(&task, &on(&task, "n0", 7 * MB), 1, 0.0).unwrap()[2].seconds.round(), 7.0);
}

#[test]
fn long_tasks_spread_and_short_ones_queue_for_their_data() {
    assert_eq!(tally(&mut board(4, |_, _, _| ()), &task(60.0), 1000, 40), [10; 4]);
    assert_eq!(tally(&mut board(4, |_, _, _| ()), &task(0.01), 100 * MB, 40), [40, 0, 0, 0]);
    assert_eq!(tally(&mut board(4, |_, _, load| load.cores = 64), &task(60.0), 1000, 8), [2; 4]);
}

#[test]
fn nodes_get_tasks_in_proportion_to_their_cores() {
    assert_eq!(tally(&mut board(2, |at, _, load| load.cores = [2, 6][at]), &task(60.0), 1000, 80), [20, 60]);
}

#[test]
fn a_copy_that_is_on_its_way_attracts_the_next_task() {
    assert_eq!(tally(&mut board(4, |_, _, _| ()), &task(60.0), 1000 * MB, 4), [2, 2, 0, 0]);
}

#[test]
fn a_loaded_holder_loses_to_a_quick_fetch_but_not_to_a_long_one() {
    let board = board(2, |at, _, load| load.busy_cores = [5.0, 0.0][at]);
    assert_eq!(order(&board, &task(10.0), "n0", 100 * MB), ["n1", "n0"]);
    assert_eq!(order(&board, &task(10.0), "n0", 10_000 * MB), ["n0", "n1"]);
}

#[test]
fn noise_between_daemons_on_one_machine_does_not_count() {
    let board = board(2, |at, _, load| (load.machine, load.busy_cores) = (7, [9.0, 3.0][at]));
    assert_eq!(order(&board, &task(1000.0), "n0", 1), ["n0", "n1"]);
}

#[test]
fn a_busy_shared_machine_does_not_drive_tasks_from_their_data() {
    let mut board = board(4, |_, _, load| (load.machine, load.busy_cores) = (7, 30.0));
    assert_eq!(tally(&mut board, &task(10.0), 100 * MB, 2), [2, 0, 0, 0]);
}

#[test]
fn bookings_of_other_commands_count_once_and_until_replaced() {
    let mut board = board(2, |at, _, load| load.busy_cores = [2.0, 0.0][at]);
    let booking = (Booking { node: "n0".into(), cores: 2, seconds: 30.0, pid: Some(1) }, 10.0);
    board.set_bookings(&[booking], 0.0);
    let task = task(1.0);
    let ranked = board.rank(&task, &on(&task, "n0", MB), 1, 0.0).unwrap();
    assert_eq!((&*ranked[1].name, ranked[1].seconds.round(), board.nodes[0].background), ("n0", 20.0, 0.0));
    board.set_bookings(&[], 0.0);
    assert_eq!(board.nodes[0].queue.wait_seconds(1, 0.0), 0.0);
}

#[test]
fn finishing_frees_the_node() {
    let mut board = board(2, |_, _, _| ());
    let task = task(60.0).cores(2).until_finished();
    let placement = board.place(&task, &on(&task, "n0", MB), 0.0).unwrap();
    assert_eq!(order(&board, &task, "n0", MB)[0], "n1");
    board.finish(&placement, 0.0);
    assert_eq!(order(&board, &task, "n0", MB)[0], "n0");
}

#[test]
fn unfit_nodes_are_left_out_and_the_refusal_says_why() {
    let board = board(5, |at, status, load| {
        status.state = if at == 0 { NodeState::Slow } else { NodeState::Up };
        status.labels.extend((at != 1).then(|| "gpu".to_owned()));
        (load.cores, load.memory_bytes) = (if at == 2 { 2 } else { 8 }, 100);
        load.free_memory_bytes = if at == 3 { 10 } else { 50 };
    });
    let task = task(1.0).require_label("gpu").require_cores(4);
    assert_eq!(order(&board, &task.clone().require_free_memory_share(0.2), "n0", MB), ["n4"]);
    assert_eq!(order(&board, &task.clone().among(["n3", "n0"]), "n0", MB), ["n3"]);
    assert_eq!(
        board.rank(&task.require_free_memory(11), &Holdings::default(), 2, 0.0).unwrap_err().to_string(),
        "2 nodes are wanted and 1 can take the task: 1 slow, 1 with too few cores, 1 with too little free memory, \
         1 without a required label"
    );
}
