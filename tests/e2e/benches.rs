//! The commands of the page on performance run, at a small size. Their figures are not looked at.

use crate::harness::script;

#[test]
fn the_comparison_fills_its_table() {
    needs!("fuse", "root", "ip", "bindfs", "cc");
    script(
        r#"
        IFS_BIN=$(command -v ifs) "$ROOT/benches/compare/run" --rounds 1 --systems ifs,server,tmpfs files >table
        same "$(grep -cE '^\| [0-9]+ \| [^|]+( \| [0-9,]+){3} \|' table)" 10
        "#,
    );
}

#[test]
fn two_builds_fill_their_table() {
    needs!("fuse");
    script(
        r#"
        "$ROOT/benches/builds" ifs ifs 1 5 >table
        same "$(grep -cE '^\| [^|]+( \| [0-9.]+){3} \|$' table)" 5
        "#,
    );
}

#[test]
fn growth_fills_its_table() {
    needs!("fuse", "python3");
    script(
        r#"
        IFS_BIN=$(command -v ifs) "$ROOT/benches/growth.py" --only files --files 1000 --settle 0 >table
        same "$(grep -cE '^(\| -?[0-9,]+ ){8}\|$' table)" 3
        "#,
    );
}

#[test]
fn the_slow_server_fills_its_table() {
    needs!("fuse", "python3", "bindfs", "cc");
    script(
        r#"
        IFS_BIN=$(command -v ifs) "$ROOT/benches/compare/border.py" --files 200 --rounds 1 >table
        same "$(grep -cE '^\| [^|]+( \| [0-9.]+){4} \|$' table)" 3
        "#,
    );
}

/// The command fails if a project leaves other results than without ifs. The Python tests run those with engines.
#[test]
fn projects_leave_the_same_results_in_place() {
    needs!("fuse", "python3", "bindfs", "cc", "make", "git", "mProjExec");
    script(
        r#"
        IFS_BIN=$(command -v ifs) "$ROOT/benches/compare/in_place.py" --size 4 --rounds 1 build montage sweep >table
        same "$(grep -cE '^\| [a-z]+( \| [0-9.,]+){5} \|$' table)" 3
        "#,
    );
}

#[test]
fn the_tasks_fill_their_table() {
    needs!("fuse", "ps");
    script(
        r#"
        IFS_BIN=$(command -v ifs) "$ROOT/benches/tasks" 20 30 >table
        same "$(grep -cE '^\| [^|]+ \| [1-9][0-9]* \|$' table)" 7
        grep 'While 30 wait' table
        "#,
    );
}

#[test]
fn recording_fills_its_table() {
    needs!("fuse", "mProjExec");
    script(
        r#"
        IFS_BIN=$(command -v ifs) "$ROOT/benches/recording" 2 1 >table
        same "$(grep -cE '^(\| [0-9.]+ ){3}\|$' table)" 2
        "#,
    );
}

#[test]
fn small_writes_and_threads_fill_their_tables() {
    needs!("fuse");
    script(
        r#"
        export IFS_BIN=$(command -v ifs)
        same "$("$ROOT/benches/small-writes" 2 1 | grep -cE '^(\| [0-9.]+ ){4}\|$')" 3
        same "$("$ROOT/benches/threads" 5 8 | grep -cE '^(\| [0-9.]+ ){6}\|$')" 1
        "#,
    );
}
