//! The work, and the promises that it has been given so far. Every answer is checked against them as it comes.
//!
//! A call may fail only on a node that the test has struck, or with EIO on bytes that such a node had not synced.
//! A call that succeeds is never excused.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{Error, ErrorKind, Result, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;

use crate::cluster::{Seat, eventually};

const REGISTERS: usize = 5;
/// The register that is large.
const STREAM: usize = REGISTERS - 1;
const SHELVES: usize = 4;
const TOKENS: usize = 8;
const OUTPUTS: usize = 24;
const RECORD_BYTES: usize = 100;

/// Starts with its number.
fn content(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(number).fill(&mut bytes);
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes
}

fn file_content(number: u64) -> Vec<u8> {
    content(number, [20, 3000, 3000, 150_000][number as usize % 4])
}

fn number_in(bytes: &[u8]) -> u64 {
    bytes.first_chunk().map_or(0, |first| u64::from_le_bytes(*first))
}

/// A broken promise is an error with no errno.
fn promise(kept: bool, broken: impl FnOnce() -> String) -> Result<()> {
    if kept { Ok(()) } else { Err(Error::other(broken())) }
}

fn sync(path: &Path) -> Result<()> {
    File::open(path)?.sync_all()
}

/// A file that one writer at a time replaces by rename.
#[derive(Default)]
struct Register {
    turn: Mutex<()>,
    synced: AtomicU64,
    /// Versions whose writers failed, which may or may not take effect.
    doubtful: Mutex<BTreeSet<u64>>,
}

/// A file that is written once and closed, as most tasks do.
struct Output {
    number: u64,
    writer: Call,
    /// Another node has read it.
    seen: bool,
}

/// A seat, and its spells when a call began.
#[derive(Clone, Copy)]
struct Call {
    seat: usize,
    dying: u64,
    returning: u64,
}

#[derive(Default)]
pub struct History {
    seats: Arc<Vec<Seat>>,
    /// Where in the mount the work is done.
    folder: &'static str,
    stream_bytes: usize,
    numbers: AtomicU64,
    steps: Vec<AtomicU64>,
    violations: Mutex<Vec<String>>,
    registers: [Register; REGISTERS],
    outputs: [Mutex<Option<Output>>; OUTPUTS],
    removed: Mutex<Vec<u64>>,
    lock_holder: Mutex<Option<Call>>,
    counts: Mutex<BTreeSet<u64>>,
    appended: Mutex<BTreeSet<u64>>,
}

impl History {
    pub fn new(seats: Arc<Vec<Seat>>, folder: &'static str, stream_bytes: usize) -> Self {
        let steps = seats.iter().map(|_| AtomicU64::new(0)).collect();
        let history = Self { seats, folder, stream_bytes, steps, numbers: AtomicU64::new(1), ..Self::default() };
        // Each shelf gets its home on the node that first fills it.
        for shelf in 0..SHELVES {
            let path = history.shelf(history.call(shelf), shelf);
            fs::create_dir_all(path.join(format!("token{shelf}"))).unwrap();
            File::create(path.join(format!("token{}", SHELVES + shelf))).unwrap();
            let registers = (shelf..REGISTERS).step_by(SHELVES);
            let registers = registers.map(|index| (format!("register{index}"), history.version(index, 0)));
            for (name, bytes) in registers.chain(["counter", "log"].map(|name| (name.into(), Vec::new()))) {
                fs::write(path.join(&name), bytes).unwrap();
                sync(&path.join(name)).unwrap();
            }
        }
        history
    }

    /// The steps that have succeeded.
    pub fn steps(&self) -> u64 {
        self.steps.iter().map(|steps| steps.load(SeqCst)).sum()
    }

    pub fn assert_clean(&self) {
        let violations = self.violations.lock();
        assert!(violations.is_empty(), "{}", violations[..violations.len().min(20)].join("\n"));
    }

