//! Decides for `ifs exec --once` whether a task is done, and lets equal tasks run one at a time.
//!
//! A wrong skip is a wrong result, so whatever cannot be checked counts as changed.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use ifs_proto::history::{OnceKey, Replay, replace_folder};
use ifs_proto::{Error, NodeId, Result, SlotId, rpc};
use rustc_hash::FxHashMap;

use super::record::{self, Files, Kind, Left, Sum, Version};
use super::trace::sum_of_listing;
use super::{AT_ONCE, History};
use crate::runtime::clock::{Instant, sleep};

/// A turn that is not renewed ends after this long, and one that is held is renewed this often.
const TURN_LIFE: Duration = Duration::from_secs(30);
const RENEW_EVERY: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

rpc! {
    /// Takes or renews the turn to run the task. The answer is whether the sender has it.
    TakeTurn { key: OnceKey, ticket: u64 } -> bool;
    EndTurn { key: OnceKey, ticket: u64 } -> ();
}

/// The turns whose keys this node serves. They are not handed over, since their holders soon renew them.
pub type Turns = FxHashMap<OnceKey, (NodeId, u64, Instant)>;

/// Equal tasks wait for as long as this lives.
pub struct Turn {
    history: Arc<History>,
    key: OnceKey,
    ticket: u64,
    /// Dropping it ends the job that renews the turn.
    _held: tokio::sync::oneshot::Sender<()>,
}

pub enum Verdict {
    Done(Replay),
    Run(Turn),
}

fn slot_of(key: &OnceKey) -> SlotId {
    record::slot_of(&record::done_key(key))
}

impl History {
    pub(super) fn answer_turns(self: &Arc<Self>) {
        self.cluster.on(self, |this, from, TakeTurn { key, ticket }| async move {
            this.table.check_served([slot_of(&key)].into_iter())?;
            let (routing, mut turns) = (this.cluster.routing(), this.turns.lock());
            let is_taken = turns.get(&key).is_some_and(|&(node, held, since)| {
                (node, held) != (from, ticket) && routing.view.is_live(node) && since.elapsed() < TURN_LIFE
            });
            turns.extend((!is_taken).then(|| (key, (from, ticket, Instant::now()))));
            Ok(!is_taken)
        });
        self.cluster.on(self, |this, from, EndTurn { key, ticket }| async move {
            let mut turns = this.turns.lock();
            if turns.get(&key).is_some_and(|held| (held.0, held.1) == (from, ticket)) {
                turns.remove(&key);
            }
            Ok(())
        });
    }

