//! What the user can read at a source reads the same through the pool, at a cost in proportion to what is read.

use crate::harness::{isolated, script, with_other_users};

#[test]
fn a_large_directory_costs_only_the_names_that_are_used() {
    needs!("fuse");
    script(
        r#"
        mkdir big; (cd big; seq 20000 | xargs touch; echo seven >7)
        up --local 2 --output big
        same "$(cat m/big/7)" seven; absent m/big/none; on n1 'test ! -e "$IFS_MOUNT/big/none"'
        rm m/big/8; mv m/big/9 m/big/nine; echo new >m/big/new; absent m/big/8; absent m/big/9
        ls m/big >listed; ifs flush; diff listed <(ls big); same "$(wc -l <listed)" 20000
        (($(total global_calls) < 200))
        touch big/none; ifs refresh m/big; test -e m/big/none; absent m/big/8
        ifs down
        "#,
    );
}

#[test]
fn small_files_are_read_ahead_and_once_for_all_nodes() {
    needs!("fuse");
    script(
        r#"
        mkdir in; for n in $(seq 100 399); do head -c 1000 /dev/urandom >in/$n; done
        up --local 2 --input in; ls m/in; cat m/in/100 >/dev/null; same "$(total global_read_bytes)" 1000
        cat m/in/10[1-9] >/dev/null
        is_ahead() { (($(total global_read_bytes) > 30000)); }; eventually is_ahead
        diff -r in m/in; on n1 'diff -r "$T/in" "$IFS_MOUNT/in"'
        same "$(total global_read_bytes) $(total cache_hit_bytes)" "300000 300000"
        ifs down
        "#,
    );
}

#[test]
fn holes_hard_links_and_attributes_read_as_at_the_source() {
    needs!("fuse", "setfacl", "setfattr");
    script(
        r#"
        mkdir -p in/a in/b; truncate -s 1G in/image; echo end >>in/image
        echo one >in/a/file; ln in/a/file in/b/file; ln in/a/file outside
        setfacl -m u:7:rw in/a/file; setfacl -dm g:8:rx in/b; setfattr -n user.key -v value in/image
        up --local 2 --ram-size 8MiB --input in
        same "$(on n1 'stat -c "%i %h" "$IFS_MOUNT/in/b/file"')" "$(stat -c %i m/in/a/file) 3"
        cp -a m/in m/copy
        describe() { (cd "$1"; getfacl -Rnp . | sort; getfattr -Rd .; tail -c 4 image; du -m image; stat -c '%n %a %s %y' image */file); }
        diff <(describe in) <(describe m/in); diff <(describe in) <(describe m/copy)
        ifs down
        "#,
    );
}

#[test]
fn a_source_that_changes_is_read_whole_or_not_at_all() {
    needs!("fuse");
    script(
        r#"
        mkdir in; head -c 12M /dev/urandom >want
        for name in chmod touch append rewrite; do cp want in/$name; done; echo old >in/unread
        up --local 2 --input in; ls -l m/in
        echo 'longer now' >in/unread; same "$(cat m/in/unread)" 'longer now'
        # around FILE CMD...: reads the file's first MiB, runs CMD on its source, and reads on.
        around() { { head -c 1M && "${@:2}" "in/$1" && cat; } <"m/in/$1" >got; }
        add() { echo more >>"$1"; }
        rewrite() { head -c 12M /dev/urandom | dd of="$1" conv=notrunc status=none; touch -r want "$1"; }
        around chmod chmod 600; cmp got want
        around touch touch; cmp got want
        around append add; cmp got want
        touch -r want in/rewrite; ifs refresh m/in/rewrite
        fails 'Input/output error' around rewrite rewrite
        number=$(stat -c %i m/in/chmod); ifs refresh m/in; diff -r in m/in
        same "$(stat -c '%i %a' m/in/chmod)" "$number 600"
        ifs down
        "#,
    );
}

#[test]
fn a_name_never_vanishes_during_a_refresh() {
    needs!("fuse");
    script(
        r#"
        mkdir in; echo 0 >in/config
        up --local 2 --input in
        on n1 'touch "$T/looking"; until test -e "$T/stop"; do : <"$IFS_MOUNT/in/config"; done' & looker=$!
        eventually test -e looking
        for n in $(seq 30); do echo $n >new; mv new in/config; ifs refresh m/in; same "$(cat m/in/config)" $n; done
        touch stop; wait $looker; ifs down
        "#,
    );
}

#[test]
fn links_lead_where_they_do_at_the_source() {
    needs!("fuse");
    script(
        r#"
        mkdir -p project/{data/deep,results,shared} disk; cd project; echo reference >shared/genome; echo old >results/real
        ln -s ../../shared/genome data/deep/genome; ln -s ../../disk results/big; ln -s deep/genome data/inner
        ln -s ../results/real data/result; ln -s "$PWD/results/real" results/absolute
        run --local 2 --input data --output results -- bash -euc '
            mkdir shared; echo decoy >shared/genome; echo new >results/real; echo written >results/big/file
            test "$(cat data/deep/genome data/inner data/result results/absolute | xargs)" = "reference reference new new"
            test "$(readlink data/inner data/result | xargs)" = "deep/genome ../results/real"'
        same "$(cat ../disk/file) $(readlink results/big)" "written ../../disk"
        "#,
    );
}