    /// Waits until every node that should serve has done some more work.
    pub fn await_progress(&self) {
        let before: Vec<_> = self.steps.iter().map(|steps| steps.load(SeqCst)).collect();
        eventually("the work goes on", || {
            self.assert_clean();
            (0..before.len())
                .all(|seat| self.seats[seat].absent.holds() || self.steps[seat].load(SeqCst) > before[seat] + 40)
        });
    }

    pub fn step(&self, seat: usize, random: &mut Rng) {
        let register = if random.u8(..40) == 0 { STREAM } else { random.usize(..STREAM) };
        let output = random.usize(..OUTPUTS);
        match random.u8(..16) {
            0..2 => self.judge(seat, "replace", |call| self.replace(call, register)),
            2..4 => self.judge(seat, "read a register", |call| self.read_register(call, register)),
            4..7 => self.judge(seat, "write an output", |call| self.write_output(call, output)),
            7..11 => self.judge(seat, "read an output", |call| self.read_output(call, output)),
            11..14 => self.judge(seat, "move a token", |call| self.move_token(call, random)),
            14 => self.judge(seat, "count", |call| self.count(call)),
            _ => self.judge(seat, "append", |call| self.append(call)),
        }
    }

    /// Checks everything, on a pool that is whole and at rest.
    pub fn audit(&self, seat: usize) {
        (0..REGISTERS).for_each(|register| self.judge(seat, "audit", |call| self.read_register(call, register)));
        (0..OUTPUTS).for_each(|output| self.judge(seat, "audit", |call| self.read_output(call, output)));
        self.judge(seat, "audit", |call| self.count(call));
        self.judge(seat, "audit", |call| self.audit_names(call));
        self.judge(seat, "audit", |call| self.audit_log(call));
    }

    /// After an audit: empties the log and removes what failed calls left, so that the files do not grow.
    pub fn sweep(&self, seat: usize) {
        self.judge(seat, "sweep", |call| {
            File::create(self.shelf(call, 1).join("log"))?.sync_all()?;
            self.appended.lock().clear();
            let numbers = self.outputs.iter().filter_map(|output| Some(output.lock().as_ref()?.number));
            let outputs: Vec<_> = numbers.map(|number| format!("output{number}")).collect();
            for shelf in (0..SHELVES).map(|shelf| self.shelf(call, shelf)) {
                for entry in fs::read_dir(&shelf)? {
                    let name = entry?.file_name().to_string_lossy().into_owned();
                    if name.starts_with("new") || name.starts_with("output") && !outputs.contains(&name) {
                        fs::remove_file(shelf.join(name))?;
                    }
                }
                sync(&shelf)?;
            }
            Ok(())
        });
    }

    fn call(&self, seat: usize) -> Call {
        Call { seat, dying: self.seats[seat].dying.mark(), returning: self.seats[seat].returning.mark() }
    }

    fn judge(&self, seat: usize, what: &str, work: impl FnOnce(Call) -> Result<()>) {
        let (spells, begun) = (&self.seats[seat], Instant::now());
        let absent = spells.absent.mark();
        let violation = match work(self.call(seat)) {
            _ if begun.elapsed() > Duration::from_secs(30) => format!("took {:?}", begun.elapsed()),
            Ok(()) => {
                self.steps[seat].fetch_add(1, SeqCst);
                return;
            }
            Err(error) if error.raw_os_error().is_some() && spells.absent.held_since(absent) => return,
            Err(error) => error.to_string(),
        };
        self.violations.lock().push(format!("n{seat}: {what} in {}: {violation}", self.folder));
    }

    fn shelf(&self, call: Call, number: usize) -> PathBuf {
        self.seats[call.seat].mount.join(format!("{}/shelf{}", self.folder, number % SHELVES))
    }

    fn version(&self, register: usize, number: u64) -> Vec<u8> {
        if register == STREAM { content(number, self.stream_bytes) } else { file_content(number) }
    }

