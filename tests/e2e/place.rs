//! `place`, `exec --input` and slow nodes. The Python package and its adapters have tests of their own.

use serde_json::Value;

use crate::docs::blocks;
use crate::harness::{Sandbox, in_pool, script};

/// `big NODE FILE` writes a file whose fetch outweighs any load on the test machine.
const BIG: &str = r#"big() { on "$1" 'head -c 32M /dev/urandom >"$0"' "$2"; }"#;

fn with_big_files(nodes: u32, body: &str) {
    in_pool(nodes, &format!("{BIG}\n{body}"));
}

#[test]
fn the_ranking_counts_trees_links_and_each_path_once() {
    needs!("fuse");
    let body = r#"
        up --local 3; cd m; mkdir tree
        big n1 tree/a; big n1 tree/b; big n2 c; ln -s "$M/c" "$T/link"; ln -s loop loop
        ifs place --json tree tree ../link absent loop "$(printf %05000d 0)" /etc/passwd
    "#;
    let answer: Value = serde_json::from_str(&Sandbox::new().run(&[], &format!("{BIG}{body}"))).unwrap();
    let nodes = answer["nodes"].as_array().unwrap();
    let ranked: Vec<_> =
        nodes.iter().map(|n| (n["name"].as_str().unwrap(), n["local_bytes"].as_u64().unwrap())).collect();
    assert_eq!(ranked, [("n1", 64 << 20), ("n2", 32 << 20), ("n0", 0)]);
    assert!(nodes.is_sorted_by_key(|node| node["seconds"].as_f64().unwrap()));
}

#[test]
fn one_task_goes_to_its_data_and_a_set_is_a_hostfile() {
    with_big_files(
        4,
        r#"
        big n3 a; big n3 b; big n1 c
        for _ in 1 2 3; do same "$(ifs place a)" n3; done
        for _ in 1 2 3; do same "$(ifs exec --input c -- printenv IFS_NODE)" n1; done
        same "$(echo c | ifs exec --from - -- printenv IFS_NODE)" n1
        same "$(printf 'a\r\n\r\nb\r\nc\r\n' | ifs place --count 2 --from -)" $'n3\nn1'
        refuses 1 '5 nodes are wanted and 4 can' ifs place --count 5 a
        refuses 2 'give the task' ifs place
        refuses 2 'seconds must be' ifs place --seconds -1 a
        "#,
    );
}

#[test]
fn commands_in_a_burst_see_each_other() {
    with_big_files(
        4,
        r#"
        echo tiny >shared
        seq 16 | xargs -P 16 -I{} ifs exec --input shared --seconds 600 --require "cores=$(nproc)" -- \
            sh -c 'echo $IFS_NODE >>"$T/ran"; while [ ! -e "$T/go" ]; do sleep 0.2; done' &
        started() { [[ $(wc -l <"$T/ran") == 16 ]]; }
        eventually started; touch "$T/go"; wait $!
        same "$(sort "$T/ran" | uniq -c | xargs)" "4 n0 4 n1 4 n2 4 n3"
        big n2 input
        same "$(ifs place --seconds 600 --require "cores=$(nproc)" input)" n2
        free_again() { [[ $(ifs place --json input) == '{"nodes":[{"local_bytes":33554432,'* ]]; }
        eventually free_again
        "#,
    );
}

#[test]
fn a_node_has_the_cores_that_slurm_gave_the_job() {
    needs!("fuse");
    crate::harness::script(
        r#"
        export SLURMD_NODENAME=n SLURM_CPUS_ON_NODE=777
        run --local 1 -- ifs place --require cores=777
        exits 1 run --local 1 -- ifs place --require cores=778; says 'too few cores'
        "#,
    );
}

#[test]
fn a_stream_is_answered_as_it_arrives_and_sees_new_files() {
    with_big_files(
        3,
        r#"
        coproc ifs place --tasks -
        ask() { echo "$1" >&"${COPROC[1]}"; read -rt 60 answer <&"${COPROC[0]}"; same "$answer" "$2"; }
        for node in n2 n1; do
            big $node $'caf\xe9'
            ask '{"id": [7, "x"], "inputs": ["caf\udce9"], "seconds": 0, "mine": 1}' '{"id":[7, "x"],"node":"'$node'"}'
        done
        kill "$COPROC_PID"
        "#,
    );
}

