//! Each mistake gets one line that names the cause, a non-zero status, and leaves nothing mounted or lost.

use rustix::io::Errno;

use crate::harness::{Sandbox, in_pool, script};

#[test]
fn wrong_usage_is_one_line_and_status_2() {
    script(
        r#"
        refuses 2 "--lcoal.*--local" ifs run --lcoal 4 -- true
        refuses 2 '<CMD>' ifs run --local 2
        refuses 2 '--local' ifs up --local 0
        refuses 2 '512MiB' ifs up --ram-size lots
        refuses 2 '--ssd <DIR>' ifs up --ssd-size 1G
        refuses 2 '--replicas' ifs up --replicas 9
        refuses 2 '--checkpoint <DIR>' ifs up --checkpoint-every auto
        refuses 2 'has passed' ifs up --checkpoint c --deadline 2001-01-01T00:00:00Z
        refuses 2 "node's name" ifs daemon --name $'a\nb'
        refuses 2 '--expect needs --pool' ifs daemon --expect 2
        refuses 2 'without `..`' ifs up --input .:../up
        refuses 2 'is taken' ifs up --input .:x --output out:x/y
        refuses 2 'at least one PATH' ifs locate
        refuses 2 'needs \{inputs\}' ifs reduce --output o a -- cat
        refuses 2 'word of its own' ifs reduce --output o a -- sort '-o{output}' '{inputs}'
        refuses 2 '--fan-in' ifs reduce --fan-in 1 --output o a -- cat '{inputs}'
        refuses 1 'no pool is mounted at' ifs status --mount "$T"
        "#,
    );
}

#[test]
fn a_pool_that_cannot_start_says_why() {
    needs!("fuse");
    script(
        r#"
        mkdir full; echo mine >full/file; touch plain
        refuses 1 'not empty' ifs run --local 3 --mount full -- true
        same "$(cat full/file)" mine
        refuses 1 'n[01]: .*plain' run --local 2 --ram plain/ram -- true
        refuses 1 'plain' run --pool plain/pool -- true
        refuses 1 'n0: no interface "nothing0"' run --interface nothing0 -- true
        refuses 1 '--input "absent".*No such file' run --input absent -- true
        refuses 1 'absent' run --restore absent -- true
        refuses 1 'cannot read "absent"' run --hostfile absent -- true
        printf 'a\n-oProxyCommand=x\n' >hosts
        refuses 1 'line 2' run --hostfile hosts -- true
        nothing_mounted
        "#,
    );
}

#[test]
fn a_busy_mount_point_and_a_taken_name_are_refused() {
    needs!("fuse");
    script(
        r#"
        up --pool pool; echo kept >m/file
        refuses 1 'busy|in use|already' run -- true
        refuses 1 'name' ifs daemon --pool pool --mount other --name n0 --listen 127.0.0.1 --ram ram
        is_false mounted "$T/other"
        same "$(cat m/file)" kept
        ifs down
        "#,
    );
}

#[test]
fn a_peer_that_never_arrives_times_out() {
    needs!("fuse");
    script(
        r#"
        refuses 1 '1 of 2' ifs daemon --pool pool --mount m --listen 127.0.0.1 --expect 2 --join-timeout 1s
        printf '#!/bin/sh\nexec sleep 600\n' >silent; chmod +x silent
        echo far >hosts
        IFS_SSH=$T/silent refuses 1 'far: did not start within 1s' run --hostfile hosts --join-timeout 1s -- true
        nothing_mounted
        "#,
    );
}

#[test]
fn wrong_paths_are_named() {
    in_pool(
        2,
        r#"
        mkdir dir "$T/source"; echo x >dir/file
        refuses 1 'is not in the pool' ifs attach "$T/source" "$T/elsewhere"
        refuses 1 'inside the pool' ifs attach dir new
        refuses 1 'No such file' ifs attach "$T/absent" new
        refuses 1 'empty' ifs attach "$T/source" dir
        refuses 1 'is not in the pool' ifs broadcast "$T/source"
        refuses 1 'absent' ifs broadcast absent
        refuses 1 'n7' ifs broadcast --nodes n7 dir
        refuses 1 'n7' ifs drain n7
        refuses 1 '"n7"' ifs drain --from <(printf 'n7\r\nn7\r\n')
        refuses 1 'is empty' ifs drain --from /dev/null
        refuses 1 'dir' ifs detach dir
        refuses 1 'inside the pool' ifs checkpoint dir/saved
        refuses 1 'absent' ifs gather --output "$T/out.tar" dir absent
        refuses 1 'absent' ifs reduce --output out dir/file absent -- cat '{inputs}'
        refuses 1 'not a regular file' ifs reduce --output out dir -- cat '{inputs}'
        refuses 1 'no folder' ifs reduce --output no/out dir/file -- cat '{inputs}'
        refuses 1 'tier takes ram or ssd' ifs hint dir tier=tape
        refuses 1 'the hints are' ifs hint dir colour=red
        same "$(find . | sort | xargs)" ". ./dir ./dir/file"
        same "$(find "$T" -maxdepth 1 -name '*.tar' -o -name elsewhere)" ""
        "#,
    );
}

#[test]
fn the_commands_limits_are_refused() {
    script(
        r#"
        refuses 2 '1..=256' ifs up --local 257
        refuses 2 '1..=10000' ifs daemon --pool pool --expect 10001
        refuses 2 '1..=4' ifs up --replicas 5
        refuses 2 'more than 1024 hosts' ifs up --hostfile <(seq -f h%g 1025)
        refuses 1 'limit of 256 MiB' ifs locate --from /dev/zero
        refuses 1 'limit of 64 MiB' ifs place --tasks /dev/zero
        "#,
    );
}

#[test]
fn the_file_systems_limits_are_reached_and_then_refused() {
    needs!("fuse");
    let sandbox = Sandbox::new();
    sandbox.run(
        &[],
        r#"
        up --local 2; cd m
        letters() { printf "%0$1d" 0; }
        touch "$(letters 255)"; refuses 1 'too long' touch "$(letters 256)"
        ln -s "$(letters 4095)" link; refuses 1 'too long' ln -s "$(letters 4096)" longer
        truncate -s 256T huge; refuses 1 'too large' truncate -s +1 huge
        put() { printf x | dd of=huge bs=1 seek="$1" conv=notrunc status=none; }
        put $((2 ** 48 - 1)); refuses 1 'too large' put $((2 ** 48))
        same "$(on n1 'tail -c 1 huge')" x
        ifs hint huge replicas=4 replicas=; refuses 1 'takes 1 to 4' ifs hint huge replicas=5
        touch -d 1500-01-01 early; touch -d 2500-01-01 late
        same "$(date -ur early +%Y) $(date -ur late +%Y)" "1677 2262"
        "#,
    );
    let file = sandbox.path().join("m/late");
    let set = |name: &str, bytes| rustix::fs::setxattr(&file, name, &vec![0; bytes], rustix::fs::XattrFlags::empty());
    assert_eq!(set("user.a", (64 << 10) + 1), Err(Errno::TOOBIG));
    let outcomes = ["user.a", "user.b", "user.c", "user.d"].map(|name| set(name, 64 << 10));
    assert_eq!(outcomes, [Ok(()), Ok(()), Ok(()), Err(Errno::NOSPC)]);
}
