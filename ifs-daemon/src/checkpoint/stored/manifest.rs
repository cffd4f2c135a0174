//! `manifest.json`, which names every file of the newest generation and, if that has lost files, of the last whole one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ifs_proto::NODE_BITS;
use serde::{Deserialize, Serialize};

use super::file_names::{Kind, Tag};

pub const MANIFEST: &str = "manifest.json";
const FORMAT: &str = "ifs-checkpoint";
const VERSION: u64 = 3;
const MAX_MANIFEST_BYTES: u64 = 64 << 20;
/// Times and counters stay below this, so that the pool can add to them.
pub const MAX_COUNT: u64 = 3 << 61;

/// One generation. The fields that format 1 lacks are left out at their defaults, so that its sums still match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub generation: u64,
    /// The time of the save by the pool's clock, in nanoseconds.
    pub time: i64,
    /// This is above every node id that is part of an inode number or segment id.
    pub next_node: u32,
    /// How much of the packed data each node had.
    pub home_bytes: Vec<u64>,
    pub records: Vec<RecordFile>,
    /// The name and length of each pack.
    pub packs: BTreeMap<String, u64>,
    /// The number of files of which the pool had lost bytes. A generation with none is whole.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub lost_files: u64,
    /// If this generation is not whole, the newest one before it that was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_whole: Option<Box<Manifest>>,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordFile {
    pub name: String,
    pub bytes: u64,
    pub blake3: String,
}

/// What the manifests of all versions have.
#[derive(Deserialize)]
struct Label {
    format: String,
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: String,
    version: u64,
    blake3: String,
    checkpoint: Manifest,
}

impl Manifest {
    /// Gives this generation, and then the older one that is kept with it.
    pub fn generations(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.last_whole.as_deref())
    }

    /// The names and lengths of the files that this generation needs.
    pub fn files(&self) -> impl Iterator<Item = (&String, u64)> {
        let records = self.records.iter().map(|file| (&file.name, file.bytes));
        records.chain(self.packs.iter().map(|(name, len)| (name, *len)))
    }

    fn sum(&self) -> Result<String> {
        Ok(blake3::hash(&serde_json::to_vec(self)?).to_string())
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let envelope =
            Envelope { format: FORMAT.into(), version: VERSION, blake3: self.sum()?, checkpoint: self.clone() };
        let mut text = serde_json::to_vec_pretty(&envelope)?;
        text.push(b'\n');
        ensure!(text.len() as u64 <= MAX_MANIFEST_BYTES, "the manifest would be past its limit of 64 MiB");
        Ok(text)
    }

    fn decode(text: &[u8]) -> Result<Self> {
        ensure!(text.len() as u64 <= MAX_MANIFEST_BYTES, "past the limit of 64 MiB");
        let Label { format, version } = serde_json::from_slice(text).context("damaged, or not written by ifs")?;
        ensure!(format == FORMAT, "not written by ifs");
        ensure!(version <= VERSION, "format version {version} is newer than this ifs, which reads up to {VERSION}");
        let Envelope { blake3, checkpoint: manifest, .. } = serde_json::from_slice(text).context("damaged")?;
        ensure!(version > 0 && blake3 == manifest.sum()?, "damaged: its checksum does not match");
        manifest.generations().try_for_each(Self::check)?;
        let is_older_and_whole =
            |kept: &Self| kept.generation < manifest.generation && kept.lost_files == 0 && kept.last_whole.is_none();
        let kept = manifest.last_whole.as_deref();
        ensure!(kept.is_none_or(is_older_and_whole), "damaged: its generations are out of order");
        Ok(manifest)
    }

    fn check(&self) -> Result<()> {
        let in_range = self.generation < MAX_COUNT && self.time < MAX_COUNT as i64;
        ensure!(in_range && (1..1 << NODE_BITS).contains(&self.next_node), "damaged: a number is out of range");
        ensure!(!self.records.is_empty(), "damaged: it lists no records");
        let records = self.records.iter().map(|file| (&file.name, Kind::Records));
        for (name, kind) in records.chain(self.packs.keys().map(|name| (name, Kind::Pack))) {
            let fits = Tag::of(name).is_some_and(|(tag, found)| found == kind && tag.generation <= self.generation);
            ensure!(fits, "damaged: {name:?} is not the name of a checkpoint's file");
        }
        Ok(())
    }
}

