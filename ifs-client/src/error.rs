//! What can go wrong. Each error prints as one line, with paths quoted.

use std::io;
use std::path::PathBuf;

/// The result of every call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a query got no answer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing named a pool, and there is none in the usual places.
    #[error("no pool found: give a path inside one, --mount or IFS_MOUNT, or start one with `ifs up`")]
    #[non_exhaustive]
    NoPool,
    /// The mount point that was named is not a pool's.
    #[error("no pool is mounted at {mount:?}")]
    #[non_exhaustive]
    NotMounted {
        /// As it was named.
        mount: PathBuf,
    },
    /// The daemon is dead, silent, or not this user's.
    #[error("cannot reach the daemon of {mount:?}: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// The daemon's mount point.
        mount: PathBuf,
        /// What the socket said.
        cause: io::Error,
    },
    /// The daemon could not or would not do it.
    #[error("{reason}")]
    #[non_exhaustive]
    Refused {
        /// For people; the wording may change.
        reason: String,
    },
    /// A file could not be examined.
    #[error("{path:?}: {cause}")]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What the kernel said.
        cause: io::Error,
    },
}