    fn may_have_died(&self, call: Call) -> bool {
        self.seats[call.seat].dying.held_since(call.dying)
    }

    /// Whether the call's changes to the directory are now promised to last.
    fn sync_names(&self, call: Call, dir: &Path) -> Result<bool> {
        sync(dir).map(|()| !self.seats[call.seat].returning.held_since(call.returning))
    }

    fn replace(&self, call: Call, index: usize) -> Result<()> {
        let (register, dir) = (&self.registers[index], self.shelf(call, index));
        let Some(_turn) = register.turn.try_lock() else { return Ok(()) };
        let version = self.numbers.fetch_add(1, SeqCst);
        let new = dir.join(format!("new{version}"));
        let mut file = File::create_new(&new)?;
        file.write_all(&self.version(index, version)).and_then(|()| file.sync_all())?;
        register.doubtful.lock().insert(version);
        fs::rename(new, dir.join(format!("register{index}")))?;
        if self.sync_names(call, &dir)? {
            register.synced.store(version, SeqCst);
            register.doubtful.lock().remove(&version);
        }
        Ok(())
    }

    fn read_register(&self, call: Call, index: usize) -> Result<()> {
        let (register, path) = (&self.registers[index], self.shelf(call, index).join(format!("register{index}")));
        let synced = register.synced.load(SeqCst);
        let bytes = fs::read(path)?;
        let version = number_in(&bytes);
        promise(bytes == self.version(index, version), || {
            format!("version {version} has {} wrong bytes", bytes.len())
        })?;
        let current = version >= synced || register.doubtful.lock().contains(&version);
        promise(current, || format!("version {version} was read after {synced} was synced"))
    }

    fn write_output(&self, call: Call, index: usize) -> Result<()> {
        let (dir, Some(mut output)) = (self.shelf(call, index), self.outputs[index].try_lock()) else { return Ok(()) };
        if let Some(old) = output.take() {
            match fs::remove_file(dir.join(format!("output{}", old.number))) {
                Err(error) if error.kind() == ErrorKind::NotFound && self.may_be_gone(&old) => {}
                removed => {
                    let lasts = removed.and_then(|()| self.sync_names(call, &dir))?;
                    self.removed.lock().extend(lasts.then_some(old.number));
                }
            }
        }
        let number = self.numbers.fetch_add(1, SeqCst);
        let mut file = File::create_new(dir.join(format!("output{number}")))?;
        file.write_all(&file_content(number))?;
        drop(file);
        // Dropping hides a failed close, which only a node that is absent may give.
        let closed = !self.seats[call.seat].absent.holds() || self.may_have_died(call) || sync(&dir).is_ok();
        *output = closed.then_some(Output { number, writer: call, seen: false });
        Ok(())
    }

    fn may_be_gone(&self, output: &Output) -> bool {
        !output.seen && self.may_have_died(output.writer)
    }

