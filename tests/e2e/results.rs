//! A job leaves in a target what it would have left without ifs, and never replaces newer work.

use crate::harness::{script, with_other_users};

#[test]
fn random_work_leaves_the_same_as_in_a_plain_folder() {
    needs!("root", "fuse", "setfacl", "setfattr");
    let seeds = std::env::var("IFS_TEST_SEED").unwrap_or("1 2 3".into());
    with_other_users(&format!(
        r#"
        twins() {{ /usr/bin/python3 "$ROOT/tests/e2e/programs/twins.py" "$@"; }}
        member() {{ setpriv --reuid=1000 --regid=1000 --groups=2000 "$@"; }}
        for seed in {seeds}; do
            twins build plain$seed; twins build target$seed
            member ifs up --local 2 --mount "$M" --output target$seed:out >/dev/null
            other=$(member ifs exec --mount "$M" --node n1 -- printenv IFS_MOUNT)
            twins compare $seed 6 "$T/plain$seed" "$T/target$seed" "$M/out" "$other/out"
            member ifs down --mount "$M"
        done
        "#
    ));
}

#[test]
fn a_file_that_changed_at_the_target_after_the_job_wrote_it_stays() {
    needs!("fuse");
    script(
        r#"
        mkdir out; for name in edited moved replaced overwritten; do echo start >out/$name; done
        up --local 2 --output out; ls -l m/out
        # Files that are open stay in the pool until the flush.
        exec 3>m/out/new 4>m/out/edited 5>m/out/replaced 6>>m/out/moved
        echo ours >&3; echo ours >&4; echo ours >&5; mv m/out/moved m/out/taken
        # The server's clock moves in steps.
        sleep 0.05
        for name in new edited taken elsewhere; do echo theirs >out/$name; done; mv out/elsewhere out/replaced
        touch -d 2001-01-01 out/new; echo theirs >out/overwritten
        exec 3>&- 4>&- 5>&- 6>&-
        echo later >m/out/overwritten
        exits 0 ifs flush
        for name in new edited replaced taken; do
            says "out/$name: .*newer file stays"
            same "$(cat out/$name) $(on n1 "cat \$IFS_MOUNT/out/$name")" "theirs theirs"
        done
        says 'out/overwritten: .*before this job wrote over it'; same "$(cat out/overwritten)" later
        same "$(ls -A out | xargs)" "edited new overwritten replaced taken"
        ifs down
        "#,
    );
}

#[test]
fn jobs_that_append_to_one_file_keep_all_lines() {
    needs!("fuse");
    script(
        r#"
        mkdir out; echo start >out/old
        job() {
            ifs run --mount "$T/m$1" --output out -- bash -euc '
                ls out; touch "$T/ready$0"; until test -e "$T/ready1" -a -e "$T/ready2"; do sleep 0.05; done
                for turn in 1 2 3; do echo "$0.$turn" | tee -a out/new >>out/old; ifs flush; grep -qx "$0.1" out/old; done' "$1"
        }
        job 1 & job 2; wait $!
        same "$(sort out/new | xargs)" "1.1 1.2 1.3 2.1 2.2 2.3"
        same "$(sort out/old | xargs)" "1.1 1.2 1.3 2.1 2.2 2.3 start"
        "#,
    );
}

#[test]
fn jobs_that_each_begin_a_shared_table_keep_all_rows() {
    needs!("fuse", "flock");
    script(
        r#"
        mkdir out
        job() {
            ifs run --mount "$T/m$1" --local 2 --write-back-delay 1h --output out -- bash -euc 'cd out
                echo heading | tee table whole >renamed.tmp; touch log; echo "heading $0" >unlike
                echo "row $0" | tee -a table log unlike >>renamed.tmp; mv renamed.tmp renamed
                flock locked sh -c "echo row $0 >>locked"
                { echo heading; ifs exec --node n1 -- echo row; } >redirected
                touch "$T/ready$0"; until test -e "$T/go$0"; do sleep 0.05; done
                ifs flush; echo "last $0" >>table' "$1" 2>"said$1"
        }
        job 1 & first=$!; eventually test -e ready1
        job 2 & second=$!; eventually test -e ready2
        touch go1; wait $first; touch go2; wait $second
        same "$(xargs <out/table)" "heading row 1 last 1 row 2 last 2"
        grep 'out/table: .*rows of both' said2
        same "$(xargs <out/log) / $(xargs <out/locked) / $(cat out/whole)" "row 1 row 2 / row 1 row 2 / heading"
        # These replace what is there, so one job's version stays whole.
        same "$(wc -l <out/unlike) $(wc -l <out/renamed) $(wc -l <out/redirected)" "2 2 2"
        "#,
    );
}

