//! Runs the simulator. Each run is a process of its own, since only a fresh one repeats exactly.

use std::process::Command;

#[track_caller]
fn simulate(words: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_ifs-sim")).args(words).output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "ifs-sim {}:\n{out}{err}", words.join(" "));
    out.into()
}

#[test]
fn a_seed_repeats_exactly_and_another_differs() {
    // The last line has a digest of every call and message, with its time.
    let outcomes = ["3", "3", "4"].map(|seed| simulate(&["run", seed]));
    assert_eq!(outcomes[0], outcomes[1]);
    assert_ne!(outcomes[0], outcomes[2]);
}

#[test]
fn the_contract_holds_for_the_first_seeds() {
    let summary = simulate(&["sweep", "--seeds", "12", "--seconds", "1000"]);
    assert!(summary.starts_with("12 seeds, "), "{summary}");
}

#[test]
fn the_seeds_that_have_found_a_fault_pass() {
    let lines = include_str!("seeds.txt").lines().filter(|line| !line.starts_with('#'));
    lines.for_each(|line| drop(simulate(&["run", line.split(' ').next().unwrap()])));
}

#[test]
fn the_records_of_tasks_leave_memory_alone() {
    let said = simulate(&["records", "10000"]);
    let mebibytes = said.strip_prefix("10000 tasks take ").and_then(|rest| rest.strip_suffix(" MiB\n"));
    assert!(mebibytes.is_some_and(|number| number.parse::<u32>().unwrap() < 30), "{said}");
}

#[test]
fn automatic_copies_beat_none_where_nodes_die_often_and_all_where_they_seldom_do() {
    let table = simulate(&["protect", "2"]);
    let cells = |row: &str| Vec::from_iter(row.split(' ').filter_map(|word| word.parse::<u32>().ok()));
    let rows = Vec::from_iter(table.lines().skip(2).map(cells));
    assert!(rows[0][3] < rows[0][1] && rows[2][3] < rows[2][2], "{table}");
}

macro_rules! cases {
    ($($case:ident),*) => {$(
        #[test]
        fn $case() {
            simulate(&["case", &stringify!($case).replace('_', "-")]);
        }
    )*};
}

cases!(
    renames_in_a_shared_directory,
    two_writers_and_a_detach,
    reused_lock_owner,
    names_made_while_slots_move,
    dead_node_of_two,
    two_deaths,
    death_of_two_voters,
    death_of_a_host,
    lost_tier,
    abandoned_segments,
    records_of_tasks,
    many_extents,
    full_pool,
    busy_relays,
    large_directory,
    growing_pool
);
