//! Saving a pool's outputs and its checkpoint, and telling the user what was saved and what was not.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use ifs_client::{Client, Mount};
use ifs_proto::control::{Command, Dropped, FileCount, NodeReport, NodeStatus, Saved, Unsaved};
use serde::de::DeserializeOwned;

use crate::terminal::{self, count, size, text};

/// Paths that are named in one list. The rest are counted.
const MAX_PATHS_SHOWN: usize = 50;
/// Outputs go before the checkpoint, which then need not hold them, but a slow target delays it no longer than this.
const OUTPUTS_HEAD_START: Duration = Duration::from_secs(15);
/// How long after its time limit a flush may take to answer.
const ANSWER_TIME: Duration = Duration::from_millis(500);
const COUNTING_TIME: Duration = Duration::from_secs(10);
const STILL_IN_THE_POOL: &str = "; the data is still in the pool";

/// What to save before a pool stops.
pub struct LastSave<'a> {
    pub outputs: bool,
    pub checkpoint: Option<&'a Path>,
    pub deadline: Option<Deadline>,
    /// Whether the pool stops even if something cannot be saved.
    pub stops_anyway: bool,
}

/// When saving should be over, because SIGKILL is expected soon afterwards.
#[derive(Clone, Copy)]
pub struct Deadline {
    pub at: Instant,
    /// Whether SIGKILL is certain. If it is not, what did not fit is named at the deadline, and saving goes on.
    pub is_firm: bool,
}

impl LastSave<'_> {
    /// Gives the outputs up to half of the time, then saves the checkpoint and the rest of the outputs side by side.
    pub fn run(&self, mount: &Mount) -> Result<Option<Saved>> {
        let mut outputs = Outputs { mount, is_wanted: self.outputs, shown: HashSet::new(), unsaved: Ok(Vec::new()) };
        let mut checkpoint = self.checkpoint.map(|dir| {
            let half = self.deadline.map(|deadline| deadline.at.saturating_duration_since(Instant::now()) / 2);
            outputs.flush_until(Instant::now() + half.unwrap_or(OUTPUTS_HEAD_START));
            Call::<Saved>::start(mount, Command::Checkpoint { dir: dir.into() })
        });
        let firm_end = self.deadline.filter(|deadline| deadline.is_firm).map(|deadline| deadline.at);
        if let Some(deadline) = self.deadline {
            outputs.flush_until(deadline.at);
        }
        if firm_end.is_none() {
            let soft_end = self.deadline.map(|deadline| deadline.at);
            outputs.flush_fully(soft_end);
            if checkpoint.as_mut().is_some_and(|call| !call.ends_by(soft_end)) {
                terminal::note(
                    "the checkpoint is not saved yet; saving goes on for as long as the nodes are left alive",
                );
            }
        }
        let saved = checkpoint.map(|call| call.finish(firm_end).inspect(warn_of_lost_files)).transpose();
        let fate = match &saved {
            _ if !self.stops_anyway => STILL_IN_THE_POOL,
            Ok(Some(_)) => "; the checkpoint has them, and the next run saves them",
            _ => "",
        };
        let flushed = outputs.unsaved.and_then(|unsaved| require_none(&unsaved, fate));
        let saved = saved.context("no checkpoint was saved")?;
        flushed.map(|()| saved)
    }
}

/// The flushes of one last save. Each picks up what the one before it left.
struct Outputs<'a> {
    mount: &'a Mount,
    is_wanted: bool,
    /// The notes that the user has seen.
    shown: HashSet<(OsString, String)>,
    unsaved: Result<Vec<Unsaved>>,
}

