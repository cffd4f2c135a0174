//! What a checkpoint holds, and what is left of it after damage and deaths.

use crate::harness::{in_pool, script, with_other_users};

/// `describe DIR` lists a tree with its attributes and sums. `flip FILE` damages a byte in its middle.
const TOOLS: &str = r#"
    describe() (cd "$1"; find . -mindepth 1 -printf '%p %y %m %T@ %l\n' -type f -printf '%p %n\n' -exec cksum {} + | sort)
    flip() { printf 'damage' | dd of="$1" bs=1 seek=$(($(stat -c %s "$1") / 2)) conv=notrunc status=none; }
    written() { ifs checkpoint --json "$1" | grep -oP '"written_bytes":\K\d+'; }
    used() { du -sb "$1" | cut -f1; }
"#;

fn with_tools(body: &str) {
    needs!("fuse");
    script(&format!("{TOOLS}{body}"));
}

#[test]
fn every_kind_of_file_is_restored_and_extracted() {
    with_tools(
        r#"
        up --local 3; cd "$M"
        on n1 'mkdir -p a/b; head -c 9M /dev/urandom >a/big; ln a/big a/b/again; ln -s ../big a/b/link; mkfifo a/fifo'
        on n2 'printf middle | dd of=a/big bs=1 seek=5000 conv=notrunc status=none; : >empty; echo hi >"$(printf "\377 -")"'
        truncate -s 3M sparse; seq 999 >>sparse; chmod 500 a/b; ifs hint a tier=ram
        want=$(describe .); number=$(stat -c %i a/big); cd "$T"
        ifs checkpoint saved; ifs down
        ifs checkpoint --verify saved; ifs checkpoint --extract saved plain
        same "$(describe plain)" "$want"; chmod 700 plain/a/b
        for nodes in 1 4; do
            up --local $nodes --restore saved
            same "$(describe m)" "$want"; same "$(stat -c %i m/a/big)" "$number"
            echo new >m/a/new; same "$(find m -type f -links 1 -printf '%i\n' | sort | uniq -d)" ""
            ifs down
        done
        "#,
    );
}

#[test]
fn a_save_writes_what_changed_and_prunes_the_rest() {
    with_tools(
        r#"
        up --local 2; mkdir saved; echo mine >saved/notes.pack
        for name in a b c d; do head -c 2M /dev/urandom >m/$name; done
        (($(written saved) > 8000000)); (($(written saved) < 10000))
        exec 3<m/a; want=$(cksum <m/a); rm m/a m/b m/c
        ifs checkpoint saved; same "$(cksum <&3)" "$want"; exec 3<&-
        shrunk() { ifs checkpoint saved && (($(used saved) < 2200000)); }
        eventually shrunk
        rm saved/ifs-*.pack; (($(written saved) > 2000000))
        for turn in $(seq 30); do seq $turn 999 >m/$turn; ifs checkpoint --quiet saved; done
        (($(ls saved | wc -l) < 20)); ifs checkpoint --extract saved plain; diff -r m plain; ifs down
        run -- sh -c 'echo other >only; ifs checkpoint "$T/saved"'
        same "$(run --restore saved -- ls)" only; (($(used saved) < 100000)); same "$(cat saved/notes.pack)" mine
        "#,
    );
}

#[test]
fn a_checkpoint_larger_than_the_pool_is_read_and_saved_again() {
    with_tools(
        r#"
        head -c 24M /dev/urandom >big
        run --checkpoint first -- cp "$T/big" big
        up --local 2 --ram-size 4MiB --restore first
        cmp m/big big; ifs checkpoint second; rm -r first
        cmp m/big big; (($(written second) < 10000)); ifs down
        run --restore second -- cmp big "$T/big"
        "#,
    );
}

