//! The manual's commands are run, and its tables are held to the real flags.

use std::fs;

use crate::harness::{ROOT, script};
use crate::surface;

pub fn page(name: &str) -> String {
    fs::read_to_string(format!("{ROOT}/docs/{name}")).unwrap()
}

/// The `sh` blocks of a page under `docs/`.
pub fn blocks(name: &str) -> Vec<String> {
    page(name).split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

/// Runs a page's blocks as one script, but for those that need a cluster, which `clusters.rs` runs.
pub fn run_page(name: &str, prepare: &str) {
    needs!("fuse");
    let mut blocks = blocks(name);
    blocks.retain(|block| !block.contains("#SBATCH") && !block.contains("--hostfile"));
    assert!(!blocks.is_empty());
    // A default mount may lie outside the test's folder, where the harness would not clear it.
    let clean_up = r#"trap '[[ -z ${IFS_MOUNT:-} || $? == 0 ]] || ifs down --force' EXIT"#;
    script(&format!("{clean_up}\n{prepare}\n{}", blocks.concat()));
}

#[test]
fn checkpoints() {
    run_page("checkpoints.md", "");
}

#[test]
fn commands() {
    run_page("commands.md", "");
}

#[test]
fn history() {
    needs!("userns");
    run_page("history.md", "");
}

#[test]
fn how_to() {
    needs!("userns", "make");
    run_page("how-to.md", "");
}

#[test]
fn in_place() {
    run_page("in-place.md", "");
}

#[test]
fn launching() {
    run_page("launching.md", "");
}

#[test]
fn moving_data() {
    run_page("moving-data.md", "");
}

#[test]
fn semantics() {
    run_page("semantics.md", "");
}

#[test]
fn tasks() {
    needs!("make");
    run_page("tasks.md", "");
}

#[test]
fn tutorial() {
    needs!("userns");
    run_page("tutorial.md", "");
}

#[test]
fn the_messages_under_troubleshooting_are_real() {
    let page = page("troubleshooting.md");
    let messages = page.split("## What your programs say").next().unwrap().lines();
    let messages = Vec::from_iter(messages.filter_map(|row| row.strip_prefix("| `")?.split("` |").next()));
    assert!(messages.len() > 10);
    let parts = messages.iter().flat_map(|message| message.split('…')).map(str::trim).collect::<Vec<_>>().join("\n");
    script(&format!(
        "while read -r part; do grep -rqF -- \"$part\" \"$ROOT\"/{{src,ifs-*/src}} || same \"$part\" 'in the source'; \
         done <<'END'\n{parts}\nEND"
    ));
}

#[test]
fn every_command_and_flag_is_in_the_manual() {
    let pages =
        fs::read_dir(format!("{ROOT}/docs")).unwrap().filter_map(|file| fs::read_to_string(file.unwrap().path()).ok());
    let manual: String = pages.collect();
    let flags = surface::flags();
    assert!(flags.contains("flag reduce --fan-in="));
    for line in &flags {
        match line.trim_end_matches('=').split(' ').collect::<Vec<_>>()[1..] {
            ["help"] | [_, "--help"] => {}
            [command] => assert!(manual.contains(&format!("ifs {command}")), "`ifs {command}` is not in the manual"),
            [command, flag] if flag.starts_with("--") => {
                assert!(manual.contains(flag), "`ifs {command} {flag}` is not in the manual");
            }
            _ => {}
        }
    }
}
