//! `ifs exec --once` skips a task that is done, and runs one that may not be.

use crate::harness::{in_pool, script};

/// `runs SCRIPT [FLAG...]` and `skips SCRIPT [FLAG...]` say what is to become of a task, on each of two nodes in turn.
const PRELUDE: &str = r#"
    turn=0; : >"$T/ran"
    once() { ifs exec --once --node n$((turn++ % 2)) "${@:2}" -- sh -ec "echo >>$T/ran; $1"; }
    count() { wc -l <"$T/ran"; }
    expect() { local before; before=$(count); once "${@:2}"; same "$2: $(($(count) - before))" "$2: $1"; }
    runs() { expect 1 "$@"; }
    skips() { expect 0 "$@"; }
"#;

fn with_once(body: &str) {
    in_pool(2, &format!("{PRELUDE}\n{body}"));
}

#[test]
fn any_change_to_what_a_task_used_has_it_run_again() {
    with_once(
        r#"
        mkdir d parts; echo 1 >d/in; echo 1 >parts/a; echo 1 >one; echo 2 >two; ln -s one link; ln one twin
        task='cat d/in parts/* link twin >tmp; [ ! -e option ] || cat option >>tmp; mkdir -p o; mv tmp o/out; rm -f stale'
        runs "$task"; skips "$task"
        for change in 'cp -p d/in t; echo 2 >d/in; touch -r t d/in' 'mv d/in d/old; cp -p d/old d/in' \
            'mv d d2; mkdir d; echo 1 >d/in' 'echo >parts/b' 'rm parts/b' 'ln -sfn two link' 'rm twin; cp one twin' \
            'echo >option' 'touch stale' 'rm o/out' 'echo >>o/out' 'truncate -s 1 o/out' 'mv o o2'; do
            eval "$change"; echo "$change"; runs "$task"; skips "$task"
        done
        touch d/in o/out unrelated; cat o/out; skips "$task"
        exec 5>>d/in; echo unpublished >&5; turn=0; runs "$task"; exec 5>&-
        runs 'ls >listing'; skips 'ls >listing'; touch more; runs 'ls >listing'
        task='mkdir -p made; echo >made/a; cat made/* >all'
        runs "$task"; skips "$task"; echo >made/b; runs "$task"
        task='ln one stage; mkdir u; mv stage u/; cat u/stage >staged; rm -r u'
        runs "$task"; skips "$task"; echo >>one; runs "$task"
        echo >log; for verdict in runs skips; do $verdict ': *' >>log 3>>progress; echo >>progress; done
        task="[ ! -e late ] || cat late; touch $T/begun; until [ -e go ]; do sleep 0.02; done"
        for name in late never; do
            rm -f "$T/begun" go late; turn=0; once "$task" & eventually test -e "$T/begun"; touch $name go; wait $!
            if [[ $name == late ]]; then runs "$task"; else skips "$task"; fi; task+=' '
        done
        runs 'chmod 700 two'; skips 'chmod 700 two'; chmod 600 two; runs 'chmod 700 two'
        cp one packed; runs 'mv packed unpacked'; skips 'mv packed unpacked'; cp two packed; runs 'mv packed unpacked'
        "#,
    );
}

#[test]
fn tasks_are_equal_by_command_directory_redirections_and_named_variables() {
    with_once(
        r#"
        mkdir d; echo a >a; echo b >b; echo c >"$T/c"
        runs true; skips true; (cd d; runs true)
        X=1 skips true; X=1 runs true --env X; X=1 skips true --env X; X=2 runs true --env X; runs true --env X
        runs cat <a; skips cat <a; runs cat <b; echo a >a; runs cat <a
        runs cat <"$T/c"; skips cat <"$T/c"; echo d >>"$T/c"; runs cat <"$T/c"
        seq 3 >lines; for verdict in runs skips; do same "$({ $verdict 'read -r x'; cat; } <lines | xargs)" "2 3"; done
        printf '#!/bin/sh\necho 1' >"$T/tool"; chmod +x "$T/tool"; ifs exec --once -- "$T/tool"
        printf 0 >>"$T/tool"; same "$(ifs exec --once -- "$T/tool")" 10
        stamp() { IFS_ONCE=$1 ifs exec -- date +%N; }
        same "$(stamp 1)" "$(stamp 1)"; [[ $(stamp 0) != "$(stamp 1)" ]]
        refuses 2 'IFS_ONCE is "twice"' stamp twice
        refuses 2 'need --launcher daemon' ifs exec --once --launcher ssh -- true
        refuses 2 "a variable's name" ifs exec --once --env A=b -- true
        "#,
    );
}