/// A committed generation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    #[serde(with = "path_bytes")]
    pub dir: PathBuf,
    #[serde(with = "manifest_text")]
    pub manifest: Manifest,
    /// The user whose file the manifest is.
    pub owner: u32,
}

impl Checkpoint {
    /// Opens the newest generation.
    #[cfg(test)]
    pub fn open(dir: &Path) -> Result<Self> {
        Self::open_generation(dir, None)
    }

    /// Reads the manifest, and checks that the files of one generation are there and of the right length.
    pub fn open_generation(dir: &Path, generation: Option<u64>) -> Result<Self> {
        let checkpoint = Self::read(dir)?.select(generation)?;
        checkpoint.manifest.files().try_for_each(|(name, len)| check_length(&checkpoint.dir.join(name), len))?;
        Ok(checkpoint)
    }

    /// Narrows this to one of the generations that the folder holds. The default is the newest.
    pub fn select(self, generation: Option<u64>) -> Result<Self> {
        let Some(wanted) = generation else { return Ok(self) };
        let Some(manifest) = self.manifest.generations().find(|held| held.generation == wanted).cloned() else {
            let held: Vec<_> = self.manifest.generations().map(|held| held.generation.to_string()).collect();
            bail!("{:?} does not hold generation {wanted}; it holds {}", self.dir, held.join(" and "));
        };
        Ok(Self { manifest, ..self })
    }

    /// Reads only the manifest.
    pub fn read(dir: &Path) -> Result<Self> {
        let real = dir.canonicalize().with_context(|| format!("{dir:?}"))?;
        Self::find(&real)?.with_context(|| format!("{dir:?} holds no checkpoint: it has no {MANIFEST}"))
    }

    pub(super) fn find(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(MANIFEST);
        let read = || {
            let file = match open_file(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                opened => opened?,
            };
            let (owner, mut text) = (file.metadata()?.uid(), Vec::new());
            file.take(MAX_MANIFEST_BYTES + 1).read_to_end(&mut text)?;
            anyhow::Ok(Some(Self { dir: dir.into(), manifest: Manifest::decode(&text)?, owner }))
        };
        read().with_context(|| format!("{path:?}"))
    }
}

/// Opens a regular file. A FIFO in its place must not hang the reader.
pub(super) fn open_file(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}

/// Checks a file's length. It opens the file, because NFS would answer a mere `stat` from its cache.
pub(super) fn check_length(path: &Path, wanted: u64) -> Result<()> {
    match open_file(path).and_then(|file| file.metadata()).with_context(|| format!("{path:?}"))?.len() {
        len if len < wanted => bail!("{path:?}: truncated: it has {len} of {wanted} bytes"),
        len if len > wanted => bail!("{path:?}: damaged: it has {len} bytes instead of {wanted}"),
        _ => Ok(()),
    }
}

/// Between nodes a manifest travels as its text, because the wire's encoding cannot leave fields out.
mod manifest_text {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

    use super::Manifest;

    pub fn serialize<S: Serializer>(manifest: &Manifest, out: S) -> Result<S::Ok, S::Error> {
        serde_json::to_string(manifest).map_err(ser::Error::custom)?.serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(source: D) -> Result<Manifest, D::Error> {
        serde_json::from_str(&String::deserialize(source)?).map_err(de::Error::custom)
    }
}

/// serde refuses a `PathBuf` that is not UTF-8, but takes any `OsString`.
mod path_bytes {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(source: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(source).map(PathBuf::from)
    }
}
