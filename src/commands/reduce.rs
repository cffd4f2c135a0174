//! `ifs reduce`: from paths and a command line to a tree of combiners, and from its root to the output.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use ifs_client::{Client, NodeState};
use ifs_proto::control::{Program, Word};

use crate::lists::PathList;
use crate::output::{self, Usage};
use crate::pending_file::{self, PendingFile};
use crate::pool::{MountPoints, PoolChoice};
use crate::reduce::scratch::Scratch;
use crate::reduce::tree::{self, Leaf, Step, Value};
use crate::reduce::{Combiner, Failure, Runner};

const INPUTS: &str = "{inputs}";
const OUTPUT: &str = "{output}";

#[derive(clap::Args)]
pub struct Args {
    /// The result, in or outside the pool; it appears whole or not at all
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// The order of inputs does not matter, so each node may combine all of its own first
    #[arg(long)]
    commutative: bool,
    /// The most inputs of one combiner
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(2..=4096))]
    fan_in: u16,
    /// Combiners at once on each node
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: u16,
    #[command(flatten)]
    paths: PathList,
    #[command(flatten)]
    pool: PoolChoice,
    /// The combiner. The words {inputs} and {output} become paths; without {output}, its standard output is taken
    #[arg(value_name = "CMD", last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    check_combiner(&args.command)?;
    let paths = args.paths.required()?;
    ensure!(!paths.is_empty(), "the list of inputs is empty");
    let mut client = args.pool.connect(&[&paths[..], std::slice::from_ref(&args.output)].concat())?;
    let points = MountPoints::of(&mut client)?;
    let (nodes, leaves) = locate(&mut client, &paths)?;
    let inputs = name_inputs(&paths, &points)?;
    let steps = tree::plan(&leaves, args.fan_in.into(), args.commutative);

    let runner = Runner::new()?;
    // Made now and dropped, so that a wrong output shows before the work and not after it.
    drop(PendingFile::beside(&args.output)?);
    let scratch = Scratch::new(client.mount().path())?;
    let reduction = Reduction {
        steps: &steps,
        nodes: &nodes,
        inputs,
        command: &args.command,
        env: env::vars_os().filter(|(name, _)| name != "IFS_NODE" && name != "PWD").collect(),
        cwd: points.word(&env::current_dir().context("cannot read the current directory")?),
        scratch: &scratch.path,
        extension: pending_file::extension(&args.output),
        points,
    };
    // A folder for each node, so that its combiners create their files without the network.
    for node in steps.iter().map(|step| step.node).collect::<std::collections::BTreeSet<_>>() {
        fs::create_dir(scratch.path.join(node.to_string()))?;
    }
    if let Err(error) = runner.run(client.mount(), &nodes, &steps, args.jobs.into(), &reduction) {
        let failure = error.downcast::<Failure>()?;
        output::note(&failure);
        failure.stderr.lines().for_each(|line| _ = writeln!(io::stderr(), "  {}", output::text(line)));
        return Ok(ExitCode::FAILURE);
    }
    let (result, pending) = (reduction.file_of(steps.len() - 1), PendingFile::beside(&args.output)?);
    if fs::rename(&result, pending.file.path()).is_err() {
        fs::copy(&result, pending.file.path()).with_context(|| format!("cannot write {:?}", args.output))?;
    }
    pending.publish()?;
    Ok(ExitCode::SUCCESS)
}

fn check_combiner(command: &[OsString]) -> Result<()> {
    let has = |word| command.iter().any(|own| own == word);
    ensure!(has(INPUTS), Usage(format!("the combiner needs {INPUTS} as a word of its own")));
    let buried = !has(OUTPUT) && command.iter().any(|word| word.to_string_lossy().contains(OUTPUT));
    ensure!(!buried, Usage(format!("{OUTPUT} must be a word of its own; pass it to `sh -c` as an argument")));
    Ok(())
}

/// The nodes that may run combiners, and for each input the one that holds most of it. The others are dealt round.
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
        // Among equal holders, the nearest to its turn, so that one node's cache of everything does not draw it all.
        let best = holders.max_by_key(|&(bytes, node)| (bytes, std::cmp::Reverse(node.abs_diff(dealt))));
        leaves.push(Leaf { node: best.map_or(dealt, |(_, node)| node), bytes: found.size });
    }
    Ok((nodes.into_iter().map(|node| node.name).collect(), leaves))
}

/// Each input by a path without links, as a link may lead to a mount point that only this node has.
fn name_inputs(paths: &[PathBuf], points: &MountPoints) -> Result<Vec<Word>> {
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
        words.push(points.word(&real().with_context(|| format!("{path:?}"))?));
    }
    Ok(words)
}

struct Reduction<'a> {
    steps: &'a [Step],
    nodes: &'a [String],
    inputs: Vec<Word>,
    command: &'a [OsString],
    env: Vec<(OsString, OsString)>,
    cwd: Word,
    scratch: &'a Path,
    extension: String,
    points: MountPoints,
}

impl Reduction<'_> {
    fn file_of(&self, step: usize) -> PathBuf {
        self.scratch.join(format!("{}/{step}{}", self.steps[step].node, self.extension))
    }

    fn word_for(&self, value: Value) -> Word {
        match value {
            Value::Input(index) => self.inputs[index].clone(),
            Value::Step(step) => self.points.word(&self.file_of(step)),
        }
    }
}

impl Combiner for Reduction<'_> {
    fn program(&self, step: usize) -> Program {
        let output = self.word_for(Value::Step(step));
        let node = &self.nodes[self.steps[step].node];
        let expand = |word: &OsString| match word.to_str() {
            Some(INPUTS) => self.steps[step].inputs.iter().map(|&input| self.word_for(input)).collect(),
            Some(OUTPUT) => vec![output.clone()],
            _ => vec![self.points.word(Path::new(word))],
        };
        Program {
            argv: self.command.iter().flat_map(expand).collect(),
            env: self.env.iter().cloned().chain([("IFS_NODE".into(), node.into())]).collect(),
            cwd: self.cwd.clone(),
            stdout: (!self.command.iter().any(|word| word == OsStr::new(OUTPUT))).then_some(output),
        }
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
