//! The records of tasks, as `ifs why` shows them.

use crate::harness::{in_pool, script};

#[test]
fn a_record_has_what_descendants_and_redirections_used_and_nothing_of_bystanders() {
    in_pool(
        3,
        r#"
        for name in raw hidden given other; do echo $name >$name; done; ln -s hidden link
        on n1 'until [ -e end ]; do cat other >noise; sleep 0.01; done' & task=$!
        (cd "$(mount_of n1)"; until [ -e end ]; do cat other >hum; sleep 0.01; done) & outsider=$!
        eventually test -e noise -a -e hum
        on n1 'mkdir t; setsid -w cat raw link >t/part; echo >gone; cat gone; rm gone; mv t d'
        for node in n0 n2; do
            ifs exec --node $node -- cat - d/part <given >out-$node
            same "$(lineage out-$node)" "$node: d/part given -> out-$node; n1: hidden raw -> d/part"
            ifs exec --node $node -- cat raw 1<>both-$node
            same "$(lineage both-$node)" "$node: raw -> both-$node"
        done
        touch end; wait $task $outsider
        on n2 "cat $M/raw >$M/far"
        same "$(lineage far)" "n2: raw -> far"
        same "$(lineage raw)" ""
        "#,
    );
}

#[test]
fn records_follow_renames_and_versions() {
    in_pool(
        2,
        r#"
        echo 1 >a; mkdir d
        on n0 'cat a >d/b'; on n1 'cat d/b >c'
        mv d e; mv c "x y"; ln a a2
        same "$(lineage "x y")" "n1: e/b -> x y; n0: a -> e/b"
        on n1 'echo new >e/b'
        same "$(lineage e/b); $(lineage "x y")" "n1:  -> e/b; n1: e/b -> x y; n0: a -> e/b"
        on n0 'cat a >>log'; on n1 'echo >>log'
        same "$(lineage log)" "n1:  -> log; n0: a -> log"
        echo by hand >log; same "$(ifs why log)" "no task has made log as it is now"
        exits 3 on n1 'echo >$0; exit 3' $'odd\e"\\'
        grep -F '"status":3' <<<"$(ifs why --json odd*)"
        is_false grep -q $'\e' <<<"$(ifs why odd*; ifs why --dot odd*)"
        grep -E '^  t[0-9]+ -> f0;$' <<<"$(ifs why --dot odd*)"
        refuses 1 'is not a regular file' ifs why e
        refuses 1 'No such file' ifs why absent
        "#,
    );
}

#[test]
fn records_outlive_a_death_a_drain_and_the_pool() {
    needs!("fuse", "python3");
    script(
        r#"
        up --local 4; cd "$M"; mkdir many; (cd many; seq 300 | xargs touch)
        seq 9999 >f0
        for step in $(seq 12); do on n$((step % 4)) "cat f$((step - 1)) many/* >f$step"; done
        on n3 'cat f12 >last'; before=$(lineage last); same "$(grep -o many/300 <<<"$before" | wc -l)" 12
        kill_node n3; eventually eval 'ifs lost | grep last'
        same "$(lineage last)" "$before"
        ifs drain n1; same "$(lineage last)" "$before"
        ifs checkpoint "$T/saved" || true; cd /; ifs down --force
        M=$T/next; up --local 2 --restore "$T/saved"; cd "$M"
        same "$(lineage last)" "$before"
        cd /; ifs down
        "#,
    );
}

#[test]
fn the_environment_is_kept_only_for_remake_and_never_shown() {
    needs!("fuse");
    script(
        r#"
        job='TOKEN=hunter$((1 + 1)) ifs exec --once --env TOKEN -- sh -c "echo >out"
            ifs why out; ifs why --json out; ifs report --html /dev/stdout'
        run --local 2 --checkpoint plain -- sh -ec "$job" >shown
        run --local 2 --checkpoint kept --remake -- sh -ec "$job" >>shown
        is_false grep -rq hunter2 plain shown
        grep -rq hunter2 kept
        run --local 1 --restore kept --checkpoint dropped -- true
        is_false grep -rq hunter2 dropped
        "#,
    );
}

#[test]
fn the_records_in_a_checkpoint_of_format_3_are_read() {
    needs!("fuse", "python3");
    script(
        r#"
        cp -r "$ROOT/ifs-daemon/tests/fixtures/history-v3" saved
        up --local 2 --restore saved; cd "$M"
        same "$(lineage sorted)" "n1: numbers -> sorted; n0:  -> numbers"
        same "$(ifs exec --once -n -- sh -c 'sort -r numbers >sorted; echo at $(date +%Y%m%d)')" "at 20261230"
        cd /; ifs down
        "#,
    );
}
