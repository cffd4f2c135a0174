//! One node's share of a save, as the owner of records: its part of the cut, and finding each segment a place.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::limits::SEGMENT_BYTES;
use ifs_proto::{
    Backing, Body, Change, Epoch, Error, Inode, InodeId, Layout, NodeId, OriginUpdate, Packed, Result, Routing,
    Segment, SegmentId, SharedInode, Step, StoreId, Update,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Semaphore;

use super::stored::{Kind, PackWriter, RecordWriter, Tag, packed_len};
use super::{Checkpoints, PackSegments, ToPack, Written};
use crate::runtime::clock::sleep;
use crate::slots::State;

/// How long changes and frees stay held back if the leader of the save dies.
const CHANGES_HELD: Duration = Duration::from_secs(10);
pub const FREES_HELD: Duration = Duration::from_secs(20);
const BATCH_BYTES: u64 = 32 << 20;
const BATCH_SEGMENTS: usize = 4096;
/// Batches that one owner has under way, and that one holder writes at a time.
const BATCHES_SENT: usize = 32;
const BATCHES_WRITTEN: usize = 4;
const UPDATE_BATCH: usize = 256;

type Places = BTreeMap<(InodeId, SegmentId), Packed>;

pub struct Share {
    pub tag: Tag,
    dir: PathBuf,
    pub pack: PackWriter,
    pub writing: Semaphore,
    snapshot: Mutex<Option<Arc<Snapshot>>>,
    /// Whether changes were held back for all of the cut, once they no longer are.
    held: Mutex<Option<bool>>,
    /// Segments that this save has packed, to be put on record after the commit.
    packed: Mutex<Places>,
}

/// The records that this node served at the cut.
struct Snapshot {
    routing: Arc<Routing>,
    inodes: Vec<(InodeId, SharedInode)>,
    directories: Vec<Change>,
    /// For segments whose holders have died, a node with a cached copy.
    cachers: FxHashMap<(InodeId, SegmentId), NodeId>,
}

impl Snapshot {
    fn of(State { table, routing, .. }: &State) -> Self {
        let wanted = |id: InodeId, inode: &Inode| routing.serves(id.slot()) && (inode.links > 0 || inode.is_unsaved());
        let inodes = table.inodes.iter().filter(|(id, inode)| wanted(**id, inode));
        let inodes: Vec<_> = inodes.map(|(id, inode)| (*id, inode.clone())).collect();
        let parts = table.parts.iter().filter(|(id, _)| routing.serves(id.slot()));
        let mut directories: Vec<_> = parts.map(|(id, part)| Change::Part(*id, Some(*part))).collect();
        for (part, names) in table.entries.iter().filter(|(id, _)| routing.serves(id.slot())) {
            directories.extend(names.iter().map(|(name, entry)| Change::Entry(*part, name.clone(), Some(*entry))));
        }
        let mut cachers = FxHashMap::default();
        for (id, inode) in &inodes {
            for segment in to_pack(inode).iter().filter(|segment| holder(segment, routing).is_none()) {
                let mut copies = table.cached_of(*id).filter(|copy| copy.1.iter().any(|copy| copy.0 == segment.id));
                let cacher = copies.find_map(|copy| routing.holder(copy.0)).filter(|_| segment.backing.is_none());
                cachers.extend(cacher.map(|cacher| ((*id, segment.id), cacher.id)));
            }
        }
        Self { routing: routing.clone(), inodes, directories, cachers }
    }

    fn segments(&self) -> impl Iterator<Item = (InodeId, &SharedInode, &Segment)> {
        self.inodes.iter().flat_map(|(id, inode)| to_pack(inode).iter().map(move |segment| (*id, inode, segment)))
    }

    /// The node that has the segment, or would load it. `None` if it is lost or needs no pack.
    fn home(&self, id: InodeId, inode: &Inode, segment: &Segment) -> Option<NodeId> {
        let routing = &self.routing;
        match segment.backing.as_deref() {
            Some(Backing::Inline(_)) => None,
            Some(Backing::Source) => needs_source_packed(inode).then_some(routing.me),
            Some(Backing::Pack(packed)) => {
                holder(segment, routing).or_else(|| routing.pick(packed.home.0.into()).map(|heir| heir.id))
            }
            None => holder(segment, routing).or_else(|| self.cachers.get(&(id, segment.id)).copied()),
        }
    }
}

fn holder(segment: &Segment, routing: &Routing) -> Option<NodeId> {
    segment.holders.iter().find_map(|&store| routing.holder(store)).map(|member| member.id)
}

/// Whether an attached folder has the file as it is, under the name that it will keep.
fn is_at_source(inode: &Inode) -> bool {
    inode.is_data_saved() && !inode.is_unsaved()
}

/// Whether the checkpoint copies what the file still reads from an attached folder: if write-back is about to rename
/// that, or is to change it and the copy costs little.
fn needs_source_packed(inode: &Inode) -> bool {
    let is_moving = inode.origin().is_some_and(|origin| origin.names != origin.saved.names);
    inode.is_unsaved() && (is_moving || inode.size <= SEGMENT_BYTES)
}

/// The segments that the checkpoint must account for.
fn to_pack(inode: &Inode) -> &[Segment] {
    inode.layout().ok().filter(|_| inode.links > 0 && !is_at_source(inode)).map_or(&[], |layout| &layout.segments)
}

/// The segment's place and the name of its pack, if that is in `dir`.
fn pack_in<'a>(dir: &Path, segment: &'a Segment) -> Option<(&'a Packed, &'a str)> {
    let Some(Backing::Pack(packed)) = segment.backing.as_deref() else { return None };
    let path = Path::new(&*packed.file);
    Some((packed, path.file_name().filter(|_| path.parent() == Some(dir))?.to_str()?))
}