    /// `is_merged` says that the caller's standard output and error go to one place.
    pub async fn once(self: &Arc<Self>, key: OnceKey, is_merged: bool) -> Result<Verdict> {
        let (turn, mut pause) = (self.line_up(key), FIRST_PAUSE);
        while !self.namespace.slots.call(slot_of(&key), &TakeTurn { key, ticket: turn.0.ticket }).await? {
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        let (turn, has_turn) = turn;
        let _ = has_turn.send(());
        let can_print = |replay: &Replay| is_merged || !replay.printed.is_merged || replay.printed.pieces.is_empty();
        Ok(match self.find_done(&key).await.ok().flatten().filter(can_print) {
            Some(replay) => {
                self.transfer.stats.skipped_tasks.add(1);
                Verdict::Done(replay)
            }
            None => Verdict::Run(turn),
        })
    }

    /// Starts the job that renews the turn once it is told that it was taken, and gives it up in the end.
    fn line_up(self: &Arc<Self>, key: OnceKey) -> (Turn, tokio::sync::oneshot::Sender<()>) {
        let ((held, dropped), (has_turn, taken)) = (tokio::sync::oneshot::channel(), tokio::sync::oneshot::channel());
        let (slots, ticket) = (self.namespace.slots.clone(), self.cluster.runtime.random().u64(..));
        self.cluster.runtime.jobs.spawn("history.hold_turn", async move {
            let (is_taken, mut dropped) = (taken.await.is_ok(), dropped);
            while is_taken && crate::runtime::clock::timeout(RENEW_EVERY, &mut dropped).await.is_err() {
                let _ = slots.call(slot_of(&key), &TakeTurn { key, ticket }).await;
            }
            slots.call(slot_of(&key), &EndTurn { key, ticket }).await
        });
        (Turn { history: self.clone(), key, ticket, _held: held }, has_turn)
    }

    async fn find_done(&self, key: &OnceKey) -> Result<Option<Replay>> {
        let Some(replay) = self.blobs.get::<Replay>(record::done_key(key), Kind::Piece).await? else { return Ok(None) };
        let Some(record) = self.records(&[replay.task]).await?.pop() else { return Ok(None) };
        let files = &record.details.files;
        let (routing, mut printed) =
            (self.cluster.routing(), replay.printed.pieces.iter().map(|it| OsStr::from_bytes(&it.1)));
        let is_gone = |mount: &&OsString| routing.view.live().all(|member| member.profile.mount != **mount);
        let gone = Vec::from_iter(record.details.invocation.mounts.iter().filter(is_gone));
        // A path that it printed must still lead to the pool.
        let misleads = printed.any(|text| gone.iter().any(|mount| replace_folder(text, mount, "".as_ref()) != text));
        let is_sound = record.task.status == 0 && files.doubts.is_empty() && !misleads;
        Ok((is_sound && self.is_unchanged(files).await).then_some(replay))
    }

    async fn is_unchanged(&self, files: &Files) -> bool {
        let removed =
            BTreeSet::from_iter(files.names.iter().filter(|it| it.1 == Left::Nothing).map(|it| Path::new(&it.0)));
        let inputs =
            files.inputs.iter().filter(|input| !Path::new(&input.path).ancestors().any(|path| removed.contains(path)));
        let outputs = files.outputs.iter().filter(|output| !output.is_printed);
        let states = inputs
            .map(|input| (&input.path, Left::File(input.version, None)))
            .chain(outputs.map(|output| (&output.path, Left::File(output.version, None))))
            .chain(files.names.iter().map(|(path, left)| (path, *left)));
        let own = files.own_paths();
        let states = Vec::from_iter(states.map(|(path, left)| self.is_as_left(Path::new(path), left)));
        let listings = Vec::from_iter(files.listings.iter().map(|(dir, sum)| self.lists_as(Path::new(dir), sum, &own)));
        let holds = async |outcome: Result<bool>| outcome == Ok(true);
        stream::iter(states).buffer_unordered(AT_ONCE).all(holds).await
            && stream::iter(listings).buffer_unordered(AT_ONCE).all(holds).await
            && self.are_outputs_readable(files).await == Ok(true)
    }

    async fn is_as_left(&self, path: &Path, left: Left) -> Result<bool> {
        Ok(match (left, self.resolve(path).await?) {
            (Left::Nothing, found) => found.is_none(),
            (Left::Directory, found) => found.is_some_and(|entry| entry.is_dir()),
            (Left::File(..), None) => false,
            (Left::File(then, ctime), Some(entry)) => {
                let inode = self.vfs.published(entry.inode).await?;
                let now = Version { inode: entry.inode, number: inode.version };
                ctime.is_none_or(|ctime| ctime == inode.ctime) && (now == then || self.are_repeats(now, then).await?)
            }
        })
    }

    /// Whether both have the bytes of one output of a task, which were printed again when that was skipped.
    async fn are_repeats(&self, a: Version, b: Version) -> Result<bool> {
        let made = self.producers(vec![a, b]).await?;
        let original = |at: usize, file| made[at].first().and_then(|made| made.repeats).unwrap_or(file);
        Ok(original(0, a) == original(1, b))
    }

    async fn lists_as(&self, dir: &Path, sum: &Sum, own: &BTreeSet<&Path>) -> Result<bool> {
        let listing = self.namespace.list(self.resolve(dir).await?.ok_or(Error::NotFound)?.inode).await?;
        Ok(sum_of_listing(dir, listing.into_iter().map(|(name, entry)| (name, entry.kind)).collect(), own) == *sum)
    }

    /// A task whose output was lost with a node is not done.
    async fn are_outputs_readable(&self, files: &Files) -> Result<bool> {
        let moved =
            files.names.iter().filter_map(|(_, left)| if let Left::File(file, _) = left { Some(*file) } else { None });
        let written = files.outputs.iter().filter(|output| !output.is_printed).map(|output| output.version);
        let copies = self.namespace.locate_copies(&Vec::from_iter(written.chain(moved).map(|file| file.inode))).await?;
        let routing = self.cluster.routing();
        Ok(copies
            .iter()
            .all(|it| it.as_ref().is_some_and(|it| crate::transfer::lost_bytes(&it.0, &it.1, &routing) == 0)))
    }
}

impl Turn {
    /// Notes that the task has succeeded. The next in line then finds it done.
    pub async fn remember(self, replay: &Replay) {
        let mut entries = Vec::new();
        let blob = self.history.blobs.pack(replay, Kind::Piece, &mut entries);
        entries.push((record::done_key(&self.key), record::encode(&blob)));
        self.history.table.put(entries).await;
        self.history.table.flush().await;
    }
}
