//! Which checkpoint a pool starts from, and which of its generations.

use std::path::Path;

use anyhow::{Result, ensure};
use ifs_daemon::checkpoint::{self, Generation};

use super::Settings;
use crate::terminal;

impl Settings {
    /// Sets `restore` and `generation` to what the pool will start from, and explains any choice that may surprise.
    pub(super) fn choose_generation(&mut self) -> Result<()> {
        // A job that is submitted again must go on from its own state, not from the one that it first started with.
        let own = self.checkpoint.clone().filter(|dir| dir.join("manifest.json").exists());
        if let Some(own) = &own {
            if self.restore.as_ref().is_some_and(|first| !is_same_folder(first, own)) {
                self.generation = None;
            }
            self.restore = Some(own.clone());
        }
        let Some(dir) = &self.restore else {
            ensure!(self.generation.is_none(), "--generation is given, but --checkpoint holds no checkpoint yet");
            return Ok(());
        };
        // A folder that cannot be read is reported by the daemon that tries to restore it.
        let held = checkpoint::generations(dir).unwrap_or_default();
        let (Some(newest), Some(oldest)) = (held.first(), held.last()) else { return Ok(()) };
        if let Some(pruned) = self.generation.take_if(|wanted| own.is_some() && *wanted < oldest.number) {
            terminal::note(format_args!("generation {pruned} has been replaced by a later save of this job"));
        }
        if self.generation.is_none() && newest.lost_files > 0 {
            let whole = held.iter().find(|generation| generation.lost_files == 0);
            // Left to itself, a job would take lost files for finished work, and fail on them at every submission.
            self.generation = whole.filter(|_| own.is_some()).map(|whole| whole.number);
            terminal::note(explain(newest, whole, own.is_some()));
        }
        Ok(())
    }
}

fn explain(newest: &Generation, whole: Option<&Generation>, falls_back: bool) -> String {
    let advice = match whole {
        Some(whole) if falls_back => format!(
            "going on from generation {}, the last whole one (--generation {} takes the newer one as it is)",
            whole.number, newest.number
        ),
        Some(whole) => format!("--generation {} takes the last whole one", whole.number),
        None => "`ifs lost` lists them, and they can be rewritten or removed".into(),
    };
    format!("generation {} has {}; {advice}", newest.number, terminal::count(newest.lost_files as usize, "lost file"))
}

fn is_same_folder(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}
