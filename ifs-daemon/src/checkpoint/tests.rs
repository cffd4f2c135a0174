//! The stored format against its fixture, and the reader against damaged and crafted checkpoints.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use ifs_proto::*;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use tempfile::{TempDir, tempdir};

use super::stored::{
    Checkpoint, Folder, Kind, Manifest, PackWriter, Record, RecordWriter, Tag, packed_len, read_records,
};
use super::{extract, verify};
use crate::history::HistoryEntry;
use crate::store::Chunk;

const FIXTURE_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/checkpoint-v1");
const FIXTURE_2: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/checkpoint-v2");
const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/checkpoint-v3");
const HISTORY_ENTRY: HistoryEntry = (Bytes::from_static(b"a key"), Bytes::from_static(b"a value"));
const TAG: Tag = Tag { generation: 1, attempt: 0xf1 };
const TIME: Nanos = 1_700_000_000_123_456_789;
const PACKED_BYTES: usize = (128 << 10) + 100;

fn id(serial: u32) -> InodeId {
    InodeId::new(SlotId(serial * 1000), NodeId(2), serial)
}

fn packed_bytes() -> Vec<u8> {
    (0..PACKED_BYTES).map(|at| (at % 251) as u8).collect()
}

/// Builds records, with each directory's counts right.
#[derive(Default)]
struct Sample(Vec<Change>);

impl Sample {
    fn inode(&mut self, id: InodeId, mode: u32, body: Body, dress: impl FnOnce(&mut Inode)) -> Entry {
        let mut inode = Inode::new(mode, 1000, 100, body, TIME);
        (inode.atime, inode.ctime, inode.mtime_set) = (-1, TIME + 1, TIME + 2);
        inode.size = inode.layout().map_or(inode.size, Layout::end);
        dress(&mut inode);
        self.0.push(Change::Inode(id, Some(SharedInode::new(inode))));
        Entry { inode: id, kind: mode & libc::S_IFMT }
    }

    fn file(&mut self, serial: u32, layout: Layout, dress: impl FnOnce(&mut Inode)) -> Entry {
        self.inode(id(serial), libc::S_IFREG | 0o4750, Body::File(layout), dress)
    }

    fn part(&mut self, serial: u32, dir: InodeId, role: Role, entries: &[(&[u8], Entry)]) -> PartId {
        let (part, subdirs) = (PartId { number: id(serial), dir }, entries.iter().filter(|named| named.1.is_dir()));
        let (count, subdirs) = (entries.len() as u64, subdirs.count() as u64);
        self.0.push(Change::Part(part, Some(Part { mtime: TIME + 3, ctime: TIME + 4, entries: count, subdirs, role })));
        self.0.extend(entries.iter().map(|&(name, entry)| Change::Entry(part, name.into(), Some(entry))));
        part
    }

    fn dir(&mut self, id: InodeId, home: Option<Home>, dress: impl FnOnce(&mut Inode)) -> Entry {
        let body = Body::Directory { parent: InodeId::ROOT, home: home.map(Box::new) };
        self.inode(id, libc::S_IFDIR | 0o755, body, dress)
    }

    fn root(mut self, entries: &[(&[u8], Entry)]) -> Vec<Change> {
        let head = self.part(99, InodeId::ROOT, Role::Whole, entries);
        self.dir(InodeId::ROOT, Some(Home { head, shards: Vec::new() }), |_| {});
        self.0
    }
}

fn backed(serial: u64, len: u64, backing: Backing) -> Layout {
    Layout::backed(SegmentId::new(NodeId(2), serial), len, backing)
}

fn inline(serial: u64, bytes: &[u8]) -> Layout {
    backed(serial, bytes.len() as u64, Backing::Inline(bytes.into()))
}

