//! The ways that bytes and listings take, judged by counts of packets, bytes and requests.

use crate::harness::{in_pool, isolated};

/// `filter RULE` adds a rule for all packets that arrive.
const NETWORK: &str = r#"
    filter() { nft "add table inet site; add chain inet site in { type filter hook input priority 0; }; add rule inet site in $1"; }
    ip link set lo mtu 1500
    head -c 32M /dev/urandom >bytes
    up --local 2; other=$(mount_of n1)
    cp bytes "$M/first"; cp bytes "$M/second"
"#;

#[test]
fn file_data_goes_over_tcp_and_over_quic_when_that_breaks() {
    needs!("root", "fuse", "ip", "nft", "ss");
    isolated(&format!(
        r#"{NETWORK}
        received() {{ ss -Htin | grep -oP 'bytes_received:\K\d+' | awk '{{ sum += $1 }} END {{ print sum + 0 }}'; }}
        cmp -n 1M bytes "$other/first"
        is_connected() {{ (($(received) > 0)); }}; eventually is_connected
        before=$(received); cmp bytes "$other/first"
        (($(received) - before > 16 << 20))
        filter 'meta l4proto tcp drop'
        cmp bytes "$other/second"
        ifs down
        "#
    ));
}

#[test]
fn a_firewall_that_drops_tcp_stops_nothing() {
    needs!("root", "fuse", "ip", "nft");
    isolated(&format!(r#"{NETWORK} filter 'meta l4proto tcp drop'; cmp bytes "$other/first"; ifs down"#));
}

#[test]
fn the_tcp_port_refuses_a_peer_without_the_key() {
    needs!("root", "fuse", "ip", "python3");
    isolated(
        r#"
        up --local 1 --ports 20000
        fails 'CERTIFICATE_REQUIRED' python3 -c 'import socket, ssl
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
tls.wrap_socket(socket.create_connection(("127.0.0.1", 20000), 30)).recv(1)'
        ifs down
        "#,
    );
}

#[test]
fn a_strided_reader_fetches_little_more_than_it_asks_for() {
    needs!("python3");
    in_pool(
        3,
        r#"
        records() { python3 "$ROOT/tests/e2e/programs/records.py" "$@"; }
        for first in 0 1 2 3; do
            records write "$(mount_of n$((first % 2)))/in-turns" $first 4
        done
        records write by-one 0 1
        # No node rewrites the records, which would fetch them too.
        before=0
        for file in in-turns by-one; do
            asked=$(records read "$(mount_of n2)/$file" 1 4)
            fetched=$(($(total remote_read_bytes) - before))
            echo "$file: $fetched for $asked"; ((10 * fetched < 13 * asked))
            before=$((before + fetched))
        done
        "#,
    );
}

#[test]
fn a_listing_brings_attributes_that_stay_true() {
    in_pool(
        2,
        r#"
        other=$(mount_of n1)
        mkdir -p dir/sub; for name in {1..300}; do echo $name >dir/$name; done
        ln -s 1 dir/link; mkfifo dir/fifo; ln dir/2 dir/twin; touch -d 1960-01-01T00:00:00.25 dir/3
        show() { find "$1/dir" -printf '%P %i %s %m %y %n %U %G %T@ %C@\n' | sort; }
        # The kernel keeps attributes for a second, which a busy machine can miss.
        is_cheap() {
            local before; sleep 1; before=$(total requests); show "$other" >"$T/listed"
            (($(total requests) - before < 100))
        }
        eventually is_cheap
        same "$(<"$T/listed")" "$(show .)"
        for round in {1..10}; do
            ls "$other/dir" >/dev/null
            echo more >>dir/1$round; mv dir/2$round dir/moved$round
            same "$(stat -c %s "$other/dir/1$round")" "$(stat -c %s dir/1$round)"; absent "$other/dir/2$round"
        done
        "#,
    );
}

#[test]
fn a_listing_shows_no_attributes_in_a_directory_that_cannot_be_searched() {
    needs!("root", "fuse");
    crate::harness::with_other_users(
        r#"
        as_user 1000 ifs run --local 1 --mount "$M" -- sh -c 'mkdir dir; touch dir/file; chmod 600 dir; ls dir; stat dir/file' >listed 2>log || true
        same "$(<listed)" file; grep 'Permission denied' log
        "#,
    );
}

#[test]
fn writes_and_stores_through_a_mapping_share_a_page_of_a_new_file() {
    needs!("python3");
    in_pool(2, r#"python3 "$ROOT/tests/e2e/programs/shared_page.py" file "$(mount_of n1)/file""#);
}

#[test]
fn an_open_sees_all_that_was_closed_before_it_while_the_file_keeps_growing() {
    needs!("python3");
    in_pool(2, r#"python3 "$ROOT/tests/e2e/programs/growing.py" log "$(mount_of n1)/log""#);
}
