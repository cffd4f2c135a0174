//! The ways into the job's view for programs that no resident launcher starts: the command of `ifs run`, and steps.
//!
//! Each is started as `ifs internal start` or `ifs internal enter`, which moves into the view and becomes the program.

pub mod srun;
mod srun_options;
mod step_files;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command as Process;

use anyhow::{Context, Result, anyhow};
use ifs_client::{Client, Mount};
use ifs_proto::codec;
use ifs_proto::control::{Command, Identity};
use serde::{Deserialize, Serialize};

use self::step_files::StepFiles;
use crate::launcher::{self, slurm};
use crate::settings::LauncherSetup;
use crate::task::NotStarted;
use crate::{machine, shims, terminal, view};

/// Where a step is to run.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pool: String,
    /// Without one, it is the node that Slurm has started the step on.
    node: Option<String>,
    cwd: OsString,
    files: StepFiles,
}

impl Entry {
    pub fn new(pool: &Identity, node: Option<String>, cwd: OsString) -> Self {
        Self { pool: LauncherSetup::key_of(pool.pool_dir.as_ref()), node, cwd, files: StepFiles::default() }
    }

    /// The words that go before a program. Those after the first are plain, so they need no quoting.
    pub fn prefix(&self) -> Result<[OsString; 5]> {
        let encoded = hex::encode(codec::encode(self)?);
        Ok([machine::own_program()?.into(), "internal".into(), "enter".into(), encoded.into(), "--".into()])
    }
}

/// Becomes `argv`, in the place that [`Entry::prefix`] has encoded. It returns only if that cannot be started.
pub fn enter(encoded: &str, argv: &[OsString]) -> Result<u8> {
    let Entry { pool, node, cwd, files } = codec::decode(&hex::decode(encoded)?)?;
    let node = node.or_else(|| env::var("SLURMD_NODENAME").ok()).unwrap_or_else(machine::hostname);
    let launcher = view::find_launcher(&pool, &node);
    let launcher = launcher
        .with_context(|| format!("{node} is not a live node of the pool, so this step would not see its files"))?;
    let setup = LauncherSetup::among(&launcher.arguments())?;
    view::enter(launcher.pid.as_raw_nonzero().get() as u32)?;
    let mut program = program(&node, &cwd, argv)?;
    program.env("IFS_MOUNT", &*setup.mount).env("IFS_NODE", &setup.node);
    program
        .envs(env::var_os("PATH").map(|path| shims::for_this_machine(&path)).transpose()?.map(|path| ("PATH", path)));
    files.redirect(&mut program).context(node.clone())?;
    Ok(become_program(&node, program))
}

/// Becomes the command of `ifs run`, once every node has its view. It returns only if that cannot be started.
pub fn start(cwd: &OsStr, argv: &[OsString]) -> Result<u8> {
    let mut client = Client::connect(Mount::from_env()?)?;
    let own: Identity = client.query(&Command::Identify)?;
    view::enter(client.call(&Command::StartLaunchers)?)?;
    let mut program = program(&own.node, cwd, argv)?;
    if slurm::job().is_some() {
        program.envs(shims::variables_for(shims::SRUN)?);
    } else if !launcher::of(&own.launcher).is_local() {
        program.envs(shims::variables_for(shims::RSH)?);
    }
    Ok(become_program(&own.node, program))
}

/// Becomes an `mpirun` that starts its helpers through the pool's launchers.
pub fn start_mpi(argv: &[OsString]) -> Result<u8> {
    let (name, args) = argv.split_first().context("no command is given")?;
    let mut program = Process::new(name);
    program.args(args).envs(shims::variables_for(shims::RSH)?);
    Ok(become_program(&machine::hostname(), program))
}

fn program(node: &str, cwd: &OsStr, argv: &[OsString]) -> Result<Process> {
    env::set_current_dir(cwd)
        .map_err(|error| anyhow!("{node}: cannot enter the directory {:?}: {error}", Path::new(cwd)))?;
    let (name, args) = argv.split_first().context("no command is given")?;
    let mut program = Process::new(name);
    program.args(args).env("PWD", cwd);
    Ok(program)
}

fn become_program(node: &str, mut program: Process) -> u8 {
    let error = program.exec();
    terminal::note(format_args!("{node}: cannot run {:?}: {error}", program.get_program()));
    NotStarted::by(&error).0
}
