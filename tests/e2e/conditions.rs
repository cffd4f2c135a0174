//! The contract on machines, networks and file systems that are set up badly or misbehave.

use crate::harness::{isolated, script};

/// `start NAME [FLAG...]` starts one of the daemons `a`, `b` and `c`. At the end none may have been taken for dead.
fn with_three_daemons(body: &str) {
    needs!("root", "fuse", "ip", "python3");
    isolated(&format!(
        r#"
        export IFS_MOUNT=$T/a
        trap 'tail -n 10 "$T"/?.log >&2' EXIT
        start() {{ IFS_LOG=info start_daemon "$@" --expect 3 2>"$1.log"; }}
        ready() {{ for node in a b c; do eventually mounted "$T/$node"; done; }}
        {body}
        same "$(ifs status --names | xargs) $(ifs lost)" "a b c "
        is_false grep rejoining ?.log
        ifs down
        "#
    ));
}

const START: &str = "start a --replicas 2; start b --replicas 2; start c --replicas 2; ready";

#[test]
fn a_limit_of_1024_descriptors() {
    with_three_daemons(
        r#"
        # The hard limit too, so that raising the soft one is no way out.
        ulimit -n 1024
        start a; start b; start c; ready
        ifs attach --write-back target a/out
        hold() {
            mkdir "a/out/$1"
            for file in {1..600}; do exec {fd}>"a/out/$1/$file"; printf '%099d\n' $file >&$fd; done
            touch "$1.open"; eventually test -e left.open -a -e right.open
        }
        hold left & (hold right); wait $!
        ifs checkpoint saved; ifs flush
        ifs gather --mount b --output all.tar b/out
        ifs attach target c/in
        same "$(cat c/in/*/* | wc -c) $(tar -xOf all.tar | wc -c)" "120000 120000"
        coherent a b c
        "#,
    );
}

#[test]
fn socket_buffers_of_208_kib() {
    needs!("cc", "ss");
    with_three_daemons(&format!(
        r#"
        cc -o buffers "$ROOT/tests/e2e/programs/buffers.c"
        {START}
        ss -uanp | sed -nE 's/.*pid=([0-9]+),fd=([0-9]+).*/\1 \2/p' | xargs -n 2 ./buffers
        coherent a b c
        # The kernel doubles what it grants, for its own overhead.
        same "$(ss -uanm | grep -c 'rb425984,.*tb425984,')" 3
        "#
    ));
}

#[test]
fn one_packet_in_a_hundred_is_lost() {
    needs!("nft");
    with_three_daemons(&format!(
        r#"
        nft 'add table ip lossy; add chain ip lossy arrivals {{ type filter hook input priority 0; }}'
        nft 'add rule ip lossy arrivals numgen random mod 100 == 0 counter drop'
        {START}
        coherent a b c
        nft list ruleset | grep 'counter packets [1-9]'
        "#
    ));
}

#[test]
fn an_mtu_of_1500_from_the_start_or_all_of_a_sudden() {
    with_three_daemons(&format!(
        r#"
        ip link set lo mtu 1500
        {START}
        coherent a b c
        "#
    ));
    with_three_daemons(&format!(
        r#"
        {START}
        head -c 8M /dev/urandom >a/file; cmp b/file c/file
        ip link set lo mtu 1500
        coherent a b c
        "#
    ));
}

#[test]
fn clocks_a_minute_apart() {
    needs!("cc");
    with_three_daemons(
        r#"
        for skew in -60 60; do cc -shared -fPIC -DSKEW_SECONDS=$skew -o skew$skew.so "$ROOT/tests/e2e/programs/skew.c"; done
        LD_PRELOAD=$T/skew-60.so start a; start b; LD_PRELOAD=$T/skew60.so start c; ready
        before=$(date +%s); touch c/fast
        (($(stat -c %Y a/fast) >= before + 60))
        coherent a b c
        ifs attach --write-back target a/out
        for node in c a b; do echo $node >$node/out/file; ifs flush; same "$(cat target/file)" $node; done
        "#,
    );
}

#[test]
fn a_store_that_another_program_fills() {
    with_three_daemons(
        r#"
        for node in a b c; do
            mkdir ram-$node; mount -t tmpfs -o size=80M tmpfs ram-$node
            RAM=$T/ram-$node start $node
        done
        ready
        fill() { fails 'No space left on device' dd if=/dev/zero of="ram-$1/filler" bs=4K; }
        head -c 3000000 /dev/urandom >noise
        cp noise a/before
        # The store fills under a file that is half written.
        { head -c 1000000 noise; fill a; tail -c +1000001 noise; } | cat >a/during
        cp noise a/after
        coherent a b c

        fill b; fill c
        exits 1 dd if=/dev/zero of=a/refused bs=1M count=60; says 'No space left on device'
        for file in {a,b,c}/{before,during,after}; do cmp noise $file; done
        rm a/refused ram-?/filler
        cp noise a/again; ifs locate --json a/again | grep '"a": *3000000'
        cmp noise b/again
        "#,
    );
}

