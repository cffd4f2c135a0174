//! Files of records: a magic line, then each record after its length. The manifest has the file's BLAKE3 sum.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ifs_proto::Change;
use rustc_hash::FxHashMap;

use super::convert::{Intake, origin_record, to_stored};
use super::folder::{create_file, sync};
use super::manifest::{Checkpoint, RecordFile, check_length, open_file};
use super::v3;
use crate::history::{HistoryEntry, MAX_ENTRY_BYTES};

const MAGIC: &[u8; 14] = b"ifs records 3\n";
const READABLE: [&[u8; 14]; 3] = [MAGIC, b"ifs records 2\n", b"ifs records 1\n"];
const MAX_RECORD_BYTES: usize = 128 << 20;
const BUFFER_BYTES: usize = 1 << 20;

#[derive(Debug, PartialEq)]
pub enum Record {
    Change(Change),
    History(HistoryEntry),
}

/// Sums what passes through it.
struct Summed(File, blake3::Hasher);

impl Read for Summed {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(bytes).inspect(|&len| _ = self.1.update(&bytes[..len]))
    }
}

impl Write for Summed {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.write(bytes).inspect(|&len| _ = self.1.update(&bytes[..len]))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub struct RecordWriter {
    name: String,
    out: BufWriter<Summed>,
    packs: FxHashMap<Arc<OsString>, u32>,
}

impl RecordWriter {
    pub fn create(dir: &Path, name: String) -> Result<Self> {
        let mut out =
            BufWriter::with_capacity(BUFFER_BYTES, Summed(create_file(&dir.join(&name))?, Default::default()));
        out.write_all(MAGIC)?;
        Ok(Self { name, out, packs: FxHashMap::default() })
    }

    /// Packed segments must be in this folder. A segment with no backing is stored as lost.
    pub fn push(&mut self, change: &Change) -> Result<()> {
        let mut new_packs = Vec::new();
        let record = to_stored(change, |path| {
            let next = self.packs.len() as u32;
            *self.packs.entry(path.clone()).or_insert_with(|| {
                let name = Path::new(&**path).file_name().unwrap_or_default();
                new_packs.push(v3::Record::Pack(name.to_string_lossy().into()));
                next
            })
        });
        new_packs.into_iter().chain(origin_record(change)).chain(record).try_for_each(|record| self.write(&record))
    }

    pub fn push_history(&mut self, (key, value): HistoryEntry) -> Result<()> {
        self.write(&v3::Record::History { key, value })
    }

    fn write(&mut self, record: &v3::Record) -> Result<()> {
        let bytes = postcard::to_stdvec(record)?;
        ensure!(bytes.len() <= MAX_RECORD_BYTES, "a file is in too many pieces");
        self.out.write_all(&(bytes.len() as u32).to_le_bytes())?;
        Ok(self.out.write_all(&bytes)?)
    }

    pub fn finish(mut self) -> Result<RecordFile> {
        self.out.flush()?;
        let Summed(file, sum) = self.out.get_ref();
        sync(file)?;
        Ok(RecordFile { name: self.name, bytes: sum.count(), blake3: sum.finalize().to_string() })
    }
}

/// The sum is checked last, so nothing may come of the records until this has succeeded.
pub fn read_records(
    checkpoint: &Checkpoint,
    file: &RecordFile,
    mut take: impl FnMut(Record) -> Result<()>,
) -> Result<()> {
    let path = checkpoint.dir.join(&file.name);
    check_length(&path, file.bytes)?;
    let opened = open_file(&path).with_context(|| format!("{path:?}"))?;
    let mut source = BufReader::with_capacity(BUFFER_BYTES, Summed(opened, Default::default()));
    let (mut intake, mut magic) = (Intake::new(checkpoint), [0; MAGIC.len()]);
    let damaged = || format!("{path:?}: damaged");
    source.read_exact(&mut magic).with_context(damaged)?;
    ensure!(READABLE.contains(&&magic), "{}: it is no file of records", damaged());
    while !source.fill_buf().with_context(|| format!("{path:?}"))?.is_empty() {
        match next_record(&mut source).with_context(damaged)? {
            v3::Record::History { key, value } => {
                ensure!(key.len() + value.len() <= MAX_ENTRY_BYTES, "{}: a task's record is too large", damaged());
                take(Record::History((key, value)))?;
            }
            record => intake.take(record).with_context(damaged)?.map_or(Ok(()), |it| take(Record::Change(it)))?,
        }
    }
    ensure!(source.get_ref().1.finalize().to_string() == file.blake3, "{}: its checksum does not match", damaged());
    Ok(())
}

fn next_record(source: &mut impl Read) -> Result<v3::Record> {
    let (mut len, mut bytes) = ([0; 4], Vec::new());
    source.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    ensure!(len <= MAX_RECORD_BYTES, "a record is past the limit of 128 MiB");
    ensure!(source.take(len as u64).read_to_end(&mut bytes)? == len, "a record is cut short");
    match postcard::take_from_bytes(&bytes) {
        Ok((record, [])) => Ok(record),
        _ => anyhow::bail!("a record cannot be decoded"),
    }
}
