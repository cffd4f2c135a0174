//! `broadcast`, `gather` and `reduce`.

use crate::harness::in_pool;

#[test]
fn broadcast_reaches_the_nodes_named_and_then_all() {
    in_pool(
        4,
        r#"
        mkdir -p tree/below; on n1 'head -c 3M /dev/urandom >tree/a; head -c 200K /dev/urandom >tree/below/b'
        ifs broadcast --nodes 'n2, n3' tree/a
        same "$(holders tree/a)" "n1 n2 n3"
        same "$(ifs broadcast tree 2>&1)" ""
        same "$(holders tree/below/b)" "n0 n1 n2 n3"
        "#,
    );
}

#[test]
fn gather_packs_what_tar_would() {
    in_pool(
        3,
        r#"
        long=$(printf 'x%.0s' {1..150})
        mkdir -p "out/$long" out/empty
        for node in n0 n1 n2; do on $node 'for n in {1..30}; do seq $((n * n * 9)) >out/$IFS_NODE-$n; done'; done
        on n2 'head -c 5M /dev/urandom >out/large'
        touch "out/$long/$long" out/$'new\nline\xff' ./-dash
        ln "out/$long/$long" out/z-hard; ln -s "$long/$long" out/soft; mkfifo out/pipe; chmod 2750 out/empty
        list() { tar --numeric-owner --full-time -tvf "$1"; }
        cd out
        for path in . ../out/ "$M/out" ./large soft ../-dash; do
            ifs gather --output "$T/ours.tar" -- "$path"
            tar --sort=name -cf "$T/theirs.tar" -- "$path" 2>/dev/null
            diff <(list "$T/ours.tar") <(list "$T/theirs.tar")
        done
        cd ..
        ifs gather --output - out | tar -d
        ifs gather --output out/self.tar out; ifs gather --output out/self.tar out
        on n1 'tar -df out/self.tar'
        names=$(list out/self.tar); is_false grep -a -e self.tar -e draft <<<"$names"
        "#,
    );
}

#[test]
fn reduce_keeps_order_and_leaves_only_the_output() {
    in_pool(
        3,
        r#"
        mkdir parts
        for node in 0 1 2; do on n$node 'for n in $(seq 1$0 3 50); do seq $n 999 >"parts/part $n"; done' $node; done
        echo outside >"$T/extra"; ln -s "$M/parts/part 10" link
        inputs=(parts/* "$T/extra" link)
        for fan_in in 2 5; do
            ifs reduce --fan-in $fan_in --output all "${inputs[@]}" -- sh -c 'cat "$@" >"$0"' '{output}' '{inputs}'
            cmp all <(cat "${inputs[@]}")
        done
        printf '%s\0' parts/* | ifs reduce --commutative -0 --from - --output "$T/set" -- sort -un '{inputs}'
        cmp "$T/set" <(seq 10 999)
        WORD=mine ifs reduce --output one "$T/extra" -- sh -c 'echo "$WORD $(cat "$0") $(ls -d parts)"' '{inputs}'
        same "$(cat one)" "mine outside parts"
        same "$(ls -A | xargs)" "all link one parts"
        "#,
    );
}

#[test]
fn combiners_run_where_the_inputs_are() {
    in_pool(
        3,
        r#"
        on n2 'for n in 1 2 3 4 5 6; do head -c 100K /dev/urandom >in$n; done'
        ifs reduce --output where in* -- sh -c 'echo "$IFS_NODE $IFS_MOUNT" >>"$T/mounts"' '{inputs}'
        same "$(sort -u "$T/mounts")" "n2 $(mount_of n2)"
        "#,
    );
}

#[test]
fn a_failing_combiner_is_named_and_the_old_output_stays() {
    in_pool(
        2,
        r#"
        on n1 'for n in {1..9}; do seq 999 >in$n; done'; echo old >out
        exits 1 ifs reduce --output out in* -- sh -c 'echo half >"$0"; echo "bad record" >&2; exit 3' '{output}' '{inputs}'
        says 'n1: the combiner failed with exit status: 3'; says 'bad record'
        refuses 1 'did not write' ifs reduce --output out in* -- true '{output}' '{inputs}'
        exits 1 ifs reduce --output out in* -- no-such-program '{inputs}'; says 'cannot run "no-such-program"'
        same "$(cat out) $(ls -A | grep -v '^in')" "old out"
        "#,
    );
}

#[test]
fn a_daemon_that_a_combiner_starts_does_not_hold_reduce_up() {
    in_pool(
        1,
        r#"
        echo one >in
        timeout 60 ifs reduce --output out in -- sh -c '
            (cd /; exec setsid sh -c "echo \$\$ >$T/pid; exec sleep 90" >/dev/null) &
            until [ -s "$T/pid" ]; do sleep 0.05; done; cat "$0"' '{inputs}'
        kill "$(cat "$T/pid")"; same "$(cat out)" one
        "#,
    );
}

#[test]
fn interrupting_reduce_stops_every_combiner() {
    in_pool(
        2,
        r#"
        for node in n0 n1; do on $node 'for n in 1 2; do seq 999 >in-$IFS_NODE-$n; done'; done
        both_run() { [[ $(wc -l <"$T/pids") == 2 ]]; }
        for signal in INT KILL; do
            : >"$T/pids"
            ifs reduce --output out in* -- sh -c 'sleep 600 & echo $! >>"$T/pids"; wait' '{inputs}' &
            eventually both_run
            kill -$signal $!
            if [[ $signal == INT ]]; then ends_with 1 $!; else ends_with 137 $!; fi
            for pid in $(cat "$T/pids"); do eventually ended "$pid"; done
            # What a killed reduction leaves, the next one clears.
            [[ $signal == INT ]] || ifs reduce --output "$T/next" in* -- cat '{inputs}'
            same "$(ls -A | grep -v '^in' || true)" ""
        done
        "#,
    );
}

#[test]
fn reduce_takes_100_000_inputs() {
    in_pool(
        2,
        r#"
        for node in n0 n1; do on $node 'for n in {1..50}; do seq $n 70 >$IFS_NODE-$n; done'; done
        for round in {1..1000}; do printf '%s\n' n0-{1..50} n1-{1..50}; done >"$T/list"
        ifs reduce --commutative --fan-in 500 --from "$T/list" --output all -- cat '{inputs}'
        same "$(wc -l <all)" $((1000 * $(cat n?-* | wc -l)))
        "#,
    );
}
