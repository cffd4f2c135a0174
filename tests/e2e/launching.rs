//! `run`, `up`, `down`, `daemon` and `exec` on one machine.

use crate::harness::{in_pool, script};

#[test]
fn run_gives_the_command_a_mount_and_returns_its_status() {
    needs!("fuse");
    script(
        r#"
        mkdir tools; cp "$(command -v ifs)" tools/renamed
        printf '#!/bin/sh\necho "$PWD $IFS_MOUNT $IFS_START_DIR $(ifs status --names) $(cat)"; exit 7\n' >job
        chmod +x job
        status=0
        said=$(echo input | PATH=/usr/bin:/bin tools/renamed run --mount m -- ./job 2>log) || status=$?
        same "$status $said" "7 $M $M $T n0 input"
        grep -q 'read .* local, .* remote' log
        exits 127 run -- no-such-program
        exits 137 run -- sh -c 'kill -KILL $$'
        nothing_mounted
        same "$(ls -A "$T"/ifs-user-* | grep -v '^bin$' || true)" ""
        "#,
    );
}

#[test]
fn pools_that_start_together_get_different_default_mounts() {
    needs!("fuse");
    script(
        r#"
        for pool in 1 2 3; do
            ifs run -- sh -c 'echo "$IFS_MOUNT" >>"$T/points"; until [ -e "$T/go" ]; do sleep 0.1; done' &
            runs+=($!)
        done
        all_up() { [[ $(sort -u points | wc -l) == 3 ]]; }
        eventually all_up
        touch go
        for pid in "${runs[@]}"; do wait "$pid"; done
        "#,
    );
}

#[test]
fn up_and_down_leave_nothing() {
    needs!("fuse");
    script(
        r#"
        same "$(ifs up --local 3 --mount m --ram ram --ram-size 32MiB --ssd ssd --ssd-size 1% --pool pool)" "$M"
        same "$(ifs status --mount m --names | xargs)" "n0 n1 n2"
        same "$(stat -c %a pool)" 700
        head -c 3M /dev/urandom >m/file
        cd m; ifs down; cd "$T"
        nothing_mounted
        same "$(find ram ssd m -mindepth 1)" ""
        run --local 2 --pool pool -- test ! -e file
        "#,
    );
}

#[test]
fn run_passes_signals_on_and_still_saves() {
    needs!("fuse");
    script(
        r#"
        ifs run --mount m --output out -- bash -c '
            trap "echo last words >out/file; exit 9" TERM
            touch "$T/ready"; while :; do sleep 0.1; done' &
        eventually test -e ready
        kill -TERM $!
        ends_with 9 $!
        same "$(cat out/file)" "last words"
        nothing_mounted
        "#,
    );
}

#[test]
fn killing_run_ends_the_task_saves_and_unmounts() {
    needs!("fuse");
    script(
        r#"
        ifs run --local 3 --mount m --ram ram --output out -- sh -c 'echo kept >out/file; echo $$ >"$T/pid"; exec sleep 600' &
        eventually test -s pid
        kill -KILL $!
        eventually nothing_mounted
        eventually ended "$(cat pid)"
        eventually grep kept out/file
        eventually rmdir ram
        "#,
    );
}

#[test]
fn run_outlives_its_first_node() {
    needs!("fuse");
    script(
        r#"
        run --local 3 --output out -- sh -ec '
            other=$(ifs exec --node n2 -- printenv IFS_MOUNT)
            cd "$other"; ifs drain --mount . n0; echo late >out/file'
        same "$(cat out/file)" late
        nothing_mounted
        "#,
    );
}

#[test]
fn daemons_started_by_hand_meet_and_clean_up_on_sigterm() {
    needs!("fuse");
    script(
        r#"
        start_daemon a --expect 2; a=$!
        start_daemon b --expect 2; b=$!
        eventually mounted "$T/a"; eventually mounted "$T/b"
        echo hello >a/file
        same "$(cd a; ifs exec --node b -- sh -c 'echo "$PWD $(cat file)"')" "$T/b hello"
        kill -TERM $a $b; wait $a; wait $b
        nothing_mounted
        rmdir ram
        "#,
    );
}

#[test]
fn a_stale_mount_is_reported_and_cleared() {
    needs!("fuse");
    script(
        r#"
        crash() { start_daemon a; eventually ifs status --mount a; kill -KILL $!; ends_with 137 $!; mounted "$T/a"; }
        crash
        refuses 1 'cannot reach the daemon' ifs status --mount a
        refuses 1 'has died' ifs down --mount a
        grep -F "$T/a" <<<"$(ifs doctor)"
        crash
        ifs down --force --mount a
        nothing_mounted
        "#,
    );
}

#[test]
fn exec_moves_the_directory_and_paths_to_the_node() {
    in_pool(
        3,
        r#"
        there=$(mount_of n2)
        mkdir deep; cd deep
        same "$(ifs exec --node n2 -- pwd)" "$there/deep"
        same "$(cd "$T"; ifs exec --node n2 -- pwd)" "$T"
        ifs exec --node n2 -- dd if=/dev/urandom "of=$M/deep/file" bs=1M count=1 status=none
        same "$(holders file)" n2
        same "$(echo in | WORD='a b' on n1 'echo "$(cat) $WORD $IFS_NODE $0"' '$x "y"')" 'in a b n1 $x "y"'
        exits 42 on n1 'exit 42'
        refuses 127 'n1: cannot run' ifs exec --node n1 -- no-such-program
        refuses 1 'no node "n9"; it has n' ifs exec --node n9 -- true
        "#,
    );
}
