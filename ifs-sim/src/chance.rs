//! The run's randomness and its record. Everything is drawn from fastrand's generator for the one thread.

use std::cell::Cell;
use std::fmt::Arguments;
use std::time::Duration;

use ifs_proto::{hash_bytes, mix};
use tokio::time::{Instant, sleep};

thread_local! {
    static BEGUN: Cell<Option<Instant>> = const { Cell::new(None) };
    static DIGEST: Cell<u64> = const { Cell::new(0) };
    static IS_TRACING: Cell<bool> = const { Cell::new(false) };
}

/// Stands in for the C library's, from which the standard library and tokio seed their hash tables and `select!`.
///
/// # Safety
///
/// `buffer` must have room for `len` bytes.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn getrandom(buffer: *mut u8, len: usize, _flags: u32) -> isize {
    // SAFETY: as the caller promises.
    unsafe { buffer.write_bytes(0x5a, len) };
    len as isize
}

pub fn begin(seed: u64, is_tracing: bool) {
    fastrand::seed(mix(seed));
    BEGUN.set(Some(Instant::now()));
    IS_TRACING.set(is_tracing);
}

/// The simulated time so far.
pub fn elapsed() -> Duration {
    BEGUN.get().map_or(Duration::ZERO, |begun| begun.elapsed())
}

/// Two runs with the same digest had the same calls and messages, at the same times.
pub fn digest() -> u64 {
    DIGEST.get()
}

pub fn record(event: u64) {
    DIGEST.set(mix(DIGEST.get() ^ event) ^ elapsed().as_millis() as u64);
}

pub fn record_line(line: Arguments) {
    let line = line.to_string();
    record(hash_bytes(line.as_bytes()));
    if IS_TRACING.get() {
        println!("{:9.3} {line}", elapsed().as_secs_f64());
    }
}

/// Adds a line to the digest, and prints it under `--trace`.
macro_rules! trace {
    ($($line:tt)*) => { $crate::chance::record_line(format_args!($($line)*)) };
}
pub(crate) use trace;

pub fn one_in(count: u32) -> bool {
    fastrand::u32(..count) == 0
}

pub fn pick<T: Clone>(items: &[T]) -> T {
    items[fastrand::usize(..items.len())].clone()
}

/// Waits for up to `most_ms`. Even a wait of no time may let other tasks go first.
pub async fn dawdle(most_ms: u64) {
    match fastrand::u64(..=most_ms) {
        0 if fastrand::bool() => {}
        0 => tokio::task::yield_now().await,
        ms => sleep(Duration::from_millis(ms)).await,
    }
}

/// Bytes that start with their number, if there is room for it.
pub fn content(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.max(8)];
    fastrand::Rng::with_seed(number).fill(&mut bytes);
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes.truncate(len);
    bytes
}

pub fn number_in(bytes: &[u8]) -> u64 {
    bytes.first_chunk().map_or(0, |first| u64::from_le_bytes(*first))
}
