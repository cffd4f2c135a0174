//! Guesses a command's inputs from its words. A guess affects only where the task runs.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ifs_client::Mount;

/// Each may cost a round trip to another node.
const MAX_LOOKUPS: usize = 256;
const MAX_PATH_BYTES: usize = 4095;

/// Gives the inodes of the pool's files that the words name, or that standard input is.
pub fn inputs(mount: &Mount, cwd: &Path, argv: &[OsString]) -> Vec<u64> {
    let mut seen = HashSet::new();
    let words = argv.iter().enumerate().filter(|(at, word)| *at > 0 || word.as_bytes().contains(&b'/'));
    let names = words.flat_map(|(_, word)| names_in(word.as_bytes())).filter(|name| seen.insert(name.clone()));
    // Other paths are not looked at, since that could cost a call to the file server.
    let paths = names.map(|name| cwd.join(OsStr::from_bytes(&name))).filter(|path| mount.shows(path));
    let files = paths.take(MAX_LOOKUPS).chain(["/proc/self/fd/0".into()]).filter_map(|path| path.metadata().ok());
    let mut inodes = Vec::from_iter(files.filter(|it| it.is_file() && it.dev() == mount.device()).map(|it| it.ino()));
    inodes.sort_unstable();
    inodes.dedup();
    inodes
}

/// The word itself, and the words of the script that it may be, without those that it redirects output to.
fn names_in(word: &[u8]) -> Vec<Vec<u8>> {
    let (mut names, mut name) = (vec![word.to_vec()], Vec::new());
    let (mut quote, mut is_output, mut bytes) = (None, false, word.iter().copied().chain([b' ']));
    while let Some(byte) = bytes.next() {
        match (byte, quote) {
            (b'\\', None | Some(b'"')) => name.extend(bytes.next()),
            (b'\'' | b'"', None) => quote = Some(byte),
            (_, Some(open)) if byte == open => quote = None,
            (_, None) if b" \t\n;&|()<>`".contains(&byte) => {
                if !name.is_empty() && !std::mem::take(&mut is_output) {
                    names.push(name.clone());
                }
                name.clear();
                is_output = byte == b'>' || is_output && b" \t&|".contains(&byte);
            }
            _ => name.push(byte),
        }
    }
    let has_key = |name: &&Vec<u8>| name.iter().find(|byte| b" =,".contains(byte)).is_some_and(|&first| first != b' ');
    let values = names.iter().filter(has_key).flat_map(|name| {
        let parts = name.split(|byte| b"=,".contains(byte)).filter(|part| part.len() < name.len());
        parts.skip(usize::from(name.contains(&b'='))).map(Vec::from)
    });
    names.extend(Vec::from_iter(values));
    names.retain(|name| (1..=MAX_PATH_BYTES).contains(&name.len()) && name[0] != b'-' && !name.contains(&b'\n'));
    names
}

#[test]
fn finds_the_names_in_a_script_but_not_its_outputs() {
    let script = r#"cat<a 'b c'|tool --in=d,e f\ g 2>&1 "h">out; x >> 'log file' $(wc i)"#;
    let names = Vec::from_iter(names_in(script.as_bytes()).into_iter().map(|name| String::from_utf8(name).unwrap()));
    assert_eq!(names[1..], ["cat", "a", "b c", "tool", "f g", "2", "h", "x", "$", "wc", "i", "d", "e"]);
}
