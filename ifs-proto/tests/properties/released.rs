//! What released libraries say to a daemon, and expect back. Programs link those crates and outlive the daemon that they
//! were built with, so a message here may gain keys that have a default, and may never lose or change one.

use ifs_proto::control::{Answer, Command, Identity, Location, MAX_INODES, NodeState, PoolStatus};
use ifs_proto::load::BookingList;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Released clients ask about this many files at once.
const _: () = assert!(MAX_INODES >= 16_384);

fn holds(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| holds(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| holds(new, old))
        }
        _ => new == old,
    }
}

#[track_caller]
fn still_reads_and_writes<T: Serialize + DeserializeOwned>(old: Value) {
    let new = json!(serde_json::from_value::<T>(old.clone()).expect("a new key needs #[serde(default)]"));
    assert!(holds(&new, &old), "{new} lacks some of {old}");
}

#[test]
fn commands() {
    let booking = json!({"node": "a", "cores": 1, "seconds": 0.5, "pid": 7});
    still_reads_and_writes::<Vec<Command>>(json!([
        "Identify",
        "Status",
        "Bookings",
        {"Locate": {"inodes": [1]}},
        {"Book": {"seen": 1, "bookings": [booking]}},
    ]));
    still_reads_and_writes::<BookingList>(json!({"version": 1, "bookings": [[booking, 0.5]]}));
}

#[test]
fn answers() {
    let path = json!({"Unix": [47]});
    still_reads_and_writes::<Vec<Answer<Option<Location>>>>(json!([
        {"Done": {"size": 1, "nodes": {"a": 1}}},
        {"Failed": "why"},
    ]));
    still_reads_and_writes::<Vec<NodeState>>(json!(["up", "slow", "draining", "down"]));
    for launcher in [json!("Local"), json!("Ssh"), json!({"Slurm": {"job": "1"}})] {
        still_reads_and_writes::<Identity>(
            json!({"node": "a", "mount": path, "pool_dir": path, "launcher": launcher, "pid": 7, "checkpoint": null}),
        );
    }
    let tier = json!({"size_bytes": 3, "used_bytes": 2, "cached_bytes": 1});
    let load = json!({
        "machine": 1, "cores": 2, "busy_cores": 0.5, "memory_bytes": 4, "free_memory_bytes": 3,
        "fetch_bytes_per_second": 0.5, "service_seconds": 0.5, "slow": false,
    });
    let report = json!({
        "pid": 7, "mounted": true, "ram": tier, "ssd": tier, "local_read_bytes": 1, "remote_read_bytes": 2,
        "global_read_bytes": 3, "written_bytes": 4, "sent_bytes": 5, "unsaved_files": 6, "unsaved_bytes": 7,
        "degraded_files": 8, "inodes": 9, "load": load,
    });
    let node = json!({
        "name": "a", "state": "up", "address": "127.0.0.1:1", "hostname": "h", "mount": path, "labels": ["gpu"],
        "report": report,
    });
    still_reads_and_writes::<PoolStatus>(json!({"nodes": [node], "degraded": 0}));
}
