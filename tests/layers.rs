//! Imports point downward: between crates, between the daemon's layers, and never in a circle between sibling modules.
//!
//! A module may use its parent's types, since a layer's methods are spread over the files of its folder. A name that a
//! parent merely re-exports counts as the child's that defines it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// From the bottom up. Each may use only those in earlier rows.
const CRATES: &[&[&str]] = &[
    &["ifs-proto", "ifs-client"],
    &["ifs-daemon", "scheduler-hook"],
    &["ifs-fuse", "ifs-sim"],
    &["ifs-launch"],
    &["ifs-collective"],
    &["ifs"],
];
const DAEMON_LAYERS: &[&[&str]] = &[
    &["runtime", "config", "stats"],
    &["pool_dir", "net"],
    &["cluster", "store"],
    &["slots"],
    &["namespace"],
    &["transfer"],
    &["vfs"],
    &["history"],
    &["attach", "checkpoint", "monitor"],
    &["tasks"],
    &["remake"],
    &["calls", "control"],
    &["node"],
    &["serve"],
];

/// A path from the root of a crate.
type Names = Vec<String>;

#[derive(Default)]
struct Module {
    defines: BTreeSet<String>,
    /// What `use` brings in, by the name that it gets. Globs are under `*`.
    imports: Vec<(String, Names)>,
    /// Every path that it mentions, as written.
    paths: Vec<Names>,
}

#[derive(Default)]
struct Crate(BTreeMap<Names, Module>);

impl Crate {
    fn read(src: &Path) -> Self {
        let mut found = Self::default();
        for file in walkdir::WalkDir::new(src).into_iter().map(|entry| entry.unwrap().into_path()) {
            if file.extension().is_some_and(|extension| extension == "rs") {
                let name = file.strip_prefix(src).unwrap().with_extension("");
                found.add(&name.to_string_lossy().replace('/', "::"), &fs::read_to_string(file).unwrap());
            }
        }
        found
    }

    fn add(&mut self, name: &str, text: &str) {
        let name: Names = name.split("::").filter(|it| !["lib", "main", "mod"].contains(it)).map(Into::into).collect();
        if !name.iter().any(|name| name == "tests") {
            self.0.entry(name).or_default().scan(&tokens(text));
        }
    }

    /// Follows a path that is written in `module` to the module that defines what it names, if that is in this crate.
    fn resolve(&self, module: &[String], path: &[String], depth: u32) -> Option<Names> {
        let Some((first, rest)) = path.split_first() else { return Some(module.to_vec()) };
        let (here, child) = (self.0.get(module)?, [module, &path[..1]].concat());
        let depth = depth.checked_sub(1)?;
        match first.as_str() {
            "crate" => self.resolve(&[], rest, depth),
            "super" => self.resolve(module.split_last()?.1, rest, depth),
            "self" | "*" => self.resolve(module, rest, depth),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest, depth),
            _ if here.defines.contains(first) => Some(module.to_vec()),
            _ => here.imports.iter().find_map(|(name, import)| match name.as_str() {
                "*" => self.resolve(module, &[import, path].concat(), depth / 2),
                _ if name == first => self.resolve(module, &[import, rest].concat(), depth / 2),
                _ => None,
            }),
        }
    }

    /// Each pair of sibling modules of which the first, or something in it, uses the second, with an example.
    fn uses(&self) -> BTreeMap<(Names, Names), String> {
        let mut uses = BTreeMap::new();
        for (from, module) in &self.0 {
            for path in &module.paths {
                let Some(to) = self.resolve(from, path, 64) else { continue };
                if let Some(fork) = from.iter().zip(&to).position(|(a, b)| a != b) {
                    let example = format!("{} uses {}", from.join("::"), path.join("::"));
                    uses.insert((from[..=fork].to_vec(), to[..=fork].to_vec()), example);
                }
            }
        }
        uses
    }

    /// The imports that are part of a circle.
    fn circular(&self) -> Vec<String> {
        let uses = self.uses();
        let reaches = |from: &Names, goal: &Names| {
            let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
            while let Some(module) = next.pop() {
                next.extend(uses.keys().filter(|(a, b)| a == module && seen.insert(b)).map(|(_, b)| b));
            }
            seen.contains(goal)
        };
        uses.iter().filter(|((from, to), _)| reaches(to, from)).map(|(_, example)| example.clone()).collect()
    }

    /// The imports between top-level modules that do not go to an earlier row of `layers`.
    fn upward(&self, layers: &[&[&str]]) -> Vec<String> {
        let is_upward = |(from, to): &(Names, Names)| from.len() == 1 && row(layers, &to[0]) >= row(layers, &from[0]);
        self.uses().into_iter().filter(|(pair, _)| is_upward(pair)).map(|(_, example)| example).collect()
    }
}

