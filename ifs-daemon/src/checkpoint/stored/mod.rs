//! A checkpoint as it lies on the global file system. `docs/checkpoints.md` describes the format.
//!
//! Everything here blocks, needs no pool, and trusts nothing that it reads.

mod convert;
mod file_names;
mod folder;
mod manifest;
mod packs;
mod records;
mod v1;
mod v2;
mod v3;

pub use file_names::{Kind, Tag};
pub use folder::Folder;
pub use manifest::{Checkpoint, Manifest, RecordFile};
pub use packs::{PackReader, PackWriter, is_damage, packed_len};
pub use records::{Record, RecordWriter, read_records};

/// This is called before each change to a checkpoint's folder. In a debug build, tests can have the daemon die at the
/// Nth.
fn before_change() {
    #[cfg(debug_assertions)]
    {
        use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
        static CHANGES: AtomicU64 = AtomicU64::new(1);
        if std::env::var("IFS_TEST_DIE_AT_CHANGE") == Ok(CHANGES.fetch_add(1, Relaxed).to_string()) {
            let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
        }
    }
}
