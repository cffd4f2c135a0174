//! The `srun` on a job's PATH. It has the real one start each task by way of [`enter`](super::enter).
//!
//! Slurm's daemon cannot enter a user's FUSE mount, so it would start the task in `/tmp`, and it knows nothing of the
//! job's view. A step that has no need of either gets to the real srun unchanged.

use std::cell::LazyCell;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command as Process;

use anyhow::{Context, Result, ensure};
use ifs_client::{Client, Mount};
use ifs_proto::control::{Command, Identity};
use rustix::fs::MemfdFlags;

use super::Entry;
use super::srun_options::{self, Setting};
use super::step_files::{StepFiles, differs_by_task};
use crate::launcher::slurm;
use crate::processes::Variable;
use crate::{machine, shims, userns};

/// Becomes the real srun. It returns only with an error.
pub fn run(words: &[OsString]) -> Result<u8> {
    let folders = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    let mut programs = folders.iter().filter(|dir| !shims::is_shim_folder(dir)).map(|dir| dir.join(shims::SRUN));
    let real = programs.find(|program| program.is_file()).context("Slurm's srun is not on PATH")?;
    let words = match Mount::find(["."], None) {
        Ok(mount) => {
            // The pool cannot see what the step does for a task, and takes this for a sign of that.
            if env::var_os(Variable::TASK_CHAIN).is_some() {
                let _ =
                    Client::connect(mount.clone()).and_then(|mut client| client.query::<Identity>(&Command::Identify));
            }
            let help = LazyCell::new(|| plugin_help(&real));
            let is_switch =
                |name: &str| help.split_whitespace().any(|word| word.split('[').next() == Some(&format!("--{name}")));
            let parts = words.split(|word| word == ":").map(|part| rewrite(&mount, part, is_switch));
            parts.collect::<Result<Vec<_>>>()?.join(&OsString::from(":"))
        }
        Err(_) => words.to_vec(),
    };
    Err(Process::new(&real).args(words).exec()).with_context(|| format!("cannot run {real:?}"))
}

fn plugin_help(srun: &Path) -> String {
    let help = Process::new(srun).arg("--help").output().map(|done| done.stdout).unwrap_or_default();
    String::from_utf8_lossy(&help).split_once("Options provided by plugins:").map_or("", |(_, rest)| rest).into()
}

/// Rewrites one component of a step, which has several if it is heterogeneous.
fn rewrite(mount: &Mount, words: &[OsString], is_plugin_switch: impl Fn(&str) -> bool) -> Result<Vec<OsString>> {
    let (mut settings, command) = srun_options::split(words, is_plugin_switch);
    let is_for_other_job = settings.iter().any(|it| it.is("", "jobid", 4) && it.value != slurm::job().map(Into::into));
    let is_own = command.get(1).is_some_and(|word| word == "internal") && machine::own_program()? == command[0];
    if command.is_empty() || is_own || is_for_other_job {
        return Ok(words.to_vec());
    }
    let here = env::current_dir().context("cannot read the current directory")?;
    let asked = take(&mut settings, ("D", "chdir", 2), "SLURM_WORKING_DIR", |_| true);
    let cwd = asked.map_or(here.clone(), |dir| here.join(dir));
    let files = take_files(&mut settings);
    let is_in_pool = |pattern: &OsString| mount.shows(&cwd.join(pattern));
    let has_files_in_pool = [&files.input, &files.output, &files.error].into_iter().flatten().any(is_in_pool);
    if !(mount.shows(&cwd) || has_files_in_pool || mount.has_binds() || userns::is_inside()) {
        return Ok(words.to_vec());
    }
    let has = |name, shortest| settings.iter().any(|it| it.is("", name, shortest));
    ensure!(!has("bcast", 5), "srun --bcast cannot be used here; put the program in the pool, which every node sees");
    let pool: Identity = Client::connect(mount.clone())?.query(&Command::Identify)?;
    let prefix = Entry { files, ..Entry::new(&pool, None, cwd.into()) }.prefix()?;
    let (start, args) = match has("multi-prog", 2) {
        true => (vec![with_prefix(command[0].as_ref(), &prefix)?.into()], &command[1..]),
        false => (prefix.to_vec(), command),
    };
    let options = settings.into_iter().flat_map(|setting| setting.words).chain(["--chdir=/".into()]);
    Ok(options.chain(start).chain(args.iter().cloned()).collect())
}

/// Takes over the files that Slurm would open on the nodes, and leaves srun those that it opens itself.
fn take_files(settings: &mut Vec<Setting>) -> StepFiles {
    const ERROR: (&str, &str, usize) = ("e", "error", 2);
    let joins_error = value_of(settings, ERROR, "SLURM_STDERRMODE").is_none();
    let mode = value_of(settings, ("", "open-mode", 2), "SLURM_OPEN_MODE");
    let mut take_over = |option: (&str, &str, usize), variable| {
        let pattern = take(settings, option, variable, differs_by_task)?;
        // The variable would otherwise give srun the pattern again.
        let usual = format!("--{}={}", option.1, if option.0 == "i" { "none" } else { "all" });
        settings.extend(srun_options::split(&[usual.into()], |_| false).0);
        Some(pattern)
    };
    StepFiles {
        input: take_over(("i", "input", 3), "SLURM_STDINMODE"),
        output: take_over(("o", "output", 2), "SLURM_STDOUTMODE"),
        error: take_over(ERROR, "SLURM_STDERRMODE"),
        joins_error,
        appends: mode
            .is_some_and(|mode| mode.as_bytes().first().is_some_and(|first| first.eq_ignore_ascii_case(&b'a'))),
    }
}

fn value_of(settings: &[Setting], (short, long, shortest): (&str, &str, usize), variable: &str) -> Option<OsString> {
    let given = settings.iter().rfind(|setting| setting.is(short, long, shortest));
    given.and_then(|setting| setting.value.clone()).or_else(|| env::var_os(variable))
}

/// Removes an option and gives its value, if it has one that is wanted.
fn take(
    settings: &mut Vec<Setting>,
    option: (&str, &str, usize),
    variable: &str,
    is_wanted: fn(&OsStr) -> bool,
) -> Option<OsString> {
    let value = value_of(settings, option, variable).filter(|value| is_wanted(value))?;
    settings.retain(|setting| !setting.is(option.0, option.1, option.2));
    Some(value)
}

/// Copies the file of `--multi-prog` with `prefix` before each program. The copy is a descriptor that srun inherits.
fn with_prefix(file: &Path, prefix: &[OsString]) -> Result<PathBuf> {
    let text = fs::read(file).with_context(|| format!("cannot read {file:?}"))?;
    let (mut copy, prefix) =
        (File::from(rustix::fs::memfd_create("multi-prog", MemfdFlags::empty())?), prefix.join(" ".as_ref()));
    let mut continues = false;
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        let words = line.trim_ascii_start();
        match words.iter().position(u8::is_ascii_whitespace).filter(|_| !continues && !words.starts_with(b"#")) {
            Some(end) => copy.write_all(&[&words[..end], b" ", prefix.as_bytes(), &words[end..]].concat())?,
            None => copy.write_all(line)?,
        }
        continues = line.trim_ascii_end().ends_with(b"\\");
    }
    Ok(format!("/proc/self/fd/{}", copy.into_raw_fd()).into())
}
