//! Tasks that the resident launchers start: like children of their callers, placed, counted, and ended.

use crate::harness::{in_pool, script};

/// Runs `body` for a task on the caller's node and for one on another, with `$node` naming it.
fn on_both(body: &str) {
    in_pool(2, &format!("for node in n0 n1; do\nx() {{ ifs exec --node $node -- \"$@\"; }}\n{body}\ndone"));
}

#[test]
fn a_task_inherits_what_a_child_would() {
    on_both(
        r#"
        show='umask; ulimit -Sn -Ht; nice; trap; grep ^SigBlk /proc/self/status; echo "$WORD"; ls /proc/self/fd'
        shape() { (umask 027; ulimit -Sn 300; ulimit -t 900; trap '' USR2; WORD=$'a\nb' nice -n 3 "$@" bash -c "$show" 7>"$T/seven" 8<"$T/.script"); }
        same "$(shape ifs exec --node $node --)" "$(shape)"
        refuses 127 "^ifs: $node: cannot run \"absent\"" x absent
        touch plain; refuses 126 'Permission denied' x ./plain
        same "$(python3 -c "import subprocess as s; print(s.call('ifs exec --node $node -- sh -c'.split() + ['kill -USR1 \$\$']))")" -10
        x diff <(echo a) <(echo a)
        same "$(x sh -c 'for n in 1 2 3; do echo out; echo err >&2; done' 2>&1 | xargs)" "out err out err out err"
        "#,
    );
}

#[test]
fn streams_push_back_and_close() {
    on_both(
        r#"
        head -c 20M /dev/urandom >"$T/noise"
        cat "$T/noise" | x cat | cmp - "$T/noise"
        # The writer has stopped for want of a reader once half a second passes with no progress.
        mkfifo "$T/fifo$node"; exec 5<>"$T/fifo$node"
        x sh -c 'echo $$ >"$T/pid"; exec yes' >"$T/fifo$node" 5<&- &
        written() { awk '/^wchar/ { print $2 }' "/proc/$(cat "$T/pid")/io"; }
        is_stuck() { before=$(written); sleep 0.5; ((before > 30000 && before == $(written))); }
        eventually is_stuck
        (($(written) < 4 << 20))
        exec 5<&-; ends_with 141 $!
        "#,
    );
    in_pool(2, "refuses 1 'cannot write.*No space' sh -c 'ifs exec --node n1 -- echo lost >/dev/full'");
}

#[test]
fn a_task_takes_from_its_input_only_what_it_reads() {
    on_both(
        r#"
        seq 6 >list; seq 6 >"$T/list"
        pairs() { while read -r line; do x true; x sh -c 'read -r next; echo "$0-$next"' "$line"; done | xargs; }
        same "$(pairs <list) $(pairs <"$T/list") $(seq 6 | pairs)" "1-2 3-4 5-6 1-2 3-4 5-6 1-2 3-4 5-6"
        { rm list; same "$(pairs)" "1-2 3-4 5-6"; } <list
        same "$(seq 2 | { ifs exec -n --node $node -- cat; echo then; cat; } | xargs)" "then 1 2"
        "#,
    );
}

#[test]
fn a_redirected_pool_file_is_written_on_the_tasks_node_and_shared_as_a_child_would_share_it() {
    in_pool(
        3,
        r#"
        ifs exec --node n2 -- head -c 1M /dev/urandom >out
        same "$(holders out)" n2
        { echo a; on n1 'echo b'; echo c; on n2 'echo d >&2'; on n0 'echo e'; echo f; } >log 2>&1
        { echo g; on n1 'echo h'; echo i; } >>log
        same "$(xargs <log) $(on n2 'xargs <log')" "a b c d e f g h i a b c d e f g h i"
        lines='for n in $(seq 200); do echo "$0 $n"; done'
        { for node in n0 n1 n2 n1; do on $node "$lines" $node & done; bash -c "$lines" here; wait; echo end; } >many
        same "$(grep -cE '^(n[012]|here) [0-9]+$' many) $(wc -l <many) $(tail -n 1 many)" "1000 1001 end"
        # A program that goes back to fill in a header.
        header='import os; os.write(1, b"????body"); os.lseek(1, 2, 0); os.write(1, b"head")'
        { printf ab; ifs exec --node n1 -- python3 -c "$header"; printf B; } >image
        same "$(cat image)" abheadBody
        "#,
    );
}

#[test]
fn signals_stop_continue_and_end_a_task() {
    on_both(
        r#"
        start() { rm -f "$T/pid"; ifs exec --node $node -- bash -c "$1"' & echo $! >"$T/pid"; wait' & eventually test -s "$T/pid"; }
        state() { grep -q "^State:.$1" "/proc/$2/status"; }
        start 'sleep 300'
        kill -TSTP $!; eventually state T "$(cat "$T/pid")"; eventually state T $!
        kill -CONT $!; eventually state S "$(cat "$T/pid")"
        kill -TERM $!; eventually ended $!; ends_with 143 $!; ended "$(cat "$T/pid")"
        start 'trap "" TERM; setsid env -i sleep 300'
        kill -KILL $!; ends_with 137 $!; eventually ended "$(cat "$T/pid")"
        "#,
    );
}

