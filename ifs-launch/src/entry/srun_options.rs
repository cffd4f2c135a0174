//! Splits the words of an `srun` into its options and its command, as its `getopt_long` does.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// The long options that take no value, or take one only after `=`, in Slurm 21.08 to 26.05.
const WITHOUT_VALUE: &str = "async bcast compress consolidate-segments contiguous debugger-test disable-status exact \
    exclusive external-launcher get-user-env help hold immediate interactive join kill-on-bad-exit label mpi-combine \
    multi-prog nice no-allocate no-kill oom-kill-step overcommit overlap oversubscribe preserve-env propagate pty quiet \
    quit-on-interrupt reboot resv-ports send-libs share spread-job spread-segments stepmgr test-only unbuffered usage \
    use-min-nodes verbose version wait-for-children whole x11";
/// These take a value, although each is also the start of one of the above.
const WITH_VALUE: [&str; 2] = ["mpi", "wait"];
const SHORT_WITH_VALUE: &[u8] = b"ABCDFGJLMNPSTWbcdeimnopqrtwx";
const SHORT_WITH_OPTIONAL_VALUE: &[u8] = b"IKk";

/// An option, with the words that give it to srun.
pub struct Setting {
    /// A letter, or a long name that may be cut short.
    name: String,
    pub value: Option<OsString>,
    pub words: Vec<OsString>,
}

impl Setting {
    /// `shortest` is the length from which srun can tell `long` from its other options.
    pub fn is(&self, short: &str, long: &str, shortest: usize) -> bool {
        self.name == short || self.name.len() >= shortest && long.starts_with(&self.name)
    }
}

/// `is_plugin_switch` says whether a site's plugin has added this long option, and takes no value for it.
pub fn split(words: &[OsString], is_plugin_switch: impl Fn(&str) -> bool) -> (Vec<Setting>, &[OsString]) {
    let (mut settings, mut rest) = (Vec::new(), words);
    while let Some((word, after)) = rest.split_first() {
        let mut take_next = || {
            let next = after.first().cloned();
            rest = after.get(1..).unwrap_or_default();
            next
        };
        let before = words.len() - after.len();
        match word.as_bytes() {
            b"--" => return (settings, after),
            [b'-', b'-', long @ ..] => {
                let mut parts = long.splitn(2, |&byte| byte == b'=');
                let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned();
                let is_switch = |name: &str| {
                    let is_known = WITHOUT_VALUE.split(' ').any(|known| known.starts_with(name));
                    !WITH_VALUE.contains(&name) && (is_known || is_plugin_switch(name))
                };
                let attached = parts.next().map(|value| OsStr::from_bytes(value).to_owned());
                let next = (attached.is_none() && !is_switch(&name)).then(take_next).flatten();
                let words = [word.clone()].into_iter().chain(next.clone()).collect();
                settings.push(Setting { name, value: attached.or(next), words });
            }
            [b'-', letters @ ..] if !letters.is_empty() => {
                for (at, letter) in letters.iter().enumerate() {
                    let (name, attached) = (char::from(*letter).to_string(), OsStr::from_bytes(&letters[at + 1..]));
                    let (needs_value, may_have_value) =
                        (SHORT_WITH_VALUE.contains(letter), SHORT_WITH_OPTIONAL_VALUE.contains(letter));
                    if !needs_value && !may_have_value {
                        settings.push(Setting {
                            words: vec![OsStr::from_bytes(&[b'-', *letter]).into()],
                            name,
                            value: None,
                        });
                        continue;
                    }
                    let next = (needs_value && attached.is_empty()).then(&mut take_next).flatten();
                    let own = OsStr::from_bytes(&[b"-", &letters[at..]].concat()).to_owned();
                    let words = [own].into_iter().chain(next.clone()).collect();
                    settings.push(Setting { name, value: next.or(Some(attached.into())), words });
                    break;
                }
            }
            _ => break,
        }
        rest = &words[before.max(words.len() - rest.len())..];
    }
    (settings, rest)
}

#[test]
fn the_command_starts_where_srun_takes_it_to() {
    let parse = |line: &str| {
        let words = Vec::from_iter(line.split(' ').map(OsString::from));
        let (settings, command) = split(&words, |name| name == "site-switch");
        let shown = settings.iter().map(|it| format!("{}={}", it.name, it.value.clone().unwrap_or_default().display()));
        format!("{} | {}", Vec::from_iter(shown).join(" "), command.join(" ".as_ref()).display())
    };
    assert_eq!(parse("-N3 -ln 2 --nodes 1 --exclusive -K cat -n"), "N=3 l= n=2 nodes=1 exclusive= K= | cat -n");
    assert_eq!(parse("--overl --wait 5 --mpi pmix --site-switch a b"), "overl= wait=5 mpi=pmix site-switch= | a b");
    assert_eq!(parse("--output=a=b -oc -- -odd"), "output=a=b o=c | -odd");
    assert_eq!(parse("--version -n"), "version= n= | ");
}