#[test]
fn files_that_shared_a_node_share_one_again() {
    with_tools(
        r#"
        up --local 4
        for node in 0 1 2 3; do on n$node 'cd "$IFS_MOUNT"; for i in 1 2 3; do seq 99999 >$0-$i; done' $node; done
        ifs checkpoint saved; ifs down; up --local 2 --restore saved
        loaded() { [[ -n $(holders "$1") ]]; }
        for file in m/*; do eventually loaded "$file"; done
        for node in 0 1 2 3; do same "$(for file in m/$node-*; do holders "$file"; done | uniq | wc -w)" 1; done
        same "$(for node in 0 1 2 3; do holders m/$node-1; done | sort | xargs)" "n0 n0 n1 n1"
        ifs down
        "#,
    );
}

#[test]
fn a_save_is_one_moment_of_tasks_that_keep_renaming() {
    in_pool(
        3,
        r#"
        for node in n0 n1 n2; do on $node 'mkdir $0; echo >$0/token-$0' $node; done
        for node in n0 n1 n2; do
            on $node 'at=$0; until [ -e "$1/stop" ]; do to=n$(((${at#n} + 1) % 3)); mv $at/token-$0 $to/; at=$to; done' $node "$T" &
        done
        for turn in $(seq 12); do
            ifs checkpoint --quiet "$T/saved"; ifs checkpoint --quiet --extract "$T/saved" "$T/$turn"
            same "$(find "$T/$turn" -type f -printf '%f\n' | sort | xargs)" "token-n0 token-n1 token-n2"
        done
        touch "$T/stop"; for task in $(jobs -p); do wait "$task"; done
        "#,
    );
}

#[test]
fn attached_bytes_are_skipped_and_unsaved_outputs_kept() {
    with_tools(
        r#"
        mkdir data out; head -c 2M /dev/urandom >data/file; seq 9999 >out/log; echo old >out/old
        up --local 2 --input data --output out
        cp m/data/file m/out/copy; ifs flush; (($(written saved) < 10000))
        exec 3>>m/out/log; echo more >&3; sync m/out/log
        seq 99999 >m/out/new; rm m/out/old
        ifs checkpoint saved; ifs down --discard; exec 3>&-
        run --restore saved -- cmp data/file out/copy
        cmp out/new <(seq 99999); cmp out/log <(seq 9999; echo more); absent out/old
        "#,
    );
}

#[test]
fn damage_is_named_and_nothing_is_mounted() {
    with_tools(
        r#"
        run --local 2 --checkpoint good -- sh -c 'seq 99999 >file; echo small >other'
        again() { rm -rf bad; cp -r good bad; }
        again; flip bad/*.pack
        exits 1 ifs checkpoint --verify bad; says '"file": .*\.pack": damaged'
        exits 1 ifs checkpoint --extract bad plain; same "$(ls plain)" other
        exits 1 run --restore bad -- cat file; says 'Input/output error'
        again; truncate -s -1 bad/*.pack
        exits 1 up --local 3 --restore bad; says '\.pack": truncated'
        for name in a b c; do start_daemon $name --expect 3 --restore bad 2>$name.log; done
        for daemon in $(jobs -p); do ends_with 1 "$daemon"; done
        same "$(grep -l 'pack": truncated' ./*.log | wc -l)" 3
        again; flip "$(ls bad/*.records | head -1)"
        exits 1 up --local 3 --restore bad; says '\.records": damaged'
        again; sed -i 's/"version": 3/"version": 4/' bad/manifest.json
        exits 1 up --restore bad; says 'manifest.json": format version 4 is newer'
        mkdir none; refuses 1 'holds no checkpoint' ifs checkpoint --verify none
        nothing_mounted
        "#,
    );
}

#[test]
fn a_dead_nodes_files_are_read_from_the_checkpoint_or_stay_lost() {
    with_tools(
        r#"
        for name in n0 n1 n2; do start_daemon $name --expect 3; done; victim=$!
        for name in n0 n1 n2; do eventually mounted "$T/$name"; done
        export IFS_MOUNT=$T/n0
        seq 99999 >n2/kept; ifs checkpoint saved
        seq 99999 >n2/late; sync n2/late
        kill -KILL $victim; fusermount3 -uz n2
        cmp n1/kept <(seq 99999); fails 'Input/output error' cat n1/late
        exits 0 ifs checkpoint saved; says 'lacks lost bytes of 1 file'
        ifs down; up --restore saved
        cmp m/kept <(seq 99999); fails 'Input/output error' cat m/late; same "$(ifs lost --json | grep -oE 'late|kept')" late
        ifs down
        "#,
    );
}

/// Only a debug build can be told where to die.
#[test]
#[cfg(debug_assertions)]
fn a_kill_at_any_step_leaves_one_generation_whole() {
    with_tools(
        r#"
        run --checkpoint first -- sh -c 'seq 99999 >dropped; seq 999 >kept'
        ifs checkpoint --extract first old; mkdir new; seq 999 >new/kept; seq 5 99999 >new/added
        seen=
        for step in $(seq 40); do
            rm -rf saved pool plain; cp -r first saved
            IFS_TEST_DIE_AT_CHANGE=$step start_daemon n0 --restore saved
            eventually mounted "$T/n0"; rm n0/dropped; cp new/added n0/
            if ifs checkpoint --mount n0 saved; then ifs down --mount n0; break; fi
            ends_with 137 $!; fusermount3 -uz n0
            ifs checkpoint --verify saved; ifs checkpoint --extract saved plain
            if diff -r old plain >/dev/null; then seen+=o; else diff -r new plain; seen+=n; fi
            # The next save clears away what this one left.
            run --checkpoint saved -- true
            same "$(ls saved | grep ^ifs- | sort)" "$(grep -oE 'ifs-[0-9][^"]+' saved/manifest.json | sort)"
        done
        [[ $seen =~ ^o{8,}n{2,}$ && $step -lt 40 ]] || same "$seen" "old ones, then new ones"
        "#,
    );
}

#[test]
#[cfg(debug_assertions)]
fn a_save_outlives_a_node_that_dies_during_it() {
    with_tools(
        r#"
        for victim in 0 2; do
            rm -rf pool saved plain
            for node in 0 1 2; do
                IFS_TEST_DIE_AT_CHANGE=$((node == victim ? 2 : 0)) start_daemon n$node --replicas 2
                eventually mounted "$T/n$node"
            done
            eventually eval 'ifs status --mount n1 --json | grep -q "\"degraded\":0"'
            seq 999999 >n$victim/file; sync n$victim/file
            ifs checkpoint --mount n1 saved
            fails 'not connected|connection abort' ls n$victim/; fusermount3 -uz n$victim
            ifs checkpoint --extract saved plain; cmp plain/file <(seq 999999)
            ifs down --mount n1; wait
        done
        "#,
    );
}

#[test]
fn another_users_checkpoint_cannot_write_back() {
    needs!("root", "fuse");
    with_other_users(
        r#"
        mkdir out; run --checkpoint saved --output out -- touch out/file
        chown -R 1 saved
        exits 1 run --restore saved -- true; says "another user's"
        "#,
    );
}
