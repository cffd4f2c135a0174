//! Combines many files into one up a tree. It finds where the inputs are, plans the tree, has each node run its share
//! of the combiners, and moves the last result to the output.

mod runner;
mod scratch;
mod tree;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ifs_client::{Client, NodeState};
use ifs_launch::terminal::Usage;

pub use self::runner::Failure;
use self::runner::{Combiner, Program, Runner};
use self::scratch::Scratch;
use self::tree::{Leaf, Step, Value};
use crate::pending_file::{self, PendingFile};

const INPUTS: &str = "{inputs}";
const OUTPUT: &str = "{output}";

/// How to combine files.
pub struct Options {
    /// The combiner's command line, which [`check_combiner`] has accepted.
    pub command: Vec<OsString>,
    pub output: PathBuf,
    /// Whether the order of the inputs does not matter.
    pub commutative: bool,
    /// The most inputs of one combiner.
    pub fan_in: usize,
    /// The most combiners that run on one node at once.
    pub jobs: usize,
}

/// Combines `paths` into one output. If a combiner fails, the error is a [`Failure`].
pub fn reduce(client: &mut Client, paths: &[PathBuf], options: &Options) -> Result<()> {
    ensure!(ifs_launch::exec::is_own_pool(client), "the daemon of {:?} is another user's", client.mount().path());
    let (nodes, leaves) = locate(client, paths)?;
    let inputs = name_inputs(paths)?;
    let steps = tree::plan(&leaves, options.fan_in, options.commutative);

    let runner = Runner::new()?;
    // This is made and dropped at once, so that a wrong output shows before the work and not after it.
    drop(PendingFile::beside(&options.output)?);
    let scratch = Scratch::new(client.mount().path())?;
    let reduction = Reduction {
        steps: &steps,
        inputs,
        command: &options.command,
        scratch: &scratch.path,
        extension: pending_file::extension(&options.output),
    };
    // Each node gets a folder, so that its combiners can create their files without the network.
    for node in steps.iter().map(|step| step.node).collect::<std::collections::BTreeSet<_>>() {
        fs::create_dir(scratch.path.join(node.to_string()))?;
    }
    runner.run(client.mount(), &nodes, &steps, options.jobs, &reduction)?;
    let (result, pending) = (reduction.file_of(steps.len() - 1), PendingFile::beside(&options.output)?);
    if fs::rename(&result, pending.file.path()).is_err() {
        fs::copy(&result, pending.file.path()).with_context(|| format!("cannot write {:?}", options.output))?;
    }
    pending.publish()
}

/// Refuses a command line whose placeholders are missing, or could not be replaced.
pub fn check_combiner(command: &[OsString]) -> Result<()> {
    let has = |word| command.iter().any(|own| own == word);
    ensure!(has(INPUTS), Usage(format!("the combiner needs {INPUTS} as a word of its own")));
    let buried = !has(OUTPUT) && command.iter().any(|word| word.to_string_lossy().contains(OUTPUT));
    ensure!(!buried, Usage(format!("{OUTPUT} must be a word of its own; pass it to `sh -c` as an argument")));
    Ok(())
}

/// Lists the nodes that may run combiners, and picks for each input the one that holds most of it. Inputs that no node
/// holds are spread evenly.
fn locate(client: &mut Client, paths: &[PathBuf]) -> Result<(Vec<String>, Vec<Leaf>)> {
    let mut nodes = client.status()?.nodes;
    nodes.retain(|node| node.mounted && matches!(node.state, NodeState::Up | NodeState::Slow));
    ensure!(!nodes.is_empty(), "no node is up");
    let index: HashMap<_, _> = nodes.iter().enumerate().map(|(index, node)| (node.name.as_str(), index)).collect();
    let mut leaves = Vec::with_capacity(paths.len());
    for (at, (path, found)) in paths.iter().zip(client.locate(paths)?).enumerate() {
        let found = found.with_context(|| format!("{path:?}: no such file"))?;
        let dealt = at * nodes.len() / paths.len();
        let holders = found.nodes.iter().filter_map(|(name, &bytes)| Some((bytes, *index.get(name.as_str())?)));
        // Among equal holders, the one nearest to the even spread wins, so that a node that has cached everything does
        // not get all the work.
        let best = holders.max_by_key(|&(bytes, node)| (bytes, std::cmp::Reverse(node.abs_diff(dealt))));
        leaves.push(Leaf { node: best.map_or(dealt, |(_, node)| node), bytes: found.size });
    }
    Ok((nodes.into_iter().map(|node| node.name).collect(), leaves))
}

/// Names each input by a path without links, because a link may lead to a mount point that only this node has.
fn name_inputs(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut folders: HashMap<&Path, PathBuf> = HashMap::new();
    let mut words = Vec::with_capacity(paths.len());
    for path in paths {
        let mut real = || -> Result<PathBuf> {
            let info = path.symlink_metadata()?;
            let (Some(folder), Some(name), true) = (path.parent(), path.file_name(), info.is_file()) else {
                ensure!(path.is_file(), "not a regular file");
                return Ok(path.canonicalize()?);
            };
            if !folders.contains_key(folder) {
                folders.insert(folder, Path::new(".").join(folder).canonicalize()?);
            }
            Ok(folders[folder].join(name))
        };
        words.push(real().with_context(|| format!("{path:?}"))?);
    }
    Ok(words)
}

struct Reduction<'a> {
    steps: &'a [Step],
    inputs: Vec<PathBuf>,
    command: &'a [OsString],
    scratch: &'a Path,
    extension: String,
}

impl Reduction<'_> {
    fn file_of(&self, step: usize) -> PathBuf {
        self.scratch.join(format!("{}/{step}{}", self.steps[step].node, self.extension))
    }

    fn path_of(&self, value: Value) -> OsString {
        match value {
            Value::Input(index) => self.inputs[index].clone().into(),
            Value::Step(step) => self.file_of(step).into(),
        }
    }
}

impl Combiner for Reduction<'_> {
    fn program(&self, step: usize) -> Result<Program> {
        let expand = |word: &OsString| match word.to_str() {
            Some(INPUTS) => self.steps[step].inputs.iter().map(|&input| self.path_of(input)).collect(),
            Some(OUTPUT) => vec![self.path_of(Value::Step(step))],
            _ => vec![word.clone()],
        };
        let names_output = self.command.iter().any(|word| word == OsStr::new(OUTPUT));
        let stdout = (!names_output).then(|| File::create(self.file_of(step))).transpose()?;
        Ok(Program { argv: self.command.iter().flat_map(expand).collect(), stdout })
    }

    fn finished(&self, step: usize) -> Result<()> {
        ensure!(self.file_of(step).is_file(), "the combiner succeeded but did not write {OUTPUT}");
        for input in &self.steps[step].inputs {
            if let Value::Step(child) = *input {
                let _ = fs::remove_file(self.file_of(child));
            }
        }
        Ok(())
    }
}
