//! Pools that end in other ways than by `ifs down` keep their outputs, and leave nothing behind.

use crate::harness::script;

/// `daemon NAME` prints the process id of a node that this test launched.
fn with_daemons(body: &str) {
    needs!("fuse", "pgrep");
    let tools = r#"
        daemon() {
            for pid in $(pgrep -fx "[^ ]*/ifs internal node $1"); do
                if grep -qszxF "T=$T" "/proc/$pid/environ"; then echo "$pid"; fi
            done | grep .
        }
    "#;
    script(&format!("{tools}\n{body}"));
}

#[test]
fn daemons_ignore_the_signals_that_warn_tasks_and_save_on_the_others() {
    with_daemons(
        r#"
        for signal in HUP INT TERM; do
            up --local 3 --output out
            daemons=("$(daemon n0)" "$(daemon n1)" "$(daemon n2)")
            kill -USR1 "${daemons[@]}"; kill -USR2 "${daemons[@]}"
            on n1 'echo "$0" >"$IFS_MOUNT/out/file"' $signal
            kill -$signal "${daemons[@]}"
            for pid in "${daemons[@]}"; do eventually ended "$pid"; done
            same "$(cat out/file)" $signal
            nothing_mounted
        done
        "#,
    );
}

#[test]
fn a_daemon_started_by_hand_saves_or_says_that_it_could_not() {
    with_daemons(
        r#"
        start_daemon m --checkpoint saved; eventually mounted "$M"
        ifs attach --write-back out m/out; echo kept | tee m/scratch >m/out/file
        kill $!; wait $!
        ifs checkpoint --extract saved plain
        same "$(cat out/file plain/scratch | xargs)" "kept kept"

        start_daemon m 2>log; eventually mounted "$M"
        ifs attach --write-back gone m/out; ls m/out; rmdir gone; echo lost >m/out/file
        kill $!; ends_with 1 $!
        grep 'not saved: .*gone/file' log
        "#,
    );
}

#[test]
fn one_node_that_loses_its_launcher_does_not_end_the_pool() {
    with_daemons(
        r#"
        # Stands in for ssh, and hangs up when its `cat` is ended.
        cat >ssh <<'END'
#!/bin/bash
host=${*: -2:1}
exec 3<&0
exec sh -c "${*: -1}" < <(exec sh -c 'echo $$ >"$T/$0.link"; exec cat' "$host" <&3 2>/dev/null)
END
        chmod +x ssh; printf '%s\n' a b c >hosts
        IFS_SSH=$T/ssh up --hostfile hosts --interface lo
        mounts() { ifs status --json | grep -oE '"mount": *"[^"]*"' | cut -d '"' -f 4; }
        for mount in $(mounts); do echo "$mount" >"$mount/from-$(basename "$mount")"; done
        kill "$(cat b.link)" "$(cat c.link)"
        alone() { [[ $(ifs status --json | grep -oE '"mounted": *true' | wc -l) == 1 ]]; }
        eventually alone
        same "$(cat m/from-* | wc -l) $(ifs status --names | xargs)" "3 a b c"
        last=$(daemon c); ifs down; eventually ended "$last"
        "#,
    );
}

#[test]
fn run_saves_and_ends_after_its_mount_was_taken_away() {
    with_daemons(
        r#"
        run --local 2 --output out -- sh -c 'echo kept >out/file; cd /; fusermount3 -uz "$IFS_MOUNT"'
        same "$(cat out/file)" kept
        nothing_mounted
        "#,
    );
}

#[test]
fn a_node_that_slept_through_the_end_of_its_pool_leaves() {
    with_daemons(
        r#"
        up --local 3; sleeper=$(daemon n2); kill -STOP "$sleeper"
        eventually sh -c 'ifs status | grep -E "^n2 +down"'
        ifs down; kill -CONT "$sleeper"
        eventually ended "$sleeper"
        nothing_mounted
        "#,
    );
}

#[test]
fn output_cannot_silently_stay_in_the_pool() {
    with_daemons(
        r#"
        exits 1 run --output results -- mv results old; says 'busy'
        exits 1 run -- sh -c 'echo x >file; ifs flush file'; says 'not in a write-back folder'
        run --checkpoint saved --output first -- mkdir second
        exits 0 run --restore saved --output first --output second -- sh -c 'echo x | tee first/file second/file'
        cmp first/file second/file
        "#,
    );
}

/// Only a debug build can be told where to panic.
#[test]
#[cfg(debug_assertions)]
fn a_panic_in_a_background_job_ends_the_daemon_and_the_pool_fails_over() {
    with_daemons(
        r#"
        ulimit -c 0
        for name in n0 n1; do start_daemon $name --expect 3 --replicas 2; done
        IFS_TEST_PANIC_IN_JOB=store.free start_daemon n2 --expect 3 --replicas 2 2>n2.log; buggy=$!
        for name in n0 n1 n2; do eventually mounted "$T/$name"; done
        export IFS_MOUNT=$T/n0
        eventually eval 'ifs status | grep -x "degraded: 0"'
        seq 99999 >n2/kept; seq 99999 >n2/removed; sync n2/kept n2/removed

        # Nothing waits for the job that frees a removed file's bytes.
        rm n0/removed
        eventually ended $buggy; ends_with 134 $buggy
        grep '^ifs: n2: the job store.free panicked' n2.log
        eventually eval 'ifs status | grep -E "^n2 +down"'
        cmp n1/kept <(seq 99999)
        fusermount3 -uz n2; ifs down
        "#,
    );
}
