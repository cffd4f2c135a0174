//! Reads host files as people, PBS and MPI write them.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use ifs_launch::launcher::ssh::host_of;

use super::{entries, lists, values};

/// Gives each host once, in order. PBS repeats a host for every core, and MPI adds `slots=4` or `:4`.
pub fn read(file: &Path) -> Result<Vec<String>> {
    parse_hosts(file, &lists::read_list(file)?).with_context(|| format!("host file {file:?}"))
}

fn parse_hosts(file: &Path, bytes: &[u8]) -> Result<Vec<String>> {
    let (mut hosts, mut seen) = (Vec::new(), HashSet::new());
    for entry in entries::split(file, bytes)? {
        let (number, line) = (entry.number, String::from_utf8_lossy(&entry.text));
        let Some(word) = line.split('#').next().and_then(|line| line.split_whitespace().next()) else { continue };
        let counted = word.split_once(':').filter(|(_, slots)| slots.parse::<u32>().is_ok());
        let destination = counted.map_or(word, |(host, _)| host);
        let wrong = destination.split('@').any(|part| values::node_name(part).is_err());
        ensure!(!wrong, anyhow!("line {number}: {word:?} is not a host name; give one a line"));
        if seen.insert(host_of(destination).to_owned()) {
            hosts.push(destination.to_owned());
        }
    }
    ensure!(!hosts.is_empty(), "it names no host");
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_host_files_as_people_and_schedulers_save_them() {
        let file = "\u{feff}# rack 1\r\n a \r\na\r\n\r\nb slots=4 # big\r\nme@c:8\r\nfd00::1\r\nb";
        assert_eq!(parse_hosts(Path::new("hosts"), file.as_bytes()).unwrap(), ["a", "b", "me@c", "fd00::1"]);
        assert_eq!(parse_hosts(Path::new("hosts.csv"), b"\"a\",big\r\n,\r\nb,\r\n").unwrap(), ["a", "b"]);
    }

    #[test]
    fn refuses_options_and_shell_text() {
        for wrong in ["-oProxyCommand=x", "a;b", "$(x)", "a,b", "@a", "# none"] {
            assert!(parse_hosts(Path::new("hosts"), wrong.as_bytes()).is_err(), "{wrong}");
        }
    }
}
