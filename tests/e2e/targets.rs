//! Global file systems that hang, fill up, or refuse an ordinary user.

use crate::harness::{script, with_other_users};

#[test]
fn a_hung_file_system_holds_up_only_the_calls_that_need_it() {
    needs!("fuse");
    // A second pool, whose daemon is stopped, stands in for it.
    script(
        r#"
        ifs daemon --mount "$T/global" --ram "$T/ram" --ram-size 64MiB & server=$!
        eventually mounted "$T/global"
        mkdir global/in global/stuck; for i in $(seq 80); do seq $i 9999 >global/in/$i; done
        up --local 2 --input global/in --output global/stuck --output healthy
        cmp m/in/1 <(seq 9999); ls m/stuck
        kill -STOP $server
        readers=(); for i in $(seq 2 80); do cmp m/in/$i <(seq $i 9999) & readers+=($!); done
        for i in $(seq 80); do seq $i >m/stuck/$i; done
        seq 99999 >m/healthy/file; eventually test -e healthy/file
        on n1 'cd "$IFS_MOUNT"; cmp in/1 <(seq 9999); cmp stuck/80 <(seq 80); mv healthy/file healthy/moved'
        timeout 60 ifs flush m/healthy; cmp healthy/moved <(seq 99999)
        timeout 60 ifs checkpoint saved; ifs status
        kill -CONT $server
        for reader in "${readers[@]}"; do wait "$reader"; done
        ifs down; cmp global/stuck/80 <(seq 80); ifs down --mount global
        "#,
    );
}

#[test]
fn removing_a_file_makes_room_in_a_full_target() {
    needs!("root", "fuse");
    with_other_users(
        r#"
        mkdir out; mount -t tmpfs -o size=3m tmpfs out; head -c 2M /dev/urandom | tee want >out/old
        up --local 2 --output out
        cp m/out/old m/out/new
        exits 1 ifs flush; says 'out/new.*No space left'; same "$(ls -A out)" old
        rm m/out/old; ifs flush
        same "$(ls -A out)" new; cmp out/new want; ifs down
        "#,
    );
}

#[test]
fn no_node_keeps_a_removed_file_open_at_the_target() {
    needs!("root", "fuse");
    with_other_users(
        r#"
        mkdir out; mount -t tmpfs tmpfs out; for name in {1..8}; do head -c 10M /dev/urandom >out/$name; done
        up --local 4 --output out
        cat m/out/* >/dev/null; rm m/out/*; ifs flush
        same "$(df --output=used out | tail -n 1 | xargs)" 0; ifs down
        "#,
    );
}

#[test]
fn an_ordinary_user_can_change_what_is_in_read_only_directories() {
    needs!("root", "fuse");
    with_other_users(
        r#"
        as_user 65534 bash -euc 'mkdir -p out/edited out/removed/below out/moved out/to
            echo old | tee out/edited/file >out/removed/below/file; chmod -R a-w out/removed; chmod 555 out/edited out/moved'
        mkdir home; chown 65534 home
        as_user 65534 env HOME="$T/home" TMPDIR="$T/home" ifs run --mount home/m --output out -- bash -euc 'cd out
            echo new >edited/file; chmod -R u+w removed moved; rm -r removed; mv moved to/'
        same "$(cat out/edited/file) $(stat -c %a out/edited)" "new 555"
        same "$(cd out; find . -mindepth 1 | sort | xargs)" "./edited ./edited/file ./to ./to/moved"
        "#,
    );
}
