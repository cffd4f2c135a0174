//! One round of making a target match the mount: directories first, then files in the order that they were changed,
//! then removals, then directories' modes and times.
//!
//! Every step on the target can be repeated if its record is lost, and no step that depends on it is taken before that
//! record is safe. A file that is wanted elsewhere is never overwritten or removed; if its name is needed, it is parked
//! under a hidden one. A removal waits for the files that were closed before it, since they may be what has become of
//! its bytes.

mod adoption;
mod catch_up;
mod commit;
mod directories;
mod files;
mod leftovers;
mod moves;
mod removals;
mod resting;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ifs_proto::control::Unsaved;
use ifs_proto::{Attachment, Error, InodeId, Nanos, OriginUpdate, Place, Result, SavedState, SharedInode, Stamp};
use serde::{Deserialize, Serialize};

use super::collect::{Collected, Collector};
use super::records::update_all;
use super::restless::Resting;
use super::target::Expected;
use super::writer::Writer;
use crate::attach::global::{Global, GlobalPath};
use crate::attach::links::{Links, SavedForm};
use crate::attach::source::Source;
use crate::namespace::Namespace;

/// How many directories or removals a round works on at once.
const AT_ONCE: usize = 64;

/// What a round saves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// What is closed and has been at rest for a while.
    Rested,
    /// What is closed and does not change while the round looks at it.
    Still,
    Closed,
    /// Open files too, to make room in the pool. A new one gets a hidden name until it is closed.
    ForRoom,
    All,
}

impl Scope {
    /// Whether what changes during the round is left for later, since it may depend on changes that the round has not seen.
    fn is_background(self) -> bool {
        matches!(self, Self::Rested | Self::Still)
    }
}

/// The layers that a round works through.
pub struct Tools {
    pub namespace: Arc<Namespace>,
    pub global: Arc<Global>,
    pub source: Arc<Source>,
    pub links: Arc<Links>,
    pub collector: Arc<Collector>,
    pub writer: Arc<Writer>,
    /// The background leaves an inode alone until it has been at rest this long.
    pub delay: Duration,
}

#[derive(Default)]
pub struct Report {
    pub failed: BTreeMap<InodeId, Unsaved>,
    /// What the user should know although nothing is missing.
    pub notes: Vec<Unsaved>,
    /// Inodes that this round has left unsaved in a way that the next can mend.
    pub again: Vec<InodeId>,
    /// When the first of the inodes that it has left to rest was last changed.
    pub resting_since: Option<Nanos>,
    /// The files among them.
    pub resting: Vec<Resting>,
    /// The links into the pool that it has saved, each with a sum of what stands for it on the target.
    pub links: Vec<(InodeId, u64)>,
    pub saved_files: u64,
    pub target_full: bool,
}

struct Item {
    inode: SharedInode,
    attachment: Attachment,
    names: Vec<Place>,
    saved: SavedState,
    /// It has no name left, and some node still has it open.
    is_open: bool,
    /// Seen by the first pass, and so before everything that it displaces was collected.
    is_early: bool,
    /// The round leaves it for later, unless it is in the way.
    waits: bool,
    form: Option<SavedForm>,
}

impl Item {
    /// Whether the target is to have it.
    fn is_shown(&self) -> bool {
        !self.names.is_empty() || self.inode.is_attachment_root()
    }

    fn stale(&self) -> Vec<Place> {
        self.saved.names.iter().filter(|name| self.names.binary_search(name).is_err()).cloned().collect()
    }

    fn missing(&self) -> Vec<Place> {
        self.names.iter().filter(|name| self.saved.names.binary_search(name).is_err()).cloned().collect()
    }

    fn needs_bytes(&self) -> bool {
        self.saved.names.is_empty() || self.saved.version != self.inode.version
    }

    /// Whether its bytes must be brought into the pool before its last name on the target goes.
    fn needs_rescue(&self) -> bool {
        self.saved.names.len() == 1 && (self.inode.links > 0 || self.is_open)
    }

    fn expected(&self) -> Expected {
        let next_mtime = (self.saved.version == self.inode.version).then_some(self.inode.mtime);
        Expected { stamp: self.saved.stamp, is_dir: self.inode.is_dir(), next_mtime }
    }
}

/// A directory in which the round has work.
#[derive(Clone, Copy, Default)]
struct Visited {
    /// As the target had it before that work.
    before: Option<Stamp>,
    /// The round has made it, or was about to and found it there.
    is_new: bool,
    is_reused: bool,
    /// Its entries on the target have been changed.
    is_touched: bool,
}

pub struct Round<'a> {
    tools: &'a Arc<Tools>,
    root: InodeId,
    scope: Scope,
    /// Time is short, so small files go first.
    hurries: bool,
    /// In a flush, the inodes that its last round left unsaved.
    owed: &'a BTreeSet<InodeId>,
    /// All that was changed before this has been collected, and has been at rest for long enough.
    horizon: Nanos,
    /// When the oldest bytes were written that this round has left unsaved.
    unsaved_since: Nanos,
    interruptions: u64,
    items: BTreeMap<InodeId, Item>,
    /// Which item the target has under each name.
    occupants: BTreeMap<Place, InodeId>,
    visited: BTreeMap<InodeId, Visited>,
    /// The items that have found a directory under one of their names.
    obstructed: BTreeSet<InodeId>,
    report: Report,
}