impl Outputs<'_> {
    fn start(&self, within: Option<Duration>) -> Call<Vec<Unsaved>> {
        let within_ms = within.map(|time| time.as_millis() as u64);
        Call::start(self.mount, Command::Flush { inodes: Vec::new(), within_ms })
    }

    fn flush_until(&mut self, end: Instant) {
        if self.is_wanted {
            let mut call = self.start(Some(end.saturating_duration_since(Instant::now() + ANSWER_TIME)));
            // If there is no answer in time, an earlier list says more than the error would.
            if call.ends_by(Some(end)) || !self.unsaved.as_ref().is_ok_and(|earlier| !earlier.is_empty()) {
                self.record(call.finish(Some(end)).context("the outputs were not all saved"));
            }
        }
    }

    /// Takes as long as it needs. If that is past `warn_at`, it names what was left then.
    fn flush_fully(&mut self, warn_at: Option<Instant>) {
        if self.is_wanted {
            let mut call = self.start(None);
            if !call.ends_by(warn_at) {
                name("not saved yet: ", self.unsaved.as_deref().unwrap_or_default());
                terminal::note("saving the outputs goes on for as long as the nodes are left alive");
            }
            self.record(call.finish(None));
        }
    }

    fn record(&mut self, outcome: Result<Vec<Unsaved>>) {
        self.unsaved = outcome.map(|paths| {
            let (mut notes, unsaved): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_note);
            notes.retain(|note| self.shown.insert((note.path.clone(), note.cause.clone())));
            name("", &notes);
            unsaved
        });
    }
}

/// A command that runs on a connection and a thread of its own, so that the caller can stop waiting for it.
struct Call<T> {
    answers: Receiver<Result<T>>,
    answer: Option<Result<T>>,
}

impl<T: DeserializeOwned + Send + 'static> Call<T> {
    fn start(mount: &Mount, command: Command) -> Self {
        let (mount, (sender, answers)) = (mount.clone(), mpsc::channel());
        let call = move || call_with_progress(&mut Client::connect(mount)?, &command);
        thread::spawn(move || _ = sender.send(call()));
        Self { answers, answer: None }
    }

    /// Waits for the answer, for good if there is no `end`.
    fn ends_by(&mut self, end: Option<Instant>) -> bool {
        let wait = end.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
        self.answer = self.answer.take().or_else(|| self.answers.recv_timeout(wait).ok());
        self.answer.is_some()
    }

    fn finish(mut self, end: Option<Instant>) -> Result<T> {
        self.ends_by(end);
        self.answer.unwrap_or_else(|| Err(anyhow!("the time ran out")))
    }
}

/// Shows a bar from the first report of progress on, so that a quick call shows none.
fn call_with_progress<T: DeserializeOwned>(client: &mut Client, command: &Command) -> Result<T> {
    let mut bar = None;
    Ok(client.call_with_progress(command, |done, total| {
        let bar = bar.get_or_insert_with(|| terminal::progress_bar(total, true));
        bar.set_length(total);
        bar.set_position(done);
    })?)
}

/// Saves a checkpoint in `dir`, and warns if it is not whole.
pub fn checkpoint(client: &mut Client, dir: &Path) -> Result<Saved> {
    Ok(client.call(&Command::Checkpoint { dir: dir.into() }).inspect(warn_of_lost_files)?)
}

fn warn_of_lost_files(saved: &Saved) {
    if saved.lost_files > 0 {
        let kept = saved.last_whole_generation.map(|whole| format!("; generation {whole}, which is whole, is kept"));
        terminal::note(format_args!(
            "the checkpoint lacks lost bytes of {}; `ifs checkpoint --verify` names them{}",
            count(saved.lost_files as usize, "file"),
            kept.unwrap_or_default()
        ));
    }
}

/// Flushes the attachments at or below `inodes`, or all of them if none is given.
pub fn flush(client: &mut Client, inodes: Vec<u64>) -> Result<()> {
    require_saved(call_with_progress(client, &Command::Flush { inodes, within_ms: None })?)
}

/// Shows the notes, names the files that did not reach the global file system, and fails if there are any.
pub fn require_saved(outcome: Vec<Unsaved>) -> Result<()> {
    let (notes, unsaved): (Vec<_>, Vec<_>) = outcome.into_iter().partition(|path| path.is_note);
    name("", &notes);
    require_none(&unsaved, STILL_IN_THE_POOL)
}

