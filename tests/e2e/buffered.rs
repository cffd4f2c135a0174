//! `--buffer-writes`: what it gains, what it keeps, and that what it gives up fails loudly.

use crate::harness::script;

/// Runs `body` in the mount of `n0`, with that of `n1` in `$other`.
fn buffered(body: &str) {
    needs!("fuse", "python3");
    script(&format!("up --local 2 --buffer-writes; cd \"$M\"; other=$(mount_of n1)\n{body}\ncd /; ifs down"));
}

#[test]
fn small_writes_arrive_together() {
    buffered(
        r#"
        head -c 8M /dev/urandom >"$T/bytes"
        before=$(total requests); dd if="$T/bytes" of=file bs=4k
        (($(total requests) - before < 200))
        cmp "$T/bytes" "$other/file"
        "#,
    );
}

#[test]
fn a_closed_file_shows_each_change_from_another_node() {
    buffered(
        r#"
        agree() { same "$(stat -c '%i %s %y %a' file; cksum <file)" "$(stat -c '%i %s %y %a' "$other/file"; cksum <"$other/file")"; }
        seq 5000 >file; ln file link; eventually agree
        for count in 9000 10 0 3000 3000; do
            seq 7 $count >"$other/file"; cmp file <(seq 7 $count); cmp link file
            echo here >>file; echo there >>"$other/file"; same "$(tail -n 2 file | xargs)" "here there"
            eventually agree
        done
        truncate -s 3 "$other/file"; same "$(wc -c <file)" 3
        touch -d @1000000000 "$other/file"; mv file moved; rm link; mv moved file
        has_time() { same "$(stat -c %Y file "$other/file" | xargs)" "$1 $1"; }
        eventually has_time 1000000000
        echo old >"$T/old"; touch -d @999 "$T/old"; cp -p "$T/old" file; eventually has_time 999
        "#,
    );
}

#[test]
fn an_open_file_grows_and_never_shows_zeros_for_what_was_cut_off() {
    buffered(
        r#"
        echo one >log; exec 3<log; read -r line <&3
        echo two >>"$other/log"; eventually read -r line <&3; same "$line" two
        seq 100000 >large; exec 3<large
        echo short >"$other/large"
        fails 'Input/output error|Stale file handle' cat <&3
        same "$(<large)" short
        seq 100000 >large; exec 3<large; head -c 9 large
        echo short >"$other/large"
        same "$(cat large)" short; exec 3<&-
        seq 1000 >log; exec 3>>log; : >"$other/log"; echo last >&3
        cmp log <(echo last); exec 3>&-
        "#,
    );
}

#[test]
fn an_append_follows_the_bytes_that_the_kernel_holds_back() {
    buffered(
        r#"
        python3 -c 'import os
first, second = os.open("file", os.O_WRONLY | os.O_CREAT), os.open("file", os.O_WRONLY | os.O_APPEND)
os.write(first, b"a" * 4096), os.write(second, b"tail")'
        same "$(wc -c <"$other/file") $(tail -c 5 "$other/file") $(tail -c 5 file)" "4100 atail atail"
        "#,
    );
}

#[test]
fn a_second_writer_fails_and_harms_nothing() {
    buffered(
        r#"
        echo .... >file
        fails 'Input/output error' python3 -c 'import os, sys
here, there = (os.open(path, os.O_WRONLY) for path in sys.argv[1:])
os.pwrite(here, b"h", 0), os.pwrite(there, b"t", 1)
os.close(there), os.close(here)' file "$other/file"
        same "$(cat file "$other/file" | xargs)" ".t.. .t.."
        "#,
    );
}

#[test]
fn appends_locks_and_shared_redirections_work_from_many_nodes() {
    buffered(
        r#"
        echo 0 >count; : >log
        work='for round in {1..40}; do
            echo $round >>log; cat log >/dev/null
            flock count bash -c "echo \$((\$(<count) + 1)) 1<>count"; echo line
        done'
        { for node in n0 n0 n1 n1; do ifs exec -n --cores 0 --node $node -- bash -euc "$work" & pids+=($!); done; } >printed
        for pid in "${pids[@]}"; do wait "$pid"; done
        same "$(<count) $(wc -l <log) $(grep -c '^line$' "$other/printed")" "160 160 160"
        "#,
    );
}

#[test]
fn fsx_passes_and_results_are_saved() {
    needs!("fuse", "fsx");
    script(
        r#"
        mkdir results
        printf '[weights]\nclose_open = 2\nfsync = 1\npunch_hole = 1\nposix_fallocate = 1\ncopy_file_range = 1\n' >mix.toml
        run --local 2 --buffer-writes --output results -- sh -ec '
            fsx -f "$T/mix.toml" -N 3000 -S 7 -P "$T" results/file; cp results/file "$T/copy"'
        cmp copy results/file
        "#,
    );
}

#[test]
fn a_task_is_skipped_only_if_its_writes_were_surely_its_own() {
    buffered(
        r#"
        for _ in 1 2; do
            ifs exec -n --once -- sh -c 'echo ran >>"$T/own-runs"; echo made >own'
            ifs exec -n --once --node n0 -- sh -c 'echo ran >>"$T/runs"; echo given >&3' 3>inherited
        done
        same "$(wc -l <"$T/own-runs") $(wc -l <"$T/runs")" "1 2"
        "#,
    );
}