#[test]
fn a_task_runs_in_any_doubt() {
    with_once(
        r#"
        always() { runs "$@"; runs "$@"; }
        for _ in 1 2; do echo a | runs 'cat >piped'; runs 'cat <&3' 3< <(echo a); runs 'echo >&3' 3>"$T/side"; done
        for _ in 1 2; do same "$(runs 'echo a >&4' 4>&1 >/dev/null)" a; done
        for verdict in runs skips; do $verdict : 3>"$T/lock" 4> >(cat); done
        grep 'never skips it: it had a pipe' <<<"$(ifs why piped)"
        true | runs 'cat >empty'; true | skips 'cat >empty'
        mkfifo fifo; for _ in 1 2; do echo a >fifo & turn=0; runs 'cat fifo'; done
        echo 0 >count; always 'n=$(cat count); echo $((n + 1)) >count'
        echo 0 >log; always 'echo >>log'
        always 'ifs exec -- true'
        for _ in 1 2; do echo >"$T/nameless"; { rm "$T/nameless"; runs cat; } <"$T/nameless"; done
        always 'sleep 5 >/dev/null 2>&1 &'
        always 'head -c 65537 /dev/zero' >/dev/null
        for _ in 1 2; do exits 3 once 'exit 3'; done; same "$(count)" 26
        for other in n0 n1; do
            task="echo a >$other; touch $T/begun; until [ -e $T/go ]; do sleep 0.02; done; echo b >>$other"
            rm -f "$T/begun" "$T/go"; turn=0; once "$task" &
            eventually test -e "$T/begun"; (cd "$(mount_of $other)"; echo c >>$other); touch "$T/go"; wait $!
            runs "$task"; skips "$task"
        done
        "#,
    );
}

#[test]
fn a_skipped_task_prints_what_it_printed() {
    with_once(
        r#"
        task='echo out; echo err >&2; printf "\0\377"'
        runs "$task" >/dev/null 2>&1
        skips "$task" >"$T/out" 2>"$T/err"; cmp "$T/out" <(printf 'out\n\0\377'); same "$(<"$T/err")" err
        skips "$task" >copy; cmp copy "$T/out"; grep 'echo out' <<<"$(ifs why copy)"
        for verdict in runs skips skips; do $verdict 'seq 9' >nine; $verdict 'tac nine' >back; done
        seq 9 >nine; runs 'tac nine' >back
        task='for n in 1 2; do echo out; echo err >&2; done'
        runs "$task" >>log 2>&1; skips "$task" >>log 2>&1; same "$(xargs <log)" "out err out err out err out err"
        same "$(runs "$task" 2>/dev/null | xargs)" "out out"
        runs 'head -c 65536 /dev/zero' | wc -c; same "$(skips 'head -c 65536 /dev/zero' | wc -c)" 65536
        for _ in 1 2; do exits 1 eval 'once "echo lost" >/dev/full'; says "cannot write the task's output"; done
        "#,
    );
}

#[test]
fn equal_tasks_that_start_together_run_once() {
    with_once(
        r#"
        task="until [ -e $T/go ]; do sleep 0.02; done; date +%N | tee out"
        once "$task" & first=$!
        eventually test -s "$T/ran"
        for caller in 1 2 3 4 5 6; do (cd "$(mount_of n$((caller % 2)))"; once "$task" >"$T/said$caller") & done
        kill -- $(pgrep -P $first); eventually eval '(($(count) == 2))'
        touch "$T/go"; wait
        same "$(count) $(sort -u "$T"/said*)" "2 $(<out)"
        "#,
    );
}

#[test]
fn a_task_whose_output_was_lost_runs_again() {
    needs!("fuse");
    script(&format!(
        r#"{PRELUDE}
        up --local 3; cd "$M"; turn=1; runs 'seq 9999 >out'; test -e out
        kill_node n1; eventually eval 'ifs lost | grep out'
        turn=0; runs 'seq 9999 >out'; same "$(wc -l <out)" 9999
        cd /; ifs down --force
        "#
    ));
}

#[test]
fn a_project_that_is_submitted_again_runs_only_its_tail() {
    needs!("fuse", "userns");
    script(
        r#"
        mkdir -p project/data; cd project; for n in 1 2 3 4; do seq $n 999 >data/$n; done; echo old >1.sum
        cat >sweep <<'END'
mkdir -p work; exec >>sweep.log 2>&1
for n in $(seq "$1"); do
    ifs exec -- sh -c "echo a$n >>$T/ran; sort data/$n >work/$n; echo sorted"
    ifs exec -- sh -c "echo b$n >>$T/ran; cksum <$PWD/work/$n >$n.sum"
done
ifs why --json 1.sum >"$T/why"
END
        submit() { : >"$T/ran"; IFS_ONCE=1 ifs run --local "$1" --overlay . --scratch work/ --checkpoint saved -- sh -e sweep "$2"; xargs <"$T/ran"; }
        same "$(submit 3 3)" "a1 b1 a2 b2 a3 b3"
        same "$(submit 1 4)" "a4 b4"
        grep -F "\"inputs\":[\"$PWD/work/1\"]" "$T/why"
        cp -p data/2 "$T/stamp"; seq 999 | tail -n +2 | tr 5 6 >data/2; touch -r "$T/stamp" data/2; rm 3.sum
        same "$(submit 2 4)" "a2 b2 b3"
        same "$(<2.sum) $(grep -c sorted sweep.log)" "$(sort data/2 | cksum) 11"
        "#,
    );
}

#[test]
fn the_next_job_sees_new_names_in_its_inputs_and_prints_its_own_paths() {
    needs!("fuse");
    script(
        r#"
        mkdir ref; tasks='IFS_ONCE=1; export IFS_ONCE
            ifs exec -- date +%N; ifs exec --no-guess -- sh -c "cat ref/option || echo none"; ifs exec -- pwd'
        submit() { ifs run --local 1 --mount "$1" --checkpoint saved --input ref -- sh -c "$tasks" | xargs; }
        read -r stamp _ < <(submit first); echo some >ref/option
        same "$(submit second)" "$stamp some $T/second"
        "#,
    );
}