/// Splits source into words, `::` and single marks. Comments and literals are left out.
fn tokens(mut text: &str) -> Vec<&str> {
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let through = |from: usize, end: &str| from + text[from..].find(end).unwrap() + end.len();
        let raw = text
            .strip_prefix('b')
            .unwrap_or(text)
            .strip_prefix('r')
            .filter(|it| it.trim_start_matches('#').starts_with('"'));
        let (len, is_token) = match (first, raw) {
            (_, Some(rest)) => (through(through(0, "\""), &format!("\"{}", &rest[..rest.find('"').unwrap()])), false),
            _ if text.starts_with("//") => (through(0, "\n"), false),
            _ if text.starts_with("/*") => (through(0, "*/"), false),
            _ if text.starts_with("::") => (2, true),
            _ if text.starts_with("'\\") => (through(3, "'"), false),
            ('\'', _) if text.chars().nth(2) == Some('\'') => (through(1, "'"), false),
            ('"', _) => {
                let mut escaped = false;
                let ends = |letter| {
                    let ends = letter == '"' && !escaped;
                    escaped = letter == '\\' && !escaped;
                    ends
                };
                (text[1..].find(ends).unwrap() + 2, false)
            }
            _ if is_word(first) => (text.find(|letter| !is_word(letter)).unwrap_or(text.len()), true),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        tokens.extend(is_token.then(|| &text[..len]));
        text = &text[len..];
    }
    tokens
}

impl Module {
    /// Works on tokens rather than syntax, so that it sees inside macros too.
    fn scan(&mut self, mut tokens: &[&str]) {
        let (mut depth, mut in_macro) = (0, false);
        loop {
            match tokens {
                // Unit tests come last in their file.
                [] | ["mod", "tests", "{", ..] => return,
                ["use", next, ..] if *next != "<" => tokens = self.import(Vec::new(), &tokens[1..]),
                ["struct" | "enum" | "trait" | "type" | "const" | "static" | "fn", name, ..] if depth == 0 => {
                    self.defines.insert(name.to_string());
                }
                // Macros such as `rpc!` and `id!` define the names that are followed by a body.
                ["!", "{" | "(", ..] if depth == 0 => in_macro = true,
                [name, "{" | "(", ..] if in_macro && depth == 1 && name.starts_with(char::is_uppercase) => {
                    _ = self.defines.insert(name.to_string())
                }
                ["{" | "(", ..] => depth += 1,
                ["}" | ")", ..] => (depth, in_macro) = (depth - 1, in_macro && depth > 1),
                [name, ..] if name.starts_with(char::is_alphabetic) => {
                    let mut path = vec![name.to_string()];
                    while let [_, "::", next, ..] = tokens {
                        path.push(next.to_string());
                        tokens = &tokens[2..];
                    }
                    self.paths.extend((path.len() > 1 || name.starts_with(char::is_uppercase)).then_some(path));
                }
                _ => {}
            }
            tokens = &tokens[1..];
        }
    }

    /// Reads one tree of a `use`, and returns the tokens from the `,`, `}` or `;` that ends it.
    fn import<'a, 'b>(&mut self, mut path: Names, mut tokens: &'a [&'b str]) -> &'a [&'b str] {
        let mut name = None;
        loop {
            match tokens[0] {
                "," | "}" | ";" => break,
                "{" => {
                    while tokens[0] != "}" {
                        tokens = if tokens[1] == "}" { &tokens[1..] } else { self.import(path.clone(), &tokens[1..]) };
                    }
                    return &tokens[1..];
                }
                "as" => (name, tokens) = (Some(tokens[1]), &tokens[1..]),
                "*" => name = Some("*"),
                "::" | "self" => {}
                word => path.push(word.into()),
            }
            tokens = &tokens[1..];
        }
        self.imports.push((name.unwrap_or(path.last().unwrap()).into(), path.clone()));
        self.paths.push(path);
        tokens
    }
}