fn require_none(unsaved: &[Unsaved], fate: &str) -> Result<()> {
    name("not saved: ", unsaved);
    let is_lost = |path: &Unsaved| path.cause.contains(&ifs_proto::Error::Lost.to_string());
    let fate = if unsaved.iter().any(is_lost) { "; bytes were lost with a node, see `ifs lost`" } else { fate };
    ensure!(unsaved.is_empty(), "{} not saved{fate}", count(unsaved.len(), "path"));
    Ok(())
}

fn name(prefix: &str, paths: &[Unsaved]) {
    for Unsaved { path, cause, .. } in paths.iter().take(MAX_PATHS_SHOWN) {
        terminal::note(format_args!("{prefix}{}: {cause}", text(path)));
    }
    if paths.len() > MAX_PATHS_SHOWN {
        terminal::note(format_args!("{prefix}and {}", count(paths.len() - MAX_PATHS_SHOWN, "more path")));
    }
}

/// Tells the user of the files that vanish with the pool. It gives up in silence if the pool cannot count them in time.
pub fn warn_of_dropped_files(mount: &Mount, deadline: Option<Deadline>) {
    let mut end = Instant::now() + COUNTING_TIME;
    if let Some(deadline) = deadline.filter(|deadline| deadline.is_firm) {
        end = end.min(deadline.at + ANSWER_TIME);
    }
    let Ok(Dropped { total, folders, scratch }) = Call::start(mount, Command::Dropped).finish(Some(end)) else {
        return;
    };
    let amount = |it: FileCount| format!("{}, {}", count(it.files as usize, "file"), size(it.bytes));
    let place = |(name, files): &(OsString, FileCount)| match name.is_empty() {
        true => format!("the top folder ({})", amount(*files)),
        false => format!("{}/ ({})", text(name), amount(*files)),
    };
    if scratch.files > 0 {
        terminal::note(format_args!("dropping scratch: {}", amount(scratch)));
    }
    if total.files > 0 {
        let places = folders.iter().map(place).collect::<Vec<_>>().join(", ");
        let mostly = if places.is_empty() { "" } else { "; most is in " };
        terminal::note(format_args!("dropping what is outside every output: {}{mostly}{places}", amount(total)));
    }
}

/// The last line of a run: what was saved, what the job read and wrote, and what the global file system was spared.
pub fn summarise(nodes: &[NodeStatus], checkpoint: Option<&Saved>) {
    let total = |field: fn(&NodeReport) -> u64| nodes.iter().flat_map(|node| &node.report).map(field).sum::<u64>();
    let (written, saved) = (total(|it| it.written_bytes), total(|it| it.global_written_bytes));
    let (local, remote) = (total(|it| it.local_read_bytes), total(|it| it.remote_read_bytes));
    let fetched = total(|it| it.global_read_bytes);
    let spared = Spared::by(&Vec::from_iter(nodes.iter().flat_map(|node| &node.report)));
    terminal::note(format_args!(
        "saved {} ({}){}; wrote {}; read {} local, {} remote, {} from the global file system, which was spared {} and {}",
        count(total(|it| it.saved_files) as usize, "file"),
        size(saved),
        checkpoint.map(|it| format!(" and checkpoint generation {}", it.generation)).unwrap_or_default(),
        size(written),
        size(local),
        size(remote),
        size(fetched),
        size(spared.bytes),
        count(spared.calls as usize, "call"),
    ));
}

/// What the global file system would have had to do without the pool, and has not.
pub struct Spared {
    pub bytes: u64,
    pub calls: u64,
}

impl Spared {
    pub fn by(reports: &[&NodeReport]) -> Self {
        let total = |field: fn(&NodeReport) -> u64| reports.iter().copied().map(field).sum::<u64>();
        let (read, saved) =
            (total(|it| it.local_read_bytes + it.remote_read_bytes), total(|it| it.global_written_bytes));
        // The reads that write-back made, and those that only passed a source's bytes on, have spared nothing.
        let read = read.saturating_sub(total(|it| it.global_read_bytes) + saved);
        let calls = total(|it| it.requests).saturating_sub(total(|it| it.global_calls));
        Self { bytes: total(|it| it.written_bytes).saturating_sub(saved) + read, calls }
    }
}