#[test]
fn a_new_file_joins_only_a_regular_file_and_drops_no_row() {
    needs!("fuse");
    script(
        r#"
        mkdir out; up --write-back-delay 1h --output out; ls m/out
        printf 'heading\ntheirs\n' >out/table; printf 'heading\nunder' >out/cut; ln -s nowhere out/link; mkfifo out/pipe
        sleep 0.1
        echo heading | tee m/out/table >m/out/cut; echo mine >>m/out/cut; touch m/out/link m/out/pipe
        ifs flush; echo mine >>m/out/table; ifs down
        same "$(xargs <out/table) / $(xargs <out/cut)" "heading theirs mine / heading undermine"
        same "$(stat -c %F out/link out/pipe | uniq) $(ls -A out | xargs)" "regular empty file cut link pipe table"
        "#,
    );
}

#[test]
fn an_open_heading_is_joined_only_if_its_rows_are_appended() {
    needs!("fuse");
    script(
        r#"
        mkdir out; up --write-back-delay 1h --output out; ls m/out
        printf 'heading\nthe long row of another job\n' | tee out/written >out/appended
        sleep 0.1
        echo heading >m/out/appended; exec 3>m/out/written 4>>m/out/appended; echo heading >&3
        ifs flush
        echo mine >&3; echo mine >&4; exec 3>&- 4>&-; ifs down
        same "$(xargs <out/written) / $(xargs <out/appended)" "heading mine / heading the long row of another job mine"
        "#,
    );
}

#[test]
fn a_heading_leaves_the_rows_that_another_job_has_put_in_a_new_directory() {
    needs!("fuse");
    script(
        r#"
        mkdir out; up --write-back-delay 1h --output out
        mkdir m/out/new; head -c 100M /dev/zero >m/out/new/large; echo heading >m/out/new/table
        ifs flush & until test -d out/new; do ((SECONDS < 60)); done
        printf 'heading\n' >theirs; echo theirs >>theirs; ln theirs out/new/table || echo theirs >>out/new/table
        wait $!; ifs down
        same "$(xargs <out/new/table)" "heading theirs"
        "#,
    );
}

#[test]
fn tables_are_joined_on_a_file_system_without_hard_links() {
    needs!("fuse", "root", "cc");
    script(
        r#"
        cc -o no_links -DCALL=SYS_linkat -DERROR=EPERM "$ROOT/tests/e2e/programs/refuse.c"
        mkdir out; touch first; exits 1 ./no_links ln first second
        ./no_links ifs up --mount m --write-back-delay 1h --output out; ls m/out
        printf 'heading\ntheirs\n' | tee out/table out/unlike >out/log
        sleep 0.1
        echo heading | tee m/out/table >m/out/alone; echo other >m/out/unlike; touch m/out/empty
        echo mine | tee -a m/out/{table,alone,unlike,log}
        ifs down --mount m; cd out
        same "$(xargs <table) / $(xargs <log)" "heading theirs mine / heading theirs mine"
        same "$(xargs <alone) / $(xargs <unlike) / $(ls -A | xargs)" "heading mine / other mine / alone empty log table unlike"
        "#,
    );
}

#[test]
fn a_log_that_never_rests_is_saved_with_what_it_speaks_of() {
    needs!("fuse");
    script(
        r#"
        mkdir out; up --local 2 --write-back-delay 500ms --output out
        (for ((n = 0; n < 9999; n++)); do echo >m/out/$n; echo $n >>m/out/log; sleep 0.2; [ ! -e stop ] || break; done) &
        eventually test -s out/log
        test -e "out/$(tail -n 1 out/log)"
        touch stop; wait $!; ifs down
        same "$(cat out/log)" "$(seq 0 "$(tail -n 1 out/log)")"
        "#,
    );
}