#[track_caller]
fn row(table: &[&[&str]], name: &str) -> usize {
    table.iter().position(|row| row.contains(&name)).unwrap_or_else(|| panic!("give `{name}` a row in {}", file!()))
}

/// The name and folder of each crate of the workspace.
fn crates() -> Vec<(String, std::path::PathBuf)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folders = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path());
    let members = folders.filter(|folder| folder.join("Cargo.toml").exists() && folder.join("src").exists());
    let named = members.map(|folder| (folder.file_name().unwrap().to_string_lossy().into_owned(), folder));
    named.chain([("ifs".into(), root.into())]).collect()
}

#[test]
fn crates_depend_only_on_those_below_them() {
    let crates = crates();
    for (name, folder) in &crates {
        let (own_row, manifest) = (row(CRATES, name), fs::read_to_string(folder.join("Cargo.toml")).unwrap());
        let section = manifest.split("\n[dependencies]\n").nth(1).unwrap().split("\n[").next().unwrap();
        for dependency in section.lines().filter_map(|line| line.split(['.', ' ']).next()) {
            let is_ours = crates.iter().any(|(name, _)| name == dependency);
            assert!(!is_ours || row(CRATES, dependency) < own_row, "{name} must not depend on {dependency}");
        }
    }
}

#[test]
fn the_daemons_layers_import_only_downward() {
    let daemon = Crate::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("ifs-daemon/src"));
    assert!(daemon.uses().contains_key(&(vec!["vfs".into()], vec!["transfer".into()])));
    let upward = daemon.upward(DAEMON_LAYERS);
    assert!(upward.is_empty(), "these imports do not point downward: {upward:#?}");
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let circles = crates().into_iter().map(|(name, folder)| (name, Crate::read(&folder.join("src")).circular()));
    let circles: BTreeMap<_, _> = circles.filter(|(_, imports)| !imports.is_empty()).collect();
    assert!(circles.is_empty(), "these imports form circles: {circles:#?}");
}

#[test]
fn a_bad_import_is_found_however_it_is_written() {
    let with = |low: &str| {
        let mut example = Crate::default();
        example.add("lib", "mod high; mod low; pub use high::High; pub use high::*; pub struct Root;");
        example.add("high::mod", "use crate::low::Low; pub struct High; pub fn work() {} rpc! { Ask {} -> (); }");
        example.add("low::mod", "mod inner; pub struct Low;");
        example.add("low::inner", low);
        (example.upward(&[&["low"], &["high"]]).len(), example.circular().len())
    };
    assert_eq!(with("use super::Low; use crate::Root; /* crate::high */ mod tests { use crate::High; }"), (0, 0));
    assert_eq!(with(r##"const A: [&str; 2] = ["\" crate::High", r#"" crate::High"#]; const B: char = '"';"##), (0, 0));
    for import in [
        "use crate::high::High;",
        "use crate::{Root, high::{self as other}};",
        "use super::super::high;",
        "use crate::High;",
        "use crate::Ask;",
        "use crate::*; struct Holder(High);",
        "fn call() { select! { () = crate::high::work() => {} } }",
    ] {
        assert_eq!(with(import), (1, 2), "{import}");
    }
}

#[test]
fn the_files_and_functions_that_the_architecture_page_names_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = crates().into_iter().flat_map(|(_, folder)| walkdir::WalkDir::new(folder.join("src")));
    let code: String = files.filter_map(|file| fs::read_to_string(file.unwrap().path()).ok()).collect();
    let page = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    for name in page.split('`').skip(1).step_by(2).filter(|name| !name.contains([' ', '\n'])) {
        if name.ends_with(".rs") {
            assert!(root.join(name).exists() || root.join("ifs-daemon/src").join(name).exists(), "no file {name}");
        } else if let Some((_, method)) = name.split_once("::").filter(|_| name.starts_with(char::is_uppercase)) {
            let spellings = [format!("fn {method}("), format!("fn {method}<"), name.to_owned()];
            assert!(spellings.iter().any(|spelling| code.contains(spelling)), "no function {name}");
        }
    }
}
