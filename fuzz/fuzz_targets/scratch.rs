//! Scratch patterns. The input is a path and then patterns, one a line. The daemon skips work where the patterns say that
//! a directory's path has no bearing on what is scratch below it, and a wrong answer there would drop a result.
#![no_main]

use std::path::{Path, PathBuf};

use ifs_proto::scratch::{Patterns, check};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let Some((path, list)) = input.split_once('\n') else { return };
    let path = PathBuf::from_iter(path.split('/').filter(|name| !["", ".", ".."].contains(name)));
    let list = Vec::from_iter(list.split('\n').take(4).map(String::from));
    let Ok(patterns) = Patterns::new(&list) else { return };
    assert!(list.iter().all(|pattern| check(pattern).is_ok()));
    assert!(!patterns.match_path(Path::new(""), true));

    let (Some(dir), Some(name)) = (path.parent().filter(|dir| dir.file_name().is_some()), path.file_name()) else {
        return;
    };
    let other = Path::new("below");
    for is_dir in [false, true] {
        let is_scratch = patterns.match_name(&path, is_dir);
        assert_eq!(patterns.match_path(&path, is_dir), is_scratch || patterns.match_path(dir, true));
        if !patterns.name_parents() || !patterns.may_reach_below(dir) && !patterns.may_reach_below(other) {
            assert_eq!(patterns.match_name(&other.join(name), is_dir), is_scratch);
        }
    }
});