#[test]
fn what_a_task_leaves_running_ends_with_the_pool() {
    needs!("fuse");
    script(
        r#"
        up --local 2
        left=$(on n1 'sleep 300 & echo $!'); running "$left"
        on n0 'echo $$ >"$T/pid"; exec sleep 300' 2>said &
        eventually test -s pid
        ifs down
        ends_with 125 $!; grep 'n0: the task has ended with its node' said
        eventually ended "$left"; ended "$(cat pid)"
        "#,
    );
}

#[test]
fn a_task_has_a_terminal_where_its_caller_has_one() {
    on_both(r#"python3 "$ROOT/tests/e2e/programs/terminal.py" ifs exec --node $node --"#);
}

#[test]
fn inputs_are_guessed_from_the_commands_words() {
    in_pool(
        4,
        r#"
        on n2 'head -c 30M /dev/urandom >"in put"'; on n3 'head -c 60M /dev/urandom >out'
        where='echo $IFS_NODE'
        same "$(ifs exec -- sh -c "$where" 'in put') $(ifs exec -- sh -c "$where" "--in=$M/in put")" "n2 n2"
        same "$(ifs exec -- sh -c "$where; false && cat 'in put' >out; true") $(ifs exec -- sh -c "$where" <out)" "n2 n3"
        same "$(ifs exec --no-guess -- sh -c "$where" out) $(ifs exec --input 'in put' -- sh -c "$where" out)" "n0 n2"
        "#,
    );
}

#[test]
fn resources_are_counted_across_callers() {
    needs!("fuse");
    script(
        r#"
        CUDA_VISIBLE_DEVICES=3,5 up --local 2; cd "$M"
        refuses 1 'no node can take the task: 2 with too few GPUs' ifs exec --gpus 3 -- true
        refuses 1 'too few cores' ifs exec --cores 100000 -- true
        refuses 1 'too little memory' ifs exec --memory 1PB -- true
        refuses 2 'need --launcher daemon' ifs exec --launcher ssh --cores 1 -- true
        hold='mkdir "$T/$IFS_NODE-$CUDA_VISIBLE_DEVICES-$ROCR_VISIBLE_DEVICES"; until [ -e "$T/go" ]; do sleep 0.05; done
            rmdir "$T/$IFS_NODE-$CUDA_VISIBLE_DEVICES-$ROCR_VISIBLE_DEVICES"'
        callers=()
        for mount in "$M" "$(mount_of n1)"; do
            for _ in 1 2 3 4; do ifs exec --mount "$mount" --gpus 1 -- sh -ec "$hold" & callers+=($!); done
        done
        counts() { [[ $(ifs ps --json | grep -oE 'running|waiting' | sort | uniq -c | xargs) == "$1" ]]; }
        eventually counts "4 running 4 waiting"
        eventually test -d "$T/n0-3-3" -a -d "$T/n0-5-5" -a -d "$T/n1-3-3" -a -d "$T/n1-5-5"
        grep -E '^[0-9]+ +n[01] +waiting .* sh -ec mkdir' <<<"$(ifs ps)"
        ifs exec -- true
        touch "$T/go"
        for caller in "${callers[@]}"; do wait "$caller"; done
        eventually counts ""
        cd /; ifs down
        "#,
    );
}

#[test]
fn a_waiting_task_leaves_a_drained_node_that_it_only_prefers() {
    needs!("fuse");
    script(
        r#"
        up --local 3; cores=$(nproc)
        ifs exec --node n2 --cores "$cores" -- sh -c 'touch held; until test -e go; do sleep 0.05; done' & holder=$!
        eventually test -e held
        ifs exec --prefer n2 --cores "$cores" -- printenv IFS_NODE >moved & waiter=$!
        eventually sh -c 'ifs ps | grep printenv'
        ifs drain n2 & drain=$!
        wait $waiter; grep -x 'n[01]' moved
        refuses 1 'no node can take the task' ifs exec --prefer n2 --require gpu -- true
        touch go; wait $holder; wait $drain
        "#,
    );
}

#[test]
fn a_drain_waits_for_tasks_and_a_death_ends_them() {
    in_pool(
        5,
        r#"
        on n4 'touch begun; until [ -e go ]; do sleep 0.05; done; echo late >late' & task=$!
        eventually test -e begun
        ifs drain n4 & drain=$!
        eventually sh -c 'ifs status | grep "^n4 *draining"'
        refuses 1 'n4 is draining' on n4 true
        touch go; wait $task; wait $drain
        same "$(cat late)" late
        on n2 'echo $$ $(ps -o ppid= $(ps -o ppid= $PPID)) >"$T/pids"; exec sleep 300' 2>"$T/said" &
        eventually test -s "$T/pids"; read -r task daemon <"$T/pids"
        kill -KILL "$daemon"
        ends_with 125 $!; grep '^ifs: n2: the task has ended with its node' "$T/said"
        eventually ended "$task"
        "#,
    );
}

#[test]
fn a_launcher_that_is_killed_comes_back() {
    in_pool(
        2,
        r#"
        launcher=$(on n1 'ps -o ppid= $PPID' | xargs)
        kill -KILL "$launcher"; eventually ended "$launcher"
        on n1 true
        "#,
    );
}