impl Checkpoints {
    /// A share is void once it has been replaced, or frees have resumed.
    pub(super) fn share(&self, tag: Tag) -> Result<Arc<Share>> {
        let share = self.share.lock().clone().filter(|share| share.tag == tag);
        share.filter(|_| self.transfer.frees_paused.is_on()).ok_or(Error::Conflict)
    }

    pub(super) async fn freeze(self: Arc<Self>, tag: Tag, dir: PathBuf) -> Result<()> {
        let pack = PackWriter::new(&dir.join(tag.name(self.cluster.me().0, Kind::Pack)));
        let (writing, (snapshot, held, packed)) = (Semaphore::new(BATCHES_WRITTEN), Default::default());
        {
            let mut share = self.share.lock();
            if share.as_ref().is_none_or(|share| share.tag != tag) {
                *share = Some(Arc::new(Share { tag, dir, pack, writing, snapshot, held, packed }));
                self.namespace.owner.changes_paused.set(CHANGES_HELD);
                self.transfer.frees_paused.set(FREES_HELD);
            }
        }
        let this = self.clone();
        self.cluster.runtime.jobs.spawn("checkpoint.hold_frees", async move {
            while this.share(tag).is_ok() {
                sleep(FREES_HELD / 10).await;
            }
            this.drop_share(tag);
        });
        self.namespace.owner.wait_for_intents().await
    }

    pub(super) async fn cut(&self, tag: Tag, since: Epoch) -> Result<()> {
        // All changes across nodes have been decided by now, but this node may not have been told.
        self.namespace.owner.wait_for_intents().await?;
        self.cluster.wait_for_lease().await?;
        let (share, state) = (self.share(tag)?, self.namespace.slots.lock());
        if state.routing.view.since != since {
            return Err(Error::Conflict);
        }
        share.snapshot.lock().get_or_insert_with(|| Arc::new(Snapshot::of(&state)));
        Ok(())
    }

    pub(super) fn thaw(&self, tag: Tag) -> Result<BTreeMap<String, u64>> {
        let (share, paused) = (self.share(tag)?, &self.namespace.owner.changes_paused);
        let held = *share.held.lock().get_or_insert_with(|| paused.is_on());
        paused.set(Duration::ZERO);
        let snapshot = share.snapshot.lock().clone().filter(|_| held).ok_or(Error::Conflict)?;
        let mut needed: BTreeMap<&str, u64> = BTreeMap::new();
        for (_, _, segment) in snapshot.segments() {
            if let Some((_, name)) = pack_in(&share.dir, segment) {
                *needed.entry(name).or_default() += packed_len(segment.len);
            }
        }
        Ok(needed.into_iter().map(|(name, bytes)| (name.into(), bytes)).collect())
    }