/// Every kind of record, body, backing and attribute that the format's `version` has.
fn everything(dir: &Path, version: u32) -> Vec<Change> {
    let mut sample = Sample::default();
    let packed = Packed { file: Arc::new(dir.join(TAG.name(2, Kind::Pack)).into()), offset: 0, home: StoreId(1) };
    let layout =
        backed(1, PACKED_BYTES as u64, Backing::Pack(packed)).punch(10..20).overlay(&inline(2, b"tail"), 200_000);
    let sparse = sample.file(1, layout, |inode| {
        (inode.links, inode.size, inode.version) = (2, 300_000, 7);
        let placement = Some(Placement::With("group".into()));
        inode.extra_mut().hints = Hints { replicas: Some(2), placement, tier: Some(Tier::Ssd), pin: Some(true) };
        inode.extra_mut().xattrs.insert(b"user.key"[..].into(), b"\0value"[..].into());
    });
    let mut lost = inline(3, b"gone");
    lost.segments[0].backing = None;
    let lost = sample.file(2, lost, |_| {});
    let link = sample.inode(id(3), libc::S_IFLNK | 0o777, Body::Symlink(b"../sparse"[..].into()), |_| {});
    let fifo = sample.inode(id(4), libc::S_IFIFO | 0o600, Body::Special { device: 0 }, |_| {});

    let head = sample.part(10, id(5), Role::Head, &[]);
    let low = sample.part(11, id(5), Role::Shard, &[]);
    let high = sample.part(12, id(5), Role::Shard, &[(b"link", link), (b"\xff\n", sparse)]);
    let split = sample.dir(id(5), Some(Home { head, shards: vec![(0, low), (1, high)] }), |_| {});

    let (attachment, place) =
        (Attachment { root: id(6), writable: true, device: 7 * (version - 1) }, |name: &[u8]| {
            vec![Place { dir: id(6), name: name.into() }]
        });
    let saved = |name| {
        let stamp = Some(Stamp { inode: 5, size: 9, mtime: TIME, ctime: TIME + 5 });
        SavedState { names: place(name), stamp, version: 0, size: 9, ctime: TIME + 1, other_links: 0 }
    };
    let origin =
        |origin: Origin| move |inode: &mut Inode| inode.extra_mut().origin = Some(Origin { attachment, ..origin });
    let mut at_source =
        Origin { names: place(b"saved"), saved: saved(b"saved"), imported: version > 1, ..Origin::default() };
    at_source.saved.other_links = version - 1;
    let at_source = sample.file(7, backed(4, 9, Backing::Source), origin(at_source));
    let (edits, changed) = match version {
        1 => (Edits::everything(), Changed::ALL),
        _ => (
            Edits { cut: Some(1), ranges: vec![0..3, 5..7], overwrites: true, appended_bytes: 0, in_doubt: true },
            Changed { mode: true, times: true, ..Changed::default() },
        ),
    };
    let edits = Edits { in_doubt: true, ..edits };
    let pending = Origin { names: place(b"pending"), edits, changed, ..Origin::default() };
    let pending = sample.file(8, inline(5, b"pending"), origin(pending));
    sample.file(9, Layout::default(), |inode| {
        inode.links = 0;
        origin(Origin { saved: saved(b"removed"), ..Origin::default() })(inode);
    });
    let mut entries = vec![(&b"saved"[..], at_source), (b"pending", pending)];
    if version > 1 {
        let copy = ScratchCopy { path: "work/old.tmp".into(), anchor: id(6), depth: 2, links: 1 };
        let (scratch_names, scratch_copy) = (place(b"moved.tmp"), Some(Box::new(copy)));
        let saved = SavedState { names: Vec::new(), ..saved(b"") };
        let scratch = origin(Origin { scratch_names, scratch_copy, saved, imported: true, ..Origin::default() });
        let scratch = sample.file(15, backed(6, 9, Backing::Source), scratch);
        entries.extend([(&b"removed"[..], Entry::WHITEOUT), (b"moved.tmp", scratch)]);
    }
    let head = sample.part(13, id(6), Role::Whole, &entries);
    let root = Origin {
        rules: (version > 1).then(|| Arc::new(Rules { in_place: true, scratch: vec!["work/".into(), "*.tmp".into()] })),
        root_path: Some("/nonexistent/results".into()),
        unadopted: true,
        changed: Changed::ALL,
        ..Origin::default()
    };
    let output = sample.dir(id(6), Some(Home { head, shards: Vec::new() }), origin(root));
    let input = sample.dir(id(14), None, |inode| {
        let (attachment, root_path) =
            (Attachment { root: id(14), writable: false, device: 0 }, Some("/nonexistent/data".into()));
        inode.extra_mut().origin = Some(Origin {
            attachment,
            root_path,
            unlisted: true,
            imported: true,
            changed: Changed::ALL,
            ..Origin::default()
        });
    });
    sample.root(&[
        (b"sparse", sparse),
        (b"lost", lost),
        (b"fifo", fifo),
        (b"split", split),
        (b"out", output),
        (b"in", input),
    ])
}