#[test]
fn a_global_file_system_that_hangs_holds_up_only_the_calls_that_need_it() {
    needs!("bindfs");
    with_three_daemons(
        r#"
        mkdir -p disk/data global healthy
        for file in warm cold{1..8}; do seq 10000 >disk/data/$file; done
        echo fine >healthy/file
        bindfs -f disk global & server=$!
        eventually test -d global/data
        for node in a b c; do POOL=$T/global/pool start $node; done; ready
        ifs attach global/data a/in; ifs attach --write-back global/results a/out; ifs attach healthy a/other
        # Creating a file needs its folder's listing, once.
        ls a/out; cmp {a/in,disk/data}/warm

        kill -STOP $server
        waiting=()
        for file in cold{1..8}; do cmp b/in/$file disk/data/$file & waiting+=($!); done
        echo result >c/out/file
        ifs flush & waiting+=($!)
        # Longer than a node's lease.
        sleep 6 & lease=$!
        coherent a b c
        wait $lease
        cmp {c/in,disk/data}/warm
        echo more >b/out/next
        same "$(cat a/out/{file,next} c/other/file | xargs)" "result more fine"
        for call in "${waiting[@]}"; do running "$call"; done

        kill -CONT $server
        for call in "${waiting[@]}"; do wait "$call"; done
        ifs flush
        same "$(cat disk/results/{file,next} | xargs)" "result more"
        "#,
    );
}

#[test]
fn a_job_that_was_suspended_goes_on() {
    with_three_daemons(
        r#"
        # The first to start leads.
        start a --replicas 2; eventually test -e pool/contacts; start b --replicas 2; start c --replicas 2; ready
        mapfile -t daemons < <(jobs -p)
        # These calls reach the daemons the moment that they wake, before any has its lease back.
        for node in a b c; do (eventually test -e suspended; mkdir $node/from-$node) & calls+=($!); done
        mkfifo silent; exec 3>a/file; echo before >&3
        # The stop lasts longer than a node tries to get its lease back.
        # `sleep` would inherit the file, and wait to close it.
        kill -STOP "${daemons[@]}"; : >suspended; read -rt 18 <>silent || same $? 142
        # The leader has a majority again before the last node wakes, and must not count the stop against that node.
        kill -CONT "${daemons[@]::2}"; read -rt 1.5 <>silent || same $? 142; kill -CONT "${daemons[2]}"
        for call in "${calls[@]}"; do wait "$call"; done
        echo after >&3; exec 3>&-
        same "$(xargs <b/file)" "before after"
        "#,
    );
}

#[test]
fn an_outage_of_the_whole_network_leaves_no_stale_cache_or_lock() {
    needs!("nft");
    with_three_daemons(&format!(
        r#"
        {START}
        mkdir a/dir; touch a/dir/removed b/lock; ls -l c/dir
        flock c/lock sh -c 'touch locked; until [ -e cut ]; do sleep 0.1; done' & locker=$!
        eventually test -e locked
        nft 'add table ip cut; add chain ip cut arrivals {{ type filter hook input priority 0; policy drop; }}'
        touch cut
        exits 1 rm a/dir/removed; says 'Input/output error'
        wait $locker
        nft 'delete table ip cut'
        agree() {{ ls a/dir >listed && ls c/dir | cmp - listed; }}
        eventually agree
        eventually flock --nonblock a/lock true
        "#
    ));
}

#[test]
fn a_disk_that_hangs_does_not_cost_its_node_the_lease() {
    needs!("bindfs", "taskset");
    with_three_daemons(
        r#"
        mkdir disk ssd
        bindfs -f -o direct_io disk ssd & server=$!
        eventually mountpoint ssd
        start a; start b
        # On one core, the daemon has one worker thread.
        (taskset -pc "$(grep -oP 'Cpus_allowed_list:\s*\K\d+' /proc/self/status)" $BASHPID; start c --ssd ssd --ssd-size 64MiB)
        ready
        mkdir c/cold; ifs hint c/cold tier=ssd
        seq 99999 | tee expected >c/cold/file

        kill -STOP $server
        cmp a/cold/file expected & reader=$!
        # Longer than a node's lease.
        sleep 7
        running $reader
        echo fine >c/other; same "$(cat b/other) $(ifs status --names | xargs)" "fine a b c"
        kill -CONT $server
        wait $reader
        "#,
    );
}

/// The lookup holds its directory's lock, for which a second call and then the notification of a removal wait.
#[test]
fn a_daemon_that_is_killed_while_it_notifies_the_kernel_leaves_no_call_hanging() {
    needs!("fuse");
    script(
        r#"
        POOL=$T/server-pool start_daemon server; server=$!; eventually mounted "$T/server"
        trap 'kill -CONT $server; kill $server' EXIT
        mkdir server/out
        start_daemon a --expect 2; a=$!; start_daemon b --expect 2; b=$!
        eventually mounted "$T/a"; eventually mounted "$T/b"
        ifs attach --mount b --write-back server/out b/out; touch b/out/name; ifs flush --mount b
        kill -STOP $server
        stat a/out/name
        stat a/out/unknown & first=$!; sleep 0.2
        mkdir a/out/next & second=$!; sleep 0.2
        rm b/out/name & sleep 1.5
        kill -KILL $a
        eventually ended $first; eventually ended $second
        eventually test ! -e "/proc/$a/task"
        kill -KILL $b; wait $b || true
        ifs down --force --mount a; ifs down --force --mount b
        "#,
    );
}
