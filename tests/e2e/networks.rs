//! Networks, firewalls, ssh servers and pool folders as sites have them.

use crate::clusters::on_ssh;
use crate::harness::{isolated, script};

/// `filter NODE RULE` adds a rule for the packets that arrive there, and `addresses` lists those of a new pool.
const FIREWALL: &str = r#"
    printf 'c1\nc2\nc3\n' >nodes
    filter() { inside "$1" nft "add table inet site; add chain inet site in { type filter hook input priority 0; }; add rule inet site in $2"; }
    addresses() { run --hostfile nodes "$@" -- ifs status --json | grep -oP '"address": *"\K[^"]+' | sort | xargs; }
"#;

#[test]
fn a_fast_network_that_one_node_cannot_use_is_passed_over() {
    needs!("nft");
    on_ssh(&format!(
        r#"{FIREWALL}
        ip link add fabric up type bridge
        for number in 1 2 3; do
            ip link add ib-c$number master fabric up type veth peer name ib0 netns c$number
            inside c$number sh -c "ip address add 10.98.0.$number/24 dev ib0; ip link set ib0 up"
        done
        said=$(addresses 2>log); says '^(10.98.0.[123]:[0-9]+ ?){{3}}$'
        is_false grep slower log
        filter c3 'ip saddr 10.98.0.2 drop'
        said=$(addresses 2>log); says '^(10.99.0.[123]:[0-9]+ ?){{3}}$'
        grep 'slower network, because c2 gets no answer from c3 at 10.98.0.3' log
        grep '^warn  network: .*c2 gets no answer from c3' <<<"$(ifs doctor --hostfile nodes)"
        refuses 1 'no network carries UDP.*c2 gets no answer from c3' run --hostfile nodes --interface ib0 -- true
        no_mounts
        "#
    ));
}

#[test]
fn a_firewall_is_named_and_ports_gets_through_it() {
    needs!("nft");
    on_ssh(&format!(
        r#"{FIREWALL}
        # Answers pass, and of new flows only those to five ports. The kernel's own choice is never one of these.
        for node in c1 c2 c3; do
            filter $node 'ct state established accept'
            filter $node 'meta l4proto udp udp dport != 20000-20004 drop'
        done
        refuses 1 'no network carries UDP.*--ports' run --hostfile nodes -- true
        said=$(ifs doctor --hostfile nodes || true); says '^FAIL  network'; says 'give --ports'
        ifs doctor --hostfile nodes --ports 20000-20004
        said=$(addresses --ports 20000-20004); says '^(10.99.0.[123]:2000[0-4] ?){{3}}$'
        same "$(addresses --ports 20002)" "10.99.0.1:20002 10.99.0.2:20002 10.99.0.3:20002"
        "#
    ));
}

#[test]
fn daemons_share_a_range_of_ports_and_take_a_dead_ones() {
    needs!("root", "fuse", "ip");
    isolated(
        r#"
        refuses 1 'every UDP port from 20000 to 20001 is taken; give --ports' run --local 3 --ports 20000-20001 -- true
        refuses 2 'ports read as' run --ports 80-90 -- true
        for name in a b c; do start_daemon $name --expect 3 --ports 20000-20002; done
        for name in a b c; do eventually mounted "$T/$name"; done
        echo kept >c/file; sync c/file
        kill -KILL $!; ends_with 137 $!
        start_daemon c --ports 20000-20002
        eventually grep kept c/file; grep kept a/file

        # The pool folder still lists the one port that the next pool can take.
        kill -KILL $(jobs -p); wait
        start_daemon a --ports "$(grep -oP ':\K2000\d' pool/contacts | head -n 1)"
        eventually ifs status --mount a
        ifs down --mount a
        "#,
    );
}

#[test]
fn a_daemon_with_the_only_listed_port_founds_no_second_pool() {
    needs!("root", "fuse", "ip");
    isolated(
        r#"
        start_daemon a --expect 3 --ports 20000-20000; founder=$!
        eventually test -s pool/contacts; cp pool/contacts early
        for name in b c; do start_daemon $name --expect 3; done
        for name in a b c; do eventually mounted "$T/$name"; done
        echo kept >b/file; sync b/file
        # The folder is put back as it is just after a pool has formed.
        kill -KILL $founder; ends_with 137 $founder; cp early pool/contacts
        start_daemon a --ports 20000-20000
        eventually ifs status --mount a; grep kept a/file
        ifs down --mount a
        "#,
    );
}

#[test]
fn logins_that_a_busy_sshd_drops_are_tried_again() {
    needs!("root", "fuse", "ip", "sshd", "ssh");
    on_ssh(
        r#"
        # Eight names lead to one server, as they do through a jump host, and it lets one log in at a time.
        ssh-keygen -q -t ed25519 -N '' -f other
        /usr/sbin/sshd -f /dev/null -h /run/cluster/key -o AuthorizedKeysFile=/run/cluster/key.pub -o MaxStartups=1 \
            -o "SetEnv=HOME=$T TMPDIR=$T" -o PidFile=none -E "$T/sshd.log"
        seq -f 127.0.0.%g 8 >nodes
        same "$(run --hostfile nodes --ram-size 8MiB -- ifs status --names | wc -l)" 8
        grep MaxStartups sshd.log
        # A refused key is not tried again.
        echo 127.0.0.1 >nodes; : >sshd.log
        IFS_SSH=${IFS_SSH/\/run\/cluster\/key/other} refuses 1 'Permission denied' run --hostfile nodes -- true
        eventually grep 'authenticating user' sshd.log
        same "$(grep -c 'authenticating user' sshd.log)" 1
        printf 'c1\nhead.invalid\n' >nodes
        said=$(ifs doctor --hostfile nodes || true)
        says '^FAIL  start: .*\[head.invalid\]'; says '^ok    kernel: .*\[c1\]'
        "#,
    );
}

#[test]
fn a_pool_folder_that_gives_stale_handles() {
    needs!("fuse", "cc");
    script(
        r#"
        cc -shared -fPIC -o stale.so "$ROOT/tests/e2e/programs/stale.c"
        same "$(LD_PRELOAD=$T/stale.so run --local 3 --pool pool -- ifs status --names | sort | xargs)" "n0 n1 n2"
        "#,
    );
}