/// A folder with a checkpoint in `saved`.
struct Site(TempDir);

impl Site {
    fn with(records: impl FnOnce(&Path) -> Vec<Change>) -> Self {
        let site = Self(tempdir().unwrap());
        let folder = Folder::lock(&site.path("saved")).unwrap().unwrap();
        let (name, bytes) = (TAG.name(2, Kind::Pack), packed_bytes());
        let pack = PackWriter::new(&folder.dir.join(&name));
        let chunks: Vec<_> = bytes.chunks(128 << 10).map(|chunk| Chunk::new(chunk.to_vec().into())).collect();
        pack.write(pack.reserve(packed_len(bytes.len() as u64)), &chunks).unwrap();
        let mut out = RecordWriter::create(&folder.dir, TAG.name(1, Kind::Records)).unwrap();
        records(&folder.dir).iter().for_each(|record| out.push(record).unwrap());
        out.push_history(HISTORY_ENTRY).unwrap();
        let (records, packs) = (vec![out.finish().unwrap()], [(name, pack.seal().unwrap())].into());
        let home_bytes = vec![0, PACKED_BYTES as u64];
        let manifest =
            Manifest { generation: 1, time: TIME + 9, next_node: 3, home_bytes, records, packs, ..Manifest::default() };
        folder.commit(TAG, &manifest).unwrap();
        site
    }

    fn fixture() -> Self {
        Self::copy_of(FIXTURE)
    }

