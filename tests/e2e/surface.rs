//! No command, flag, JSON key or metric that `surface.txt` records may go away or change its type. Adding is free.
//!
//! At a release, `IFS_RECORD_SURFACE=PATH` rewrites the list from the binary at that path.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs};

use serde_json::Value;

use crate::common::clean_command;
use crate::harness::{IFS, ROOT, Sandbox};

/// Prints a line `LABEL JSON` for each kind of answer. The pool is given a lost file and an attached folder, and the
/// checkpoint a damaged pack, so that no list is empty.
const ANSWERS: &str = r#"
    show() { echo "$1 $("${@:2}" | head -n 1)"; }
    for name in n0 n1 n2; do start_daemon $name --expect 3 --label fast --slow-period 100ms; done
    for name in n0 n1 n2; do eventually mounted "$T/$name"; done
    export IFS_MOUNT=$T/n0
    mkdir source; ifs attach source n0/in
    seq 99999 >n0/file; seq 99999 >n2/gone; sync n2/gone
    ifs hint n0/file replicas=1 placement=local tier=ram pin
    show status ifs status --json
    show top ifs top --json --interval 50ms --count 1
    show doctor ifs doctor --json
    show hint ifs hint --json n0/file
    show locate ifs locate --json n0/file
    show place ifs place --json n0/file
    show place-tasks ifs place --tasks - <<<'{"id": 1, "inputs": ["n0/file"], "seconds": 1}'
    show place-tasks ifs place --tasks - --require label=none <<<'{"id": 1, "inputs": []}'
    show slow ifs slow --json
    ifs status --prometheus | sed -nE 's/^(ifs_[a-z_]+).*/metrics {"\1": null}/p'
    last=$!
    env -C n0 ifs exec --node n0 -- cp file made
    show why ifs why --json n0/made
    ifs exec --node n0 --cores 1 -- sh -c 'touch begun; until test -e go; do sleep 0.05; done' &
    eventually test -e begun
    show ps ifs ps --json
    touch go; wait $!
    show report ifs report --json
    kill -KILL $last; fusermount3 -uz n2
    eventually eval 'ifs lost | grep gone'
    show lost ifs lost --json
    show checkpoint ifs checkpoint --json saved
    ifs down
    truncate -s 0 saved/*.pack
    show checkpoint-verify ifs checkpoint --verify --json saved
    show checkpoint-extract ifs checkpoint --extract --json saved plain
"#;

fn program() -> PathBuf {
    env::var_os("IFS_RECORD_SURFACE").map_or(IFS.into(), |path| fs::canonicalize(path).unwrap())
}

/// Gives `flag COMMAND` for each command, and `flag COMMAND FLAG` for each of its flags, with `=` if it takes a value.
pub fn flags() -> BTreeSet<String> {
    let help = |args: &[&str]| String::from_utf8(clean_command(program()).args(args).output().unwrap().stdout).unwrap();
    let overview = help(&["-h"]);
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let mut found = BTreeSet::new();
    for command in listed.filter(|line| !line.starts_with("   ")).filter_map(|line| line.split_whitespace().next()) {
        found.insert(format!("flag {command}"));
        // Descriptions are indented further, or follow the flag after two spaces.
        for line in
            help(&[command, "-h"]).lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"))
        {
            let usage = line.trim_start().split("  ").next().unwrap();
            let value = if usage.contains('<') { "=" } else { "" };
            let names = usage.split([' ', ',', '[']).filter(|word| word.starts_with('-'));
            found.extend(names.map(|name| format!("flag {command} {}{value}", name.trim_end_matches('.'))));
        }
    }
    found
}

/// Gives `json LABEL.PATH` for each key, and again with its type. A null has no type to keep.
fn add_keys(path: String, value: &Value, found: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Object(fields) => {
            return fields.iter().for_each(|(key, it)| add_keys(format!("{path}.{key}"), it, found));
        }
        Value::Array(items) => return items.iter().for_each(|item| add_keys(format!("{path}[]"), item, found)),
        Value::Null => None,
        Value::Bool(_) => Some("boolean"),
        Value::Number(_) => Some("number"),
        Value::String(_) => Some("string"),
    };
    found.extend(kind.map(|kind| format!("json {path} {kind}")));
    found.insert(format!("json {path}"));
}

#[test]
fn every_recorded_flag_and_json_key_is_still_there() {
    needs!("fuse");
    let mut found = flags();
    let script = format!("mkdir bin; ln -s {:?} bin/ifs; PATH=$T/bin:$PATH\n{ANSWERS}", program());
    for line in Sandbox::new().run(&[], &script).lines() {
        let (label, json) = line.split_once(' ').unwrap();
        add_keys(label.into(), &serde_json::from_str(json).expect(line), &mut found);
    }
    let list = format!("{ROOT}/tests/e2e/surface.txt");
    if env::var_os("IFS_RECORD_SURFACE").is_some() {
        // Forecasts are null until there has been something to measure.
        let is_forecast = |line: &str| line.contains("service_seconds ") || line.contains("fetch_bytes_per_second ");
        found.retain(|line| !is_forecast(line));
        let is_implied = |line: &&String| found.iter().any(|other| other.starts_with(&format!("{line} ")));
        fs::write(
            &list,
            String::from_iter(found.iter().filter(|line| !is_implied(line)).map(|line| format!("{line}\n"))),
        )
        .unwrap();
    }
    let recorded = fs::read_to_string(list).unwrap();
    let missing: Vec<_> = recorded.lines().filter(|line| !found.contains(*line)).collect();
    assert!(!recorded.is_empty() && missing.is_empty(), "these were released, and are gone: {missing:#?}");
}