#[test]
fn the_target_decides_what_the_user_may_do() {
    needs!("root", "fuse", "setfacl");
    with_other_users(
        r#"
        mkdir -p in/hidden out/{drop,frozen}; echo known >in/hidden/file; echo secret >in/private; echo 1 >out/frozen/shared
        chown -R 1:1 in out; chmod 711 in in/hidden; chmod 600 in/private; chmod 733 out/drop; chmod 666 out/frozen/shared
        chmod 700 out; setfacl -m u:65534:rwx out
        as_user 65534 ifs run --local 2 --mount "$M" --input in --output out -- bash -euc '
            denied() { "$@" 2>&1 | grep -q "Permission denied"; }
            test "$(cat in/hidden/file)" = known; test ! -e in/hidden/other
            denied ls in/hidden; denied cat in/private; denied ls out/drop; denied touch out/frozen/new
            for n in $(seq 20); do echo $n >out/drop/$n; done; rm out/drop/20; echo top >out/top; echo 2 >out/frozen/shared
            mkdir out/closed; echo x >out/closed/file; chmod 0 out/closed/file out/closed'
        same "$(cat out/drop/19 out/top out/frozen/shared out/closed/file | xargs) $(ls -A out/drop | wc -l)" "19 top 2 x 19"
        same "$(stat -c '%u:%a' out/frozen/shared out/closed out/closed/file | xargs)" "1:666 65534:0 65534:0"
        "#,
    );
}

#[test]
fn mounts_inside_a_folder_are_read_and_written_but_the_pools_own_is_left_out() {
    needs!("root", "fuse");
    isolated(
        r#"
        mkdir -p out/other out/pool; mount -t tmpfs tmpfs out/other; echo below >out/other/file; echo top >out/file
        ifs run --mount out/pool --output out -- bash -euc '
            test "$(find out | sort | xargs)" = "out out/file out/other out/other/file out/pool"
            ln out/file out/other/link 2>&1 | grep -q "cross-device"
            mv out/file out/other/moved; mv out/other/file out/up'
        same "$(cd out; grep -r . | sort | xargs)" "other/moved:top up:below"
        "#,
    );
}

#[test]
fn a_server_whose_clients_cache_names_gets_every_file_in_its_place() {
    needs!("root", "fuse", "bindfs");
    // Each node sees the server through a client of its own, at the same path, and trusts names for a minute.
    isolated(
        r#"
        mkdir server nfs; head -c 1M /dev/urandom >want
        for node in a b; do
            unshare --mount bash -euc 'bindfs -o entry_timeout=60,attr_timeout=60 server nfs
                exec ifs daemon --pool pool --mount "$T/$0" --name "$0" --listen 127.0.0.1 --ram ram --ram-size 64MiB --expect 2' $node &
            declare $node=$!
        done
        at() { nsenter --mount --target "${!1}" bash -euc "cd $T/$1; $2"; }
        eventually at a "mountpoint ."; eventually at b "mountpoint ."
        at a 'ifs attach --write-back "$T/nfs" out'
        for round in 1 2 3; do
            at a 'mkdir out/tmp'
            for node in a b; do at $node "cp $T/want out/tmp/$node; echo $round >>out/log; ifs flush"; done
            at b "mv out/tmp out/round$round; ifs flush"
        done
        same "$(cd server; find . -type f | sort | xargs)" "./log $(echo ./round{1,2,3}/{a,b})"
        cmp server/round2/b want; same "$(xargs <server/log)" "1 1 2 2 3 3"
        at a 'cd /; ifs down --mount "$T/a"'; wait
        "#,
    );
}

#[test]
fn the_pool_keeps_to_its_limit_of_calls_in_flight() {
    needs!("fuse");
    // A second pool stands in for the server. While it is stopped, each call in flight holds one of the daemons' threads.
    script(
        r#"
        ifs daemon --mount "$T/global" --ram "$T/ram" --ram-size 64MiB & server=$!
        eventually mounted "$T/global"
        mkdir global/in; for i in $(seq 30); do seq $i 9999 >global/in/$i; done
        up --local 3 --global-calls 4 --input global/in
        for i in $(seq 30); do mkdir global/in/d$i; seq $i 9999 >global/in/d$i/file; done
        ls m/in; kill -STOP $server
        readers=(); for i in $(seq 30); do on n$((i % 3)) "cmp \$IFS_MOUNT/in/d$i/file <(seq $i 9999)" & readers+=($!); done
        in_flight() {
            ifs status --jobs | awk '/attach.global_call/ { for (i = 1; i < NF; i++) if ($i == "attach.global_call") sum += $(i + 1) } END { print sum }'
        }
        is_full() { (($(in_flight) >= 4)); }; eventually is_full
        for _ in $(seq 20); do same "$(in_flight)" 4; done
        kill -CONT $server
        for reader in "${readers[@]}"; do wait "$reader"; done
        ifs down; ifs down --mount global
        "#,
    );
}

#[test]
fn a_file_that_another_job_keeps_adding_to_opens_and_reads_as_far_as_it_had_got() {
    needs!("fuse");
    script(
        r#"
        mkdir in; seq 100 >in/log
        up --local 2 --input in
        timeout 100 python3 -uc 'import time
while True: print(time.time()); time.sleep(0.0002)' >>in/log & writer=$!
        for turn in $(seq 10); do
            ifs refresh m/in; cat m/in/log >got
            cmp -n "$(stat -c %s got)" got in/log; test "$(wc -l <got)" -ge 100
        done
        kill $writer
        "#,
    );
}
