//! The files of `srun --output`, `--error` and `--input` that differ by task or by node.
//!
//! Slurm would open those from its own daemon, which cannot see the pool. So each task opens them once it is in the view.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::processes::Process;

/// srun pads numbers to at most this width.
const MAX_WIDTH: usize = 10;

/// Each is one of srun's patterns for a file's name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StepFiles {
    pub input: Option<OsString>,
    pub output: Option<OsString>,
    pub error: Option<OsString>,
    /// No `--error` was given, so standard error goes with the output.
    pub joins_error: bool,
    pub appends: bool,
}

impl StepFiles {
    pub fn redirect(&self, program: &mut Command) -> Result<()> {
        let name = |pattern: &OsString| expand(pattern, |letter| env::var(variable_for(letter)?).ok());
        let create = |pattern: &OsString| {
            self.create(&name(pattern)).with_context(|| format!("cannot open {:?}", name(pattern)))
        };
        if let Some(name) = self.input.as_ref().map(name) {
            program.stdin(File::open(&name).with_context(|| format!("cannot open {name:?}"))?);
        }
        if let Some(file) = self.output.as_ref().map(create).transpose()? {
            if self.joins_error {
                program.stderr(file.try_clone()?);
            }
            program.stdout(file);
        }
        self.error.as_ref().map(create).transpose()?.map(|file| program.stderr(file));
        Ok(())
    }

    /// A node's tasks may share the file, so only what it held before the step began is cut away.
    fn create(&self, name: &OsStr) -> Result<File> {
        let file = File::options().append(true).create(true).mode(0o666).open(name)?;
        if !self.appends && file.metadata()?.len() > 0 {
            let step = Process::read(std::os::unix::process::parent_id()).context("the step has ended")?;
            let is_locked = file.lock().is_ok();
            if file.metadata()?.modified()? < step.start_time() {
                file.set_len(0)?;
            }
            is_locked.then(|| file.unlock()).transpose()?;
        }
        Ok(file)
    }
}

/// Whether Slurm would open the file on the tasks' nodes, and not in srun.
pub fn differs_by_task(pattern: &OsStr) -> bool {
    let differs = std::cell::Cell::new(false);
    expand(pattern, |letter| {
        differs.set(differs.get() || b"tnN".contains(&letter));
        None
    });
    differs.get()
}

fn variable_for(letter: u8) -> Option<&'static str> {
    let in_array = |name| env::var_os(name).map(|_| name);
    Some(match letter {
        b'A' => in_array("SLURM_ARRAY_JOB_ID").unwrap_or("SLURM_JOB_ID"),
        b'a' => "SLURM_ARRAY_TASK_ID",
        b'j' => "SLURM_JOB_ID",
        b'N' => "SLURMD_NODENAME",
        b'n' => "SLURM_NODEID",
        b's' => "SLURM_STEP_ID",
        b't' => "SLURM_PROCID",
        b'u' => "SLURM_JOB_USER",
        b'x' => "SLURM_JOB_NAME",
        _ => return None,
    })
}

/// Follows "filename pattern" in srun's manual. A letter that has no value stays as it is written.
fn expand(pattern: &OsStr, value_of: impl Fn(u8) -> Option<String>) -> OsString {
    let (mut rest, mut name) = (pattern.as_bytes(), Vec::new());
    if rest.contains(&b'\\') {
        return OsString::from_vec(rest.iter().copied().filter(|&byte| byte != b'\\').collect());
    }
    while let Some((&byte, after)) = rest.split_first() {
        let digits = after.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let width =
            str::from_utf8(&after[..digits]).ok().and_then(|width| width.parse().ok()).unwrap_or(0).min(MAX_WIDTH);
        let padded =
            |letter| value_of(letter).map(|it| if b"Nux".contains(&letter) { it } else { format!("{it:0>width$}") });
        let value = match after.get(digits).filter(|_| byte == b'%') {
            Some(b'%') => Some("%".into()),
            Some(b'J') => padded(b'j').zip(value_of(b's')).map(|(job, step)| format!("{job}.{step}")),
            Some(&letter) => padded(letter),
            None => None,
        };
        rest = &after[value.as_ref().map_or(0, |_| digits + 1)..];
        name.extend(value.map_or(vec![byte], String::into_bytes));
    }
    OsString::from_vec(name)
}

#[test]
fn patterns_expand_as_in_srun() {
    let value = |letter| {
        [(b't', "7"), (b'j', "12"), (b's', "0"), (b'N', "c1")].iter().find(|it| it.0 == letter).map(|it| it.1.into())
    };
    assert_eq!(expand("o-%3t.%J.%4N.%%t.%q%".as_ref(), value), "o-007.12.0.c1.%t.%q%");
    assert_eq!(["%2t", "%j", "%%t", r"\%t"].map(|it| differs_by_task(it.as_ref())), [true, false, false, false]);
}