impl<'a> Round<'a> {
    pub async fn run(
        tools: &'a Arc<Tools>,
        root: InodeId,
        scope: Scope,
        hurries: bool,
        owed: &'a BTreeSet<InodeId>,
    ) -> Result<Report> {
        let mut round = Self {
            tools,
            root,
            scope,
            hurries,
            owed,
            horizon: 0,
            unsaved_since: Nanos::MAX,
            interruptions: tools.writer.interruptions.get(),
            items: BTreeMap::new(),
            occupants: BTreeMap::new(),
            visited: BTreeMap::new(),
            obstructed: BTreeSet::new(),
            report: Report::default(),
        };
        round.collect().await?;
        let (unadopted, mut failures) = (round.chosen(|item| adoption::is_unadopted(&item.inode)), BTreeMap::new());
        if !unadopted.is_empty() {
            // What they hold must take its turn among the other changes.
            failures = tools.adopt_below(unadopted.into_iter().collect()).await;
            round.collect().await?;
        }
        round.choose_files().await;
        round.choose_the_rest(failures).await;
        if round.items.values().any(|item| !item.waits) {
            match round.check_target().await {
                Ok(()) => round.reconcile().await?,
                Err(error) => round.fail_all(round.chosen(|_| true).into_iter().map(|id| (id, error.clone()))).await,
            }
        }
        Ok(round.report)
    }

    async fn collect(&mut self) -> Result<()> {
        let rest = if self.scope == Scope::Rested { self.tools.delay } else { Duration::ZERO };
        self.horizon = self.tools.namespace.cluster.net.clock.now().saturating_sub_unsigned(rest.as_nanos() as u64);
        (self.items, self.occupants) = Default::default();
        for displaced in [false, true] {
            for collected in self.tools.collector.collect(self.root, displaced).await? {
                self.add(collected, !displaced);
            }
        }
        let maybe_open = self.chosen(|item| item.is_open);
        let open: BTreeSet<_> = self.tools.collector.find_open(maybe_open).await?.into_iter().collect();
        self.items.iter_mut().for_each(|(id, item)| item.is_open = open.contains(id));
        Ok(())
    }

    fn add(&mut self, Collected { id, inode, in_use }: Collected, is_early: bool) {
        let Some(origin) = inode.origin() else { return };
        let (attachment, names, saved) = (origin.attachment, origin.names.clone(), origin.saved.clone());
        let is_early = is_early || self.items.get(&id).is_some_and(|first| first.names == names);
        let is_open = in_use && inode.links == 0 && inode.layout().is_ok();
        self.occupants.extend(saved.names.iter().map(|name| (name.clone(), id)));
        self.items.insert(id, Item { inode, attachment, names, saved, is_open, is_early, waits: false, form: None });
    }

    async fn check_target(&self) -> Result<()> {
        let (root, path) = (self.tools.namespace.inode(self.root).await?, self.dir_path(self.root).await?);
        let look = move || path.look_for(|found| found.is_some_and(|found| found.is_dir()));
        match self.on_target(root.attachment().ok_or(Error::Stale)?, look).await? {
            Some(found) if found.is_dir() => Ok(()),
            found => Err(Error::Os(if found.is_some() { libc::ENOTDIR } else { libc::ENOENT })),
        }
    }

    async fn reconcile(&mut self) -> Result<()> {
        // NFS keeps a removed file under a hidden name for as long as this node has it open.
        self.tools.source.close_files(true).await;
        self.catch_up().await?;
        self.open_directories().await?;
        self.place_directories().await;
        self.place_files().await;
        self.displace_scratch().await;
        self.remove().await;
        self.finish_directories().await
    }

    /// Whether the round knows of every change that came before the inode's.
    fn is_settled(&self, id: InodeId) -> bool {
        self.items[&id].inode.ctime <= self.horizon || self.owed.contains(&id)
    }

    /// Leaves the inode to a later round.
    fn postpone(&self) -> Result<()> {
        if self.scope == Scope::All { Err(Error::Conflict) } else { Ok(()) }
    }

    /// In the order that they were changed.
    fn chosen(&self, wanted: impl Fn(&Item) -> bool) -> Vec<InodeId> {
        let mut chosen: Vec<_> =
            self.items.iter().filter(|item| wanted(item.1)).map(|(&id, item)| (item.inode.ctime, id)).collect();
        chosen.sort_unstable();
        chosen.into_iter().map(|chosen| chosen.1).collect()
    }

    async fn fail(&mut self, id: InodeId, error: &Error) {
        if matches!(error, Error::Os(libc::EISDIR | libc::ENOTEMPTY | libc::EEXIST)) {
            self.obstructed.insert(id);
        }
        let cause = match error {
            // The file has been removed since it was collected.
            Error::Stale => return,
            Error::Conflict => super::KEEPS_CHANGING.into(),
            Error::Interrupted => super::OUT_OF_TIME.into(),
            error => error.to_string(),
        };
        let failure = self.line(id, cause).await;
        self.report.failed.entry(id).or_insert(failure);
    }

