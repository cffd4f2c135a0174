//! The patterns that say which names of a write-back folder are scratch. They have gitignore's syntax.

use std::path::Path;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

pub const MAX_PATTERNS: usize = 1000;
/// All patterns together must fit in one argument of a remote shell.
pub const MAX_PATTERN_BYTES: usize = 32 << 10;

pub struct Patterns {
    matcher: Gitignore,
    /// The first step of each pattern that has several, and so depends on the names of a file's parents.
    first_steps: Vec<String>,
}

/// Says what is wrong with the pattern. That includes ones that git would take, and that could never match.
pub fn check(pattern: &str) -> Result<(), String> {
    add(&mut GitignoreBuilder::new("."), pattern)
}

fn add(builder: &mut GitignoreBuilder, pattern: &str) -> Result<(), String> {
    let fault = match steps(pattern).split('/') {
        _ if pattern.starts_with('#') => "it is a comment; write \\# for a name that starts with #",
        _ if pattern.contains(['\n', '\r', '\0']) => "a pattern is one line of text",
        _ if steps(pattern).trim().is_empty() => "it names nothing; * makes everything scratch",
        mut steps => match steps.any(|step| ["", ".", ".."].contains(&step)) {
            true => "a step of a pattern cannot be empty, . or ..; write /work for the work at the folder's top",
            false => {
                return builder.allow_unclosed_class(false).add_line(None, pattern).map(drop).map_err(|error| {
                    if let ignore::Error::Glob { err, .. } = error { err } else { error.to_string() }
                });
            }
        },
    };
    Err(fault.into())
}

/// The pattern without the marks at its ends.
fn steps(pattern: &str) -> &str {
    let pattern = pattern.strip_prefix('!').unwrap_or(pattern);
    let pattern = pattern.strip_prefix('/').unwrap_or(pattern);
    pattern.strip_suffix('/').unwrap_or(pattern)
}

impl Patterns {
    pub fn new(patterns: &[String]) -> Result<Self, String> {
        if patterns.len() > MAX_PATTERNS || patterns.iter().map(String::len).sum::<usize>() > MAX_PATTERN_BYTES {
            let kib = MAX_PATTERN_BYTES >> 10;
            return Err(format!("a folder takes at most {MAX_PATTERNS} scratch patterns, of {kib} KiB in all"));
        }
        let (mut builder, mut first_steps) = (GitignoreBuilder::new("."), Vec::new());
        for pattern in patterns {
            add(&mut builder, pattern).map_err(|fault| format!("the scratch pattern {pattern:?}: {fault}"))?;
            let is_one_name = !steps(pattern).trim_start_matches("**/").contains('/');
            first_steps.extend(steps(pattern).split('/').next().filter(|_| !is_one_name).map(String::from));
        }
        let matcher = builder.build().map_err(|error| format!("the scratch patterns are too complex: {error}"))?;
        Ok(Self { matcher, first_steps })
    }

    /// Whether the last name of `path`, which counts from the folder's top, is scratch although its directory is not.
    pub fn match_name(&self, path: &Path, is_dir: bool) -> bool {
        self.matcher.matched(path, is_dir).is_ignore()
    }

    /// Whether `path` is scratch or lies in scratch. As in git, no pattern takes a name out of a directory that is.
    pub fn match_path(&self, path: &Path, is_dir: bool) -> bool {
        let mut names = path.ancestors().filter(|name| name.file_name().is_some());
        names.any(|name| self.match_name(name, is_dir || name != path))
    }

    /// Whether renaming a directory can change what is scratch below it, although it is no scratch before or after.
    pub fn name_parents(&self) -> bool {
        !self.first_steps.is_empty()
    }

    /// Whether a pattern that names parents may match something below `dir`.
    pub fn may_reach_below(&self, dir: &Path) -> bool {
        let may_match = |step: &String| step.contains(['*', '?', '[', '{', '\\']) || dir.starts_with(step);
        self.first_steps.iter().any(may_match)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patterns(list: &[&str]) -> Result<Patterns, String> {
        Patterns::new(&Vec::from_iter(list.iter().copied().map(String::from)))
    }

    #[test]
    fn paths_match_as_in_git() {
        let patterns = patterns(&["work/", "*.tmp", "!keep.tmp", "/top", "logs/**/*.err", "!work/result"]).unwrap();
        let scratch = ["work/x", "a/work/x", "work/result", "work/keep.tmp", "a/b.tmp", "top/x", "logs/a/b/c.err"];
        assert_eq!(scratch.map(|path| patterns.match_path(Path::new(path), false)), [true; 7]);
        let results = ["", "work", "a/keep.tmp", "a/top", "a/logs/c.err", "b.tmp.gz"];
        assert_eq!(results.map(|path| patterns.match_path(Path::new(path), false)), [false; 6]);
    }

    #[test]
    fn only_patterns_of_several_steps_depend_on_parents() {
        assert!(!patterns(&["work/", "/top", "**/cache/", "!*.c"]).unwrap().name_parents());
        let logs = patterns(&["/logs/old/"]).unwrap();
        assert!(logs.may_reach_below(Path::new("logs")) && !logs.may_reach_below(Path::new("data")));
        assert!(patterns(&["**/logs/old"]).unwrap().may_reach_below(Path::new("data")));
    }

    #[test]
    fn patterns_that_cannot_match_are_refused() {
        for bad in ["", " ", "/", "!", "#x", "./work", "a/../b", "a//b", "[a", "[z-a]", "a\\", "{a", "a\nb"] {
            assert!(patterns(&[bad]).is_err_and(|error| error.contains(&format!("{bad:?}"))), "{bad:?}");
        }
        assert!(patterns(&["x"; MAX_PATTERNS]).is_ok() && patterns(&["x"; MAX_PATTERNS + 1]).is_err());
    }
}