    fn copy_of(fixture: &str) -> Self {
        let site = Self(tempdir().unwrap());
        fs::create_dir(site.path("saved")).unwrap();
        for name in file_names() {
            fs::write(site.path("saved").join(&name), fs::read(Path::new(fixture).join(&name)).unwrap()).unwrap();
        }
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn edit(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let path = self.path("saved").join(name);
        let mut bytes = fs::read(&path).unwrap();
        change(&mut bytes);
        fs::write(path, bytes).unwrap();
    }

    /// Changes the manifest as someone would who knows the format.
    fn forge(&self, change: impl FnOnce(&mut Manifest)) {
        let mut manifest = Checkpoint::read(&self.path("saved")).unwrap().manifest;
        change(&mut manifest);
        fs::write(self.path("saved/manifest.json"), manifest.encode().unwrap()).unwrap();
    }

    /// Extracts, and checks that nothing has appeared beside the target.
    fn extract(&self) -> anyhow::Result<super::Report> {
        let outcome = extract(&self.path("saved"), None, &self.path("target"));
        let mut names = fs::read_dir(self.0.path()).unwrap().map(|entry| entry.unwrap().file_name());
        assert!(names.all(|name| name == "saved" || name == "target"));
        outcome
    }

    /// Why `verify` finds fault with the checkpoint, if it does.
    fn complaint(&self) -> Option<String> {
        match verify(&self.path("saved"), None) {
            Ok(report) => report.failed.into_iter().next().map(|failed| failed.1),
            Err(error) => Some(format!("{error:#}")),
        }
    }

    fn assert_refused(&self, cause: &str) {
        let complaint = self.complaint().unwrap_or_default();
        assert!(complaint.contains(cause), "{complaint:?} lacks {cause:?}");
        assert!(self.extract().is_err() && !self.path("target").exists());
    }
}

fn file_names() -> [String; 3] {
    ["manifest.json".into(), TAG.name(1, Kind::Records), TAG.name(2, Kind::Pack)]
}

fn sparse_bytes() -> Vec<u8> {
    let mut bytes = packed_bytes();
    bytes[10..20].fill(0);
    bytes.resize(300_000, 0);
    bytes[200_000..200_004].copy_from_slice(b"tail");
    bytes
}

#[test]
fn each_version_of_the_fixture_is_read_as_it_was_written() {
    for (fixture, version) in [(FIXTURE_1, 1), (FIXTURE_2, 2), (FIXTURE, 3)] {
        let (checkpoint, mut records) = (Checkpoint::open(Path::new(fixture)).unwrap(), Vec::new());
        read_records(&checkpoint, &checkpoint.manifest.records[0], |record| {
            records.push(record);
            Ok(())
        })
        .unwrap();
        let changes = everything(&checkpoint.dir, version.min(2)).into_iter().map(Record::Change);
        assert_eq!(records, Vec::from_iter(changes.chain((version > 2).then_some(Record::History(HISTORY_ENTRY)))));
    }
}

#[test]
fn what_is_written_is_version_3() {
    let site = Site::with(|dir| everything(dir, 2));
    let same =
        |name: &String| fs::read(site.path("saved").join(name)).ok() == fs::read(Path::new(FIXTURE).join(name)).ok();
    let same = file_names().iter().all(same);
    assert!(same, "{:?} differs from the fixture", site.0.keep().join("saved"));
}

#[test]
fn the_fixtures_extract_to_plain_files() {
    [FIXTURE_1, FIXTURE_2, FIXTURE].map(Site::copy_of).iter().for_each(extracts_to_plain_files);
}

fn extracts_to_plain_files(site: &Site) {
    let (report, info) = (site.extract().unwrap(), |name: &str| site.path("target").join(name).symlink_metadata());
    assert_eq!((report.files, &report.failed[..], &report.lost[..]), (4, &[][..], &[PathBuf::from("lost")][..]));
    assert_eq!(report.attached.len(), 2);
    assert_eq!(fs::read(site.path("target/split/link")).unwrap(), sparse_bytes());
    assert_eq!(fs::read(site.path("target/out/pending")).unwrap(), b"pending");
    let sparse = info("sparse").unwrap();
    assert_eq!((sparse.nlink(), sparse.mode() & 0o7777, sparse.mtime_nsec()), (2, 0o750, 123_456_789));
    assert_eq!(info("split").unwrap().mtime_nsec(), 123_456_792);
    assert!(info("fifo").unwrap().file_type().is_fifo() && info("lost").is_err() && info("out/saved").is_err());
    assert!(format!("{:#}", site.extract().unwrap_err()).contains("is not empty"));
}

#[test]
fn names_cannot_lead_out_of_the_target() {
    for name in [&b"../escaped"[..], b"/escaped", b"..", b".", b"", b"a/b", b"a\0b"] {
        let site = Site::with(|_| {
            let mut sample = Sample::default();
            let file = sample.file(1, inline(1, b"x"), |_| {});
            sample.root(&[(name, file)])
        });
        site.assert_refused("is no file name");
    }
}

#[test]
fn scratch_cannot_be_read_from_outside_its_folder() {
    for path in ["../secret", "/secret", "a//b", ""] {
        let site = Site::with(|_| {
            let (mut sample, copy) =
                (Sample::default(), ScratchCopy { path: path.into(), anchor: id(6), depth: 1, links: 1 });
            let attachment = Attachment { root: id(6), writable: true, device: 0 };
            let origin = Origin { attachment, scratch_copy: Some(Box::new(copy)), ..Origin::default() };
            let file = sample.file(1, inline(1, b"x"), |inode| inode.extra_mut().origin = Some(origin));
            sample.root(&[(b"file", file)])
        });
        site.assert_refused("is no file name");
    }
}

#[test]
fn a_link_and_a_directory_cannot_share_a_name() {
    let site = Site::with(|_| {
        let mut sample = Sample::default();
        let link = sample.inode(id(1), libc::S_IFLNK | 0o777, Body::Symlink(b".."[..].into()), |_| {});
        let file = sample.file(2, inline(1, b"x"), |_| {});
        let head = sample.part(10, id(3), Role::Whole, &[(b"escaped", file)]);
        let dir = sample.dir(id(3), Some(Home { head, shards: Vec::new() }), |_| {});
        let head = sample.part(11, InodeId::ROOT, Role::Whole, &[(b"twin", dir)]);
        let shard = sample.part(12, InodeId::ROOT, Role::Shard, &[(b"twin", link)]);
        sample.dir(InodeId::ROOT, Some(Home { head, shards: vec![(0, shard)] }), |_| {});
        sample.0
    });
    site.assert_refused("leads nowhere");
}

#[test]
fn a_directory_cannot_hold_itself() {
    let root = Entry { inode: InodeId::ROOT, kind: libc::S_IFDIR };
    Site::with(|_| Sample::default().root(&[(b"again", root)])).assert_refused("out of place");
}

#[test]
fn a_manifest_names_only_files_of_its_own_folder() {
    let site = Site::fixture();
    site.forge(|manifest| _ = manifest.packs.insert(format!("../{}", TAG.name(2, Kind::Pack)), 1));
    site.assert_refused("is not the name of a checkpoint's file");
}

#[test]
fn a_kept_generation_is_checked_like_the_newest() {
    let keeping = |change: fn(&mut Manifest)| {
        let site = Site::fixture();
        site.forge(|manifest| {
            let mut kept = manifest.clone();
            change(&mut kept);
            (manifest.generation, manifest.lost_files, manifest.last_whole) = (2, 1, Some(kept.into()));
        });
        site
    };
    assert_eq!(keeping(|_| ()).complaint(), None);
    keeping(|kept| kept.generation = 2).assert_refused("generations are out of order");
    keeping(|kept| kept.lost_files = 1).assert_refused("generations are out of order");
    keeping(|kept| kept.records[0].name.insert_str(0, "../")).assert_refused("is not the name of a checkpoint's file");
}

#[test]
fn a_newer_format_is_named_and_not_replaced() {
    let site = Site::fixture();
    site.edit("manifest.json", |text| *text = br#"{"format": "ifs-checkpoint", "version": 4, "other": []}"#.into());
    site.assert_refused("manifest.json\": format version 4 is newer");
    assert!(Folder::lock(&site.path("saved")).is_err());
}

#[test]
fn one_writer_has_the_folder_and_prunes_only_its_own_files() {
    let site = Site::fixture();
    let folder = Folder::lock(&site.path("saved")).unwrap().unwrap();
    assert!(Folder::lock(&site.path("saved")).unwrap().is_none());
    let (stale, in_use) = (TAG.name(7, Kind::Pack), TAG.name(8, Kind::Pack));
    let others = [in_use.clone(), "notes.pack".into(), format!("{stale}.bak"), "ifs-1-f1-7.pack".into()];
    others.iter().chain([&stale]).for_each(|name| fs::write(folder.dir.join(name), "").unwrap());
    folder.prune(folder.earlier.as_ref().unwrap(), &[in_use].into()).unwrap();
    assert!(others.iter().all(|name| folder.dir.join(name).exists()) && !folder.dir.join(stale).exists());
    assert_eq!(site.complaint(), None);
}

#[test]
fn old_nodes_are_spread_evenly_over_new_ones() {
    assert_eq!(
        super::restore::heirs(&[5, 0, 4, 0, 3, 0, 2], 2).iter().step_by(2).map(|heir| heir.0).collect::<Vec<_>>(),
        [0, 1, 1, 0]
    );
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn damage_is_named_and_never_gives_wrong_bytes(file in 0..3usize, at: Index, bit in 0..8u8, truncate: bool) {
        let (site, name) = (Site::fixture(), &file_names()[file]);
        site.edit(name, |bytes| {
            // The manifest is whole without its last newline.
            let at = at.index(bytes.len() - 1);
            if truncate { bytes.truncate(at) } else { bytes[at] ^= 1 << bit }
        });
        prop_assert!(site.complaint().is_some_and(|complaint| complaint.contains(name)), "{:?}", site.complaint());
        prop_assert!(site.extract().map_or(true, |report| !report.failed.is_empty()));
        prop_assert!(!site.path("target/sparse").exists());
    }

    #[test]
    fn forged_records_neither_panic_nor_escape(edits in prop::collection::vec(any::<(Index, u8)>(), 1..4)) {
        let (site, name) = (Site::fixture(), TAG.name(1, Kind::Records));
        site.edit(&name, |bytes| {
            for (at, byte) in edits {
                *at.get_mut(bytes) = byte;
            }
            site.forge(|manifest| manifest.records[0].blake3 = blake3::hash(bytes).to_string());
        });
        prop_assert_eq!(verify(&site.path("saved"), None).is_ok(), site.extract().is_ok());
    }
}