#[test]
fn the_cost_of_a_save_follows_the_change() {
    needs!("fuse");
    script(
        r#"
        # costs KEY MOST CMD...
        costs() { local before; before=$(total "$1"); "${@:3}"; ifs flush; (($(total "$1") - before <= $2)) || same "$(($(total "$1") - before))" "$2"; }
        mkdir out; head -c 40M /dev/urandom | tee plain >out/table
        up --local 2 --ram-size 8MiB --output out
        for file in plain m/out/table; do
            costs global_written_bytes 5 sh -c "echo line >>$file"
            costs global_written_bytes 3 sh -c "printf abc | dd of=$file bs=1 seek=9999999 conv=notrunc status=none"
            costs global_written_bytes 0 sh -c "chmod 640 $file; truncate -s -2 $file"
        done
        cmp plain out/table; cmp plain m/out/table
        costs global_calls 400 sh -c 'for n in $(seq 200); do ln m/out/table m/out/link$n; done'
        costs global_calls 40 sh -c 'echo more >>m/out/link7'
        same "$(stat -c '%h %s' out/link200)" "201 $(($(stat -c %s plain) + 5))"
        ifs down
        "#,
    );
}

#[test]
fn results_may_be_larger_than_the_pool_and_are_never_seen_cut_short() {
    needs!("fuse");
    script(
        r#"
        head -c 50M /dev/urandom >want
        run --local 2 --ram-size 8MiB --output out -- bash -euc '
            { cat "$T/want"; test ! -e "$T/out/large"; } >out/large &
            for n in 1 2 3 4 5 6; do ifs exec --node n1 -- sh -c "head -c 5M $T/want >out/small$n"; done
            wait $!; cmp out/large "$T/want"'
        cmp out/large want; cmp out/small6 <(head -c 5M want); same "$(ls -A out | wc -l)" 7
        exits 1 run --local 2 --ram-size 8MiB --output out -- cp "$T/want" scratch; says 'No space left'
        "#,
    );
}

#[test]
fn flush_saves_what_was_stored_through_a_mapping() {
    needs!("fuse", "python3");
    script(
        r#"
        run --local 2 --output out -- python3 -c '
import mmap, os, subprocess
with open("out/array", "w+b") as file:
    file.truncate(1 << 16)
    array = mmap.mmap(file.fileno(), 0)
for letter in b"x", b"y":
    array[:] = letter * len(array)
    os.waitpid(os.posix_spawnp("ifs", ["ifs", "flush"], os.environ), 0)
    assert open(os.environ["T"] + "/out/array", "rb").read() == array[:]'
        "#,
    );
}

#[test]
fn links_into_the_pool_are_usable_after_the_job() {
    needs!("fuse");
    script(
        r#"
        mkdir -p project/data elsewhere; echo input >project/data/file; echo far >elsewhere/file; cd project
        exits 0 run --local 2 --input data --output results:out -- bash -euc '
            mkdir -p work/tree/below out/deep; echo early >work/file; echo leaf >work/tree/below/leaf; echo saved >out/real
            ln -s "$PWD/out/real" out/deep/latest; ln -s "$PWD/data/file" out/input; ln -s ../data/file out/near
            ln -s ../work/file out/copied; ln -s "$PWD/work/tree" out/tree; ln -s "$PWD/gone" out/dangling
            ln -s ../../elsewhere/file out/far; ln -s "$PWD/work/tree" out/removed
            cat out/{deep/latest,input,near,copied,far}; ifs flush
            echo late >work/file; echo new >work/tree/new; rm out/removed; mv out/deep/latest out/latest'
        says 'results/copied: .*a copy'; says 'results/dangling: .*leads nowhere'
        same "$(cd results; readlink latest input near far | xargs)" "real $T/project/data/file ../data/file ../../elsewhere/file"
        same "$(cd results; cat latest input near far copied tree/below/leaf tree/new | xargs)" "saved input input far late leaf new"
        same "$(ls -A results | xargs)" "copied dangling deep far input latest near real tree"
        "#,
    );
}

#[test]
fn a_resumed_job_follows_its_command_line_and_its_sources() {
    needs!("fuse");
    script(
        r#"
        mkdir in first; echo old | tee in/edited in/removed >first/kept
        exits 1 run --checkpoint saved --input in --output first:out -- bash -euc '
            cat in/edited in/removed; test ! -e in/added; mkdir work; echo forgotten >work/file
            echo 1 >out/saved; ifs flush; rm out/kept; mkdir out/dir
            exec 3>out/dir/pending; echo 2 >&3; ifs checkpoint "$T/early"; exit 1'
        echo edited >in/edited; echo added >in/added; rm in/removed; echo again >first/kept
        run --restore early --input in --output second:out --output third:work -- bash -euc '
            test "$(cat in/* | xargs)" = "added edited"; echo 3 >out/saved'
        same "$(cd second; grep -r . | sort | xargs)" "dir/pending:2 saved:3"
        same "$(cat first/saved first/kept third/file | xargs)" "1 again forgotten"
        "#,
    );
}
