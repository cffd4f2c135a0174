//! `checkpoint` and `drain` as commands, and the checkpoints that nobody asks for.

use crate::harness::{in_pool, script};

#[test]
fn a_checkpoint_restores_on_other_nodes() {
    in_pool(
        3,
        r#"
        on n2 'seq 99999 >file'
        grep '^generation 1: ' <<<"$(ifs checkpoint ../saved)"
        grep '"generation":2' <<<"$(ifs checkpoint --json ../saved)"
        ifs run --mount "$T/second" --restore "$T/saved" -- cat file | cmp - file
        "#,
    );
}

#[test]
fn drain_retires_a_node_and_keeps_its_files() {
    in_pool(
        3,
        r#"
        on n2 'seq 99999 >file'; retired=$(mount_of n2)
        ifs drain n2
        eventually is_false mounted "$retired"
        same "$(ifs status --names | sort | xargs)" "n0 n1"
        cmp file <(seq 99999)
        "#,
    );
}

#[test]
fn run_saves_on_sigterm_and_resumes_with_its_attachments() {
    needs!("fuse");
    script(
        r#"
        mkdir data; echo input >data/file
        flags=(--mount m --checkpoint saved --input data --output out)
        ifs run --local 3 "${flags[@]}" -- sh -c 'seq 99999 >state; touch "$T/ready"; exec sleep 600' &
        eventually test -e ready
        kill -TERM $!; ends_with 143 $!
        ifs run "${flags[@]}" -- sh -c 'cat data/file state >out/all'
        cmp out/all <(echo input; seq 99999)
        "#,
    );
}

#[test]
fn a_command_that_ignores_sigterm_does_not_hold_the_checkpoint_up() {
    needs!("fuse");
    script(
        r#"
        ifs run --mount m --checkpoint saved -- sh -c '
            trap "" TERM; touch "$T/ready"; until [ -e "$T/saved/manifest.json" ]; do sleep 0.1; done' &
        eventually test -e ready
        kill -TERM $!; wait $!
        "#,
    );
}

#[test]
fn a_checkpoint_is_saved_ahead_of_the_deadline() {
    needs!("fuse");
    script(
        r#"
        up --local 2 --checkpoint saved --deadline 10s
        eventually test -e saved/manifest.json
        echo late >m/file
        ifs down
        same "$(run --checkpoint saved -- cat file)" late
        "#,
    );
}

#[test]
fn periodic_checkpoints_outlive_the_node_that_made_them() {
    needs!("fuse");
    script(
        r#"
        for name in n0 n1 n2; do start_daemon $name --expect 3 --checkpoint saved --checkpoint-every 1s; done
        for name in n0 n1 n2; do eventually mounted "$T/$name"; done
        mapfile -t order < <(ifs status --mount n0 --json | grep -oP '"name":"\K[^"]*')
        export IFS_MOUNT=$T/${order[2]}
        eventually test -e saved/manifest.json
        ifs drain "${order[0]}"
        touch drained
        eventually test saved/manifest.json -nt drained
        ifs down
        "#,
    );
}

#[test]
fn the_automatic_interval_follows_the_failure_rate() {
    needs!("fuse");
    script(
        r#"
        ifs up --mount steady --checkpoint rarely --checkpoint-every auto --mtbf 900years
        head -c 20M /dev/urandom >steady/file
        up --checkpoint often --checkpoint-every auto --mtbf 1m
        eventually test -e often/manifest.json
        absent rarely/manifest.json
        ifs down; ifs down --mount steady
        "#,
    );
}