    async fn fail_all(&mut self, failures: impl IntoIterator<Item = (InodeId, Error)>) {
        for (id, error) in failures {
            self.fail(id, &error).await;
        }
    }

    async fn note(&mut self, id: InodeId, texts: impl IntoIterator<Item = String>) {
        for text in texts {
            let note = Unsaved { is_note: true, ..self.line(id, text).await };
            self.report.notes.push(note);
        }
    }

    async fn line(&self, id: InodeId, cause: String) -> Unsaved {
        let item = &self.items[&id];
        let scratch_names = item.inode.origin().into_iter().flat_map(|origin| &origin.scratch_names);
        let place = item.names.iter().chain(&item.saved.names).chain(scratch_names).next();
        self.tools.line(self.root, place, cause).await
    }

    async fn on_target<T: Send + 'static>(
        &self,
        attachment: Attachment,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.tools.check_in_charge(self.root).await?;
        self.tools.global.run(attachment, work).await
    }

    /// Where the target has the directory now. `Conflict` if it has not got it yet.
    async fn dir_path(&self, dir: InodeId) -> Result<GlobalPath> {
        match self.tools.global.locate_id(dir).await {
            Err(Error::SourceChanged | Error::Stale) => Err(Error::Conflict),
            Ok(located) if located.is_scratch() => Err(Error::Conflict),
            located => Ok(located?.path),
        }
    }

    async fn path(&self, place: &Place) -> Result<GlobalPath> {
        Ok(self.dir_path(place.dir).await?.join(&place.name))
    }

    fn touch(&mut self, dir: InodeId) {
        self.visited.entry(dir).or_default().is_touched = true;
    }

    /// Takes in what the target now has of the inode, and gives the update that puts that on record.
    fn progress(&mut self, id: InodeId, change: impl FnOnce(&mut SavedState)) -> (InodeId, OriginUpdate) {
        let item = self.items.get_mut(&id).expect("a round works only on its items");
        let before = item.saved.names.clone();
        change(&mut item.saved);
        item.saved.names.sort();
        let (attachment, mut state) = (item.attachment, item.saved.clone());
        let gone: Vec<_> = before.iter().filter(|name| state.names.binary_search(name).is_err()).cloned().collect();
        state.names.retain(|name| before.binary_search(name).is_err());
        for name in &gone {
            self.touch(name.dir);
            if self.occupants.get(name) == Some(&id) {
                self.occupants.remove(name);
            }
        }
        for name in &state.names {
            self.touch(name.dir);
            self.occupants.insert(name.clone(), id);
        }
        (id, OriginUpdate::Saved { attachment, gone, state })
    }

    fn progress_without(&mut self, id: InodeId, place: &Place) -> (InodeId, OriginUpdate) {
        self.progress(id, |saved| saved.names.retain(|name| name != place))
    }

    async fn record(&mut self, id: InodeId, change: impl FnOnce(&mut SavedState)) -> Result<()> {
        let update = self.progress(id, change);
        self.record_all(vec![update]).await.pop().map_or(Ok(()), |failure| Err(failure.1))
    }

    /// Returns the failures.
    async fn record_all(&self, updates: Vec<(InodeId, OriginUpdate)>) -> Vec<(InodeId, Error)> {
        let ids: Vec<_> = updates.iter().map(|update| update.0).collect();
        let outcomes = update_all(&self.tools.namespace, updates).await;
        ids.into_iter().zip(outcomes).filter_map(|(id, outcome)| Some((id, outcome.err()?))).collect()
    }

    async fn forget_name(&mut self, id: Option<InodeId>, place: &Place) -> Result<()> {
        let Some(id) = id else { return Ok(()) };
        self.record(id, |saved| saved.names.retain(|name| name != place)).await
    }

    /// What the target has in the directory, of the round's items.
    fn saved_children(&self, dir: InodeId) -> impl Iterator<Item = (&Place, &InodeId)> {
        self.occupants.range(Place { dir, name: Box::default() }..).take_while(move |(place, _)| place.dir == dir)
    }
}

impl Tools {
    /// Another node may have taken the attachment over.
    async fn check_in_charge(&self, root: InodeId) -> Result<()> {
        let cluster = &self.namespace.cluster;
        cluster.wait_for_lease().await?;
        if cluster.routing().serves(root.slot()) { Ok(()) } else { Err(Error::NotMine) }
    }

    /// A line for the user about a name, or else about the attached folder itself.
    pub async fn line(&self, root: InodeId, place: Option<&Place>, cause: String) -> Unsaved {
        let wanted = match place {
            Some(place) => self.global.wanted_path(place).await.ok(),
            None => None,
        };
        let path = match wanted {
            Some(path) => path,
            None => self.global.locate_id(root).await.map(|root| root.path.plain().into()).unwrap_or_default(),
        };
        Unsaved { path: path.into(), cause, is_note: false }
    }
}