#[test]
fn task_lists_spread_and_read_as_people_save_them() {
    with_big_files(
        4,
        r#"
        echo tiny >shared
        seq $((40 * $(nproc))) | sed 's/.*/{"id": &, "inputs": ["shared"], "seconds": 60}/' >list
        ifs place --tasks list >answers
        same "$(cut -d'"' -f6 answers | sort | uniq -c | xargs)" "$(printf "$((10 * $(nproc))) %s\n" n{0..3} | xargs)"
        big n1 a
        task='{"id": "a", "inputs": ["a"], "seconds": 0}' answer='{"id":"a","node":"n1"}'
        same "$(printf '\xef\xbb\xbf %s \r\n\r\n%s' "$task" "$task" | ifs place --tasks -)" "$answer"$'\n'"$answer"
        same "$(ifs place --tasks /dev/null)" ""

        bad() { printf '%s\n%s\n' "$task" "$1" | ifs place --tasks - >answers; }
        refuses 1 'line 2: missing field `inputs`' bad '{"id": 1, "input": []}'
        same "$(cat answers)" "$answer"
        refuses 1 'line 2: missing field `id`' bad '{"inputs": []}'
        refuses 1 'line 2: .*expected a sequence' bad '{"id": 1, "inputs": "a"}'
        refuses 1 'line 2: seconds must be' bad '{"id": 1, "inputs": [], "seconds": 1e300}'
        refuses 1 'line 2 starts an array' bad "[$task]"
        bad '{"id": 1, "inputs": [], "require": ["gpu"]}'$'\n'"$task"
        same "$(cut -d, -f2 answers | xargs)" 'node:n1} node:null node:n1}'
        "#,
    );
}

#[test]
fn requirements_filter_the_nodes() {
    needs!("fuse");
    script(
        r#"
        start_daemon a --expect 2; start_daemon b --expect 2 --label gpu
        eventually mounted "$T/a"; eventually mounted "$T/b"; cd a; echo here >file
        same "$(ifs place --require gpu --require memory=1MiB --require cores=1 file)" b
        same "$(ifs exec --input file --require label=gpu -- printenv IFS_NODE)" b
        refuses 1 '2 with too little free memory' ifs place --require memory=1PiB file
        refuses 1 '2 with too few cores' ifs exec --require cores=100000 -- true
        refuses 2 'is not like memory=8GiB' ifs place --require cores=many file
        cd /; ifs down --mount "$T/a"
        "#,
    );
}

/// Lets the daemon of `n2` run only in short gasps, until `relent`.
const STARVE: &str = r#"
    is() { ifs status | grep -qE "^$1 +$2"; }
    timed() { [[ $(ifs slow --json | grep -o 'service_seconds":[0-9]' | wc -l) == 4 ]]; }
    starve() {
        while kill -STOP "$1" && sleep 0.4 && kill -CONT "$1" && [[ ! -e $T/relent ]]; do sleep 0.05; done &
    }
    for node in n0 n1 n2 n3; do start_daemon $node --expect 4 --slow-period 100ms; pids+=($!); done
    for node in n0 n1 n2 n3; do eventually mounted "$T/$node"; done
    cd n0; big n2 file
    ifs slow --slow-periods 3 --slow-share 200% >/dev/null
    grep -q '"period_seconds":0.1,"periods":3,"share":2.0' <<<"$(ifs slow --json --mount "$T/n3")"
    eventually timed
"#;

#[test]
fn a_slow_node_gets_no_tasks_until_it_recovers() {
    needs!("fuse");
    let body = r#"
        starve "${pids[2]}"
        eventually is n2 slow
        ranking=$(ifs place --json file); is_false grep n2 <<<"$ranking"
        touch "$T/relent"
        is_back() { [[ $(ifs place --seconds 0 file) == n2 ]]; }
        eventually is_back
        refuses 2 'the period must be' ifs slow --slow-period 1ms
        cd /; ifs down --mount "$T/n0"
    "#;
    script(&[BIG, STARVE, body].concat());
}

#[test]
fn a_slow_node_is_drained_if_asked() {
    needs!("fuse");
    let body = r#"
        sum=$(on n2 'cksum file')
        ifs slow --slow-drain >/dev/null
        starve "${pids[2]}"
        leaving() { local table; table=$(ifs status) && is_false grep -E '^n2 +(up|slow)' <<<"$table"; }
        eventually leaving; touch "$T/relent"
        eventually ended "${pids[2]}"
        same "$(cksum file)" "$sum"
        cd /; ifs down --mount "$T/n0"
    "#;
    script(&[BIG, STARVE, body].concat());
}

#[test]
fn the_manuals_shell_commands_run() {
    let prepare = r#"
        mkdir "$T/bin" index mesh; ln -s "$(type -P cat)" "$T/bin/align"; PATH=$T/bin:$PATH
        echo ACGT >reads.fastq
    "#;
    in_pool(4, &format!("{prepare}{}", blocks("scheduling.md")[0]));
}