    fn read_output(&self, call: Call, index: usize) -> Result<()> {
        let Some(mut output) = self.outputs[index].try_lock() else { return Ok(()) };
        let Some(output) = output.as_mut() else { return Ok(()) };
        let (number, writer_dying) = (output.number, &self.seats[output.writer.seat].dying);
        let (mark, wanted) = (writer_dying.mark(), file_content(number));
        match fs::read(self.shelf(call, index).join(format!("output{number}"))) {
            Ok(bytes) if bytes == wanted => output.seen |= call.seat != output.writer.seat,
            Ok(bytes) => promise(wanted.starts_with(&bytes) && self.may_be_gone(output), || {
                format!("output{number} of n{} has {} bytes that differ", output.writer.seat, bytes.len())
            })?,
            Err(error) if error.kind() == ErrorKind::NotFound && self.may_be_gone(output) => {}
            // Its bytes come back with the store.
            Err(error) if error.raw_os_error() == Some(libc::EIO) && writer_dying.held_since(mark) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn move_token(&self, call: Call, random: &mut Rng) -> Result<()> {
        let number = random.usize(..TOKENS);
        let (token, is_dir) = (format!("token{number}"), number < SHELVES);
        for shelf in 0..SHELVES {
            let to = self.shelf(call, shelf + random.usize(1..SHELVES)).join(&token);
            match fs::rename(self.shelf(call, shelf).join(&token), to) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                // During a rename, Linux cannot move a directory that it remembers in another place.
                Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle && is_dir => {}
                moved => return moved,
            }
        }
        Ok(())
    }

    fn count(&self, call: Call) -> Result<()> {
        let file = File::options().read(true).write(true).open(self.shelf(call, 0).join("counter"))?;
        file.lock()?;
        let rival = self.lock_holder.lock().replace(call);
        let counted = self.count_locked(call, &file);
        self.lock_holder.lock().take_if(|holder| holder.seat == call.seat);
        // A daemon that ends frees its locks too.
        let gone = |call: Call| self.may_have_died(call) || self.seats[call.seat].absent.holds();
        promise(rival.is_none_or(gone) || gone(call), || "two hold one lock".into()).and(counted)
    }

    fn count_locked(&self, call: Call, file: &File) -> Result<()> {
        let (synced, mut bytes) = (self.counts.lock().last().copied().unwrap_or(0), [0; 8]);
        let count = file.read_at(&mut bytes, 0).map(|_| number_in(&bytes))?;
        promise(count >= synced || self.may_have_died(call), || format!("{count} was read after {synced} was synced"))?;
        file.write_all_at(&(count + 1).to_le_bytes(), 0).and_then(|()| file.sync_all())?;
        promise(self.counts.lock().insert(count + 1), || format!("{} was synced twice", count + 1))
    }

    fn append(&self, call: Call) -> Result<()> {
        let marks: Vec<_> = self.seats.iter().map(|seat| seat.dying.mark()).collect();
        let any_died = || self.seats.iter().zip(&marks).any(|(seat, &mark)| seat.dying.held_since(mark));
        let mut file = File::options().append(true).open(self.shelf(call, 1).join("log"))?;
        let number = self.numbers.fetch_add(1, SeqCst);
        file.write_all(&content(number, RECORD_BYTES))?;
        match file.sync_all() {
            // The file has another node's record that only that node holds.
            Err(error) if error.raw_os_error() == Some(libc::EIO) && any_died() => Ok(()),
            synced => synced.map(|()| _ = self.appended.lock().insert(number)),
        }
    }

    fn audit_log(&self, call: Call) -> Result<()> {
        let mut found = BTreeSet::new();
        for record in fs::read(self.shelf(call, 1).join("log"))?.chunks(RECORD_BYTES) {
            let number = number_in(record);
            promise(record == content(number, RECORD_BYTES) && found.insert(number), || {
                "a torn or doubled record".into()
            })?;
        }
        let appended = self.appended.lock();
        promise(!appended.is_empty() && appended.is_subset(&found), || "a synced record is missing".into())
    }

    fn audit_names(&self, call: Call) -> Result<()> {
        let mut places = BTreeMap::<String, u32>::new();
        for shelf in (0..SHELVES).map(|shelf| self.shelf(call, shelf)) {
            for entry in fs::read_dir(shelf)? {
                let (name, info) = entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?)))?;
                promise(info.nlink() == 1 + u64::from(info.is_dir()), || {
                    format!("{name:?} has {} links", info.nlink())
                })?;
                *places.entry(name.to_string_lossy().into()).or_default() += 1;
            }
        }
        for token in (0..TOKENS).map(|token| format!("token{token}")) {
            promise(places.get(&token) == Some(&1), || format!("{token} is in {:?} places", places.get(&token)))?;
        }
        let back = self.removed.lock().iter().copied().find(|number| places.contains_key(&format!("output{number}")));
        promise(back.is_none(), || format!("output {back:?} is back after its removal was synced"))
    }
}