    pub(super) fn keep_share(&self, tag: Tag) -> Result<()> {
        self.share(tag).map(|_| self.transfer.frees_paused.set(FREES_HELD))
    }

    pub(super) fn drop_share(&self, tag: Tag) {
        let mut share = self.share.lock();
        let dropped = share.take_if(|share| share.tag == tag);
        if dropped.is_some() {
            self.namespace.owner.changes_paused.set(Duration::ZERO);
            self.transfer.frees_paused.set(Duration::ZERO);
        }
    }

    pub(super) async fn write_share(self: Arc<Self>, tag: Tag, reused: BTreeSet<String>) -> Result<Written> {
        let share = self.share(tag)?;
        let snapshot = share.snapshot.lock().clone().ok_or(Error::Conflict)?;
        let sends = batches(&snapshot, &share.dir, &reused, self.cluster.runtime.random()).into_iter().map(
            |(node, segments)| {
                let (cluster, request) = (self.cluster.clone(), PackSegments { tag, segments });
                async move {
                    let places = match cluster.call(node, &request).await {
                        Err(error) if error != Error::Conflict && node != cluster.me() => {
                            Err(cluster.with_node_name(node, error))
                        }
                        outcome => outcome,
                    };
                    let keys = request.segments.into_iter().map(|item| (item.inode, item.segment.id));
                    Ok::<_, Error>(keys.zip(places?).filter_map(|(key, place)| Some((key, place?))).collect::<Vec<_>>())
                }
            },
        );
        let sends: Vec<_> = sends.collect();
        let places = stream::iter(sends).buffer_unordered(BATCHES_SENT).try_concat().await?.into_iter().collect();
        // A request that is sent again must not meet its own file.
        let (this, name) = (self.clone(), tag.name(self.cluster.runtime.random().u32(..), Kind::Records));
        self.on_global(move || {
            let path = share.dir.join(&name);
            this.write_records(&share, &snapshot, &reused, places, name).with_context(|| format!("{path:?}"))
        })
        .await
    }

    fn write_records(
        &self,
        share: &Share,
        snapshot: &Snapshot,
        reused: &BTreeSet<String>,
        mut places: Places,
        name: String,
    ) -> anyhow::Result<Written> {
        // Homes count the nodes in the order of `Routing::pick`, then those that are leaving.
        let routing = &snapshot.routing;
        let leaving = routing.view.live().map(|member| member.id).filter(|id| routing.up.binary_search(id).is_err());
        let homes: FxHashMap<_, _> = routing.up.iter().copied().chain(leaving).zip(0..).collect();
        let mut out = RecordWriter::create(&share.dir, name)?;
        let (mut files, mut lost_files, mut home_bytes) = (0, 0, BTreeMap::new());
        for (id, live) in &snapshot.inodes {
            let mut inode = Inode::clone(live);
            match &mut inode.body {
                // Only its removal from an attached folder is left to do.
                Body::File(layout) if live.links == 0 => *layout = Layout::default(),
                Body::File(layout) if is_at_source(live) => {
                    *layout = Layout::at_source(self.transfer.new_segment(), live.size, layout.data_ranges());
                }
                Body::File(layout) => {
                    for segment in &mut layout.segments {
                        let Some(node) = snapshot.home(*id, live, segment) else { continue };
                        let (key, home) = ((*id, segment.id), StoreId(homes[&node]));
                        places.entry(key).and_modify(|place| place.home = home);
                        let earlier = pack_in(&share.dir, segment).filter(|pack| reused.contains(pack.1));
                        let place = earlier.map(|pack| Packed { home, ..pack.0.clone() });
                        let place = place.or_else(|| places.get(&key).cloned());
                        *home_bytes.entry(home.0).or_default() += place.as_ref().map_or(0, |_| segment.len);
                        if segment.is_source() {
                            // The live inode goes on reading its source.
                            places.remove(&key);
                        }
                        if place.is_some() || !segment.is_source() {
                            segment.backing = place.map(|place| Box::new(Backing::Pack(place)));
                        }
                    }
                }
                _ => {}
            }
            files += u64::from(live.links > 0 && !live.is_dir());
            lost_files += u64::from(to_pack(&inode).iter().any(|segment| segment.backing.is_none()));
            out.push(&Change::Inode(*id, Some(SharedInode::new(inode))))?;
        }
        snapshot.directories.iter().try_for_each(|record| out.push(record))?;
        self.history.entries_to_save(routing.clone()).try_for_each(|entry| out.push_history(entry?))?;
        *share.packed.lock() = places;
        Ok(Written { records: out.finish()?, files, lost_files, home_bytes })
    }

