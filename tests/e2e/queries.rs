//! `status`, `top`, `locate`, `lost`, `doctor`, and the client library behind them.

use ifs_client::{Client, Mount, NodeState};
use serde_json::{Value, json};

use crate::harness::{Sandbox, in_pool, script};

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn locate_answers_in_order_for_files_trees_links_and_missing_paths() {
    needs!("fuse");
    let sandbox = Sandbox::new();
    let said = sandbox.run(
        &[],
        r#"
        up --local 3; cd m; mkdir tree
        on n1 'head -c 1M /dev/urandom >tree/a; ln tree/a tree/twin'
        on n2 'head -c 2M /dev/urandom >tree/b; ln -s nowhere tree/dangling; ln -s . tree/loop'
        ln -s "$M/tree/a" "$T/link"; echo four >"$T/outside"
        ifs locate --json tree/b absent ../link tree ../outside "$(mount_of n2)/tree/a"
        "#,
    );
    let mut files = json_lines(&said)[0]["files"].clone();
    files[5]["path"] = "through n2".into();
    let mib = 1 << 20;
    let wanted = json!([
        {"path": "tree/b", "size": 2 * mib, "nodes": {"n2": 2 * mib}},
        {"path": "absent", "size": null, "nodes": {}},
        {"path": "../link", "size": mib, "nodes": {"n1": mib}},
        {"path": "tree", "size": 3 * mib, "nodes": {"n1": mib, "n2": 2 * mib}},
        {"path": "../outside", "size": 5, "nodes": {}},
        {"path": "through n2", "size": mib, "nodes": {"n1": mib}},
    ]);
    assert_eq!(files, wanted);

    let paths = [sandbox.path().join("link"), sandbox.path().join("m/absent")];
    let mut client = Client::connect(Mount::find(&paths, None).unwrap()).unwrap();
    let found = client.locate(&paths).unwrap();
    assert_eq!((found[0].as_ref().unwrap().nodes["n1"], &found[1]), (mib, &None));
    let states: Vec<_> = client.status().unwrap().nodes.iter().map(|node| node.state).collect();
    assert_eq!(states, [NodeState::Up; 3]);
}

#[test]
fn path_lists_work_as_people_save_them() {
    in_pool(
        1,
        r#"
        touch a 'b c' ' padded ' $'new\nline'
        clean=$(ifs locate --json a 'b c' ' padded ')
        same "$(printf '\xef\xbb\xbfa\r\n\r\n  b c \r\n padded \r\n' | ifs locate --json --from -)" "$clean"
        printf 'a\0b c\0 padded \0' >"$T/list"
        same "$(ifs locate --json -0 --from "$T/list")" "$clean"
        refuses 1 'add -0' ifs locate --from "$T/list"
        same "$(ifs locate --json --from /dev/null)" '{"files":[]}'
        "#,
    );
}

#[test]
fn status_top_and_prometheus_count_the_same_bytes() {
    needs!("fuse");
    let said = Sandbox::new().run(
        &[],
        r#"
        up --local 2 --ram-size 64MiB --label fast; cd m
        head -c 4M /dev/urandom >file; on n1 'cat file >/dev/null'
        ifs status --json; ifs top --json --interval 50ms --count 2
        grep -x 'ifs_read_bytes_total{node="n1",source="remote"} 4194304' <(ifs status --prometheus) >&2
        grep -x 'ifs_node_state{node="n0",state="up"} 1' <(ifs status --prometheus) >&2
        grep -E '^n0 +up +4\.0 MiB / 64\.0 MiB' <(ifs status) >&2
        grep -E '^n1 +up .* [0-9]+% ' <(ifs top --interval 50ms) >&2
        "#,
    );
    let views = json_lines(&said);
    assert_eq!(views.len(), 3);
    for view in views {
        let node = |name| view["nodes"].as_array().unwrap().iter().find(|node| node["name"] == name).unwrap();
        assert_eq!((&node("n0")["state"], &node("n0")["labels"]), (&json!("up"), &json!(["fast"])));
        assert_eq!(node("n0")["written_bytes"], 4 << 20);
        assert_eq!(node("n1")["remote_read_bytes"], 4 << 20);
        assert_eq!(node("n1")["ram"]["size_bytes"], 64 << 20);
        assert!(view["degraded"].is_u64());
    }
}

#[test]
fn top_on_a_terminal_ends_at_q() {
    needs!("script");
    in_pool(
        1,
        r#"
        { eventually grep -a READ/S "$T/screen"; printf q; } | script -qefc 'ifs top' "$T/screen" >/dev/null
        grep -aq $'\e\[?1049l' "$T/screen"
        "#,
    );
}

#[test]
fn lost_lists_the_files_of_a_dead_node() {
    needs!("fuse");
    script(
        r#"
        for name in n0 n1 n2; do start_daemon $name --expect 3; done
        for name in n0 n1 n2; do eventually mounted "$T/$name"; done
        export IFS_MOUNT=$T/n0
        same "$(ifs lost --json)" '{"files":[]}'
        dd if=/dev/urandom of=n2/gone bs=1M count=1 conv=fsync status=none
        kill -KILL $!
        is_down() { grep -E '^n2 +down' <<<"$(ifs status)"; }
        eventually is_down
        same "$(ifs lost)" "$T/n0/gone"
        refuses 1 'n2 is down' ifs exec --node n2 -- true
        ifs down
        "#,
    );
}

#[test]
fn doctor_passes_where_pools_work() {
    needs!("fuse");
    let report = &json_lines(&Sandbox::new().run(&[], "ifs doctor >&2; ifs doctor --json"))[0];
    assert_eq!(report["ok"], true);
    assert!(report["checks"].as_array().unwrap().iter().any(|check| check["name"] == "/dev/fuse"));
}

#[test]
fn status_lists_every_nodes_background_jobs() {
    needs!("fuse");
    let script = "up --local 2; ifs status --jobs | grep -E '^n1 +slots.replicate +1 +1' >&2; ifs status --jobs --json";
    let listed = &json_lines(&Sandbox::new().run(&[], script))[0];
    assert_eq!(listed["nodes"].as_array().unwrap().len(), 2);
    for node in listed["nodes"].as_array().unwrap() {
        assert_eq!(node["jobs"]["cluster.heartbeat"], json!({"running": 1, "started": 1}));
        assert_eq!(node["jobs"]["store.open"], json!({"running": 0, "started": 1}));
    }
}