    pub(super) async fn record_packs(&self, tag: Tag) -> Result<()> {
        let share = self.share(tag)?;
        share.snapshot.lock().take();
        let places: Vec<_> = std::mem::take(&mut *share.packed.lock()).into_iter().collect();
        let by_inode: Vec<_> = places.chunk_by(|a, b| a.0.0 == b.0.0).collect();
        for batch in by_inode.chunks(UPDATE_BATCH) {
            let step = |places: &&[((InodeId, SegmentId), Packed)]| {
                let packed = places.iter().map(|(key, place)| (key.1, place.clone())).collect();
                Step::Update(places[0].0.0, Update::Packed(packed))
            };
            let steps: Vec<_> = batch.iter().map(step).collect();
            match self.namespace.transact(steps.clone()).await {
                // Some of the files have been removed since the cut.
                Err(Error::Stale) => {
                    for step in steps {
                        match self.namespace.transact(vec![step]).await {
                            Ok(_) | Err(Error::Stale) => {}
                            Err(error) => return Err(error),
                        }
                    }
                }
                outcome => drop(outcome?),
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    pub(super) async fn packs_in_use(&self, dir: PathBuf, kept: BTreeSet<String>) -> Result<BTreeSet<String>> {
        let others = |inode: &Inode| -> Vec<String> {
            let segments = inode.layout().map_or(&[][..], |layout| &layout.segments);
            let names = segments.iter().filter_map(|segment| Some(pack_in(&dir, segment)?.1));
            names.filter(|name| !kept.contains(*name)).map(String::from).collect()
        };
        let mut in_use = BTreeSet::new();
        for (id, inode) in self.transfer.scan(|inode, _| !others(inode).is_empty()).await {
            // An output that has been written back since it was packed would otherwise keep its pack for good.
            let demote = Update::Origin(OriginUpdate::Demote(self.transfer.new_segment()));
            if !is_at_source(&inode) || self.namespace.update(id, demote).await.is_err() {
                in_use.extend(others(&inode));
            }
        }
        self.namespace.slots.wait_for_backup().await.map(|()| in_use)
    }
}

/// The segments that need packing, each with the node to do it. Nodes take turns, so that all write at once.
fn batches(
    snapshot: &Snapshot,
    dir: &Path,
    reused: &BTreeSet<String>,
    mut random: fastrand::Rng,
) -> Vec<(NodeId, Vec<ToPack>)> {
    let mut by_node: FxHashMap<NodeId, (u64, Vec<Vec<ToPack>>)> = FxHashMap::default();
    for (id, inode, segment) in snapshot.segments() {
        let is_packed = pack_in(dir, segment).is_some_and(|pack| reused.contains(pack.1));
        let Some(node) = snapshot.home(id, inode, segment).filter(|_| !is_packed) else { continue };
        let item = ToPack { inode: id, segment: segment.clone(), attached: segment.is_source().then(|| inode.clone()) };
        let (bytes, batches) = by_node.entry(node).or_default();
        match batches.last_mut().filter(|batch| batch.len() < BATCH_SEGMENTS && *bytes < BATCH_BYTES) {
            Some(batch) => batch.push(item),
            None => {
                *bytes = 0;
                batches.push(vec![item]);
            }
        }
        *bytes += segment.len;
    }
    let mut all = Vec::new();
    for (node, (_, batches)) in by_node {
        all.extend(batches.into_iter().enumerate().map(|(turn, batch)| ((turn, random.u32(..)), (node, batch))));
    }
    all.sort_unstable_by_key(|batch| batch.0);
    all.into_iter().map(|batch| batch.1).collect()
}
