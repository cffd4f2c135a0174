//! The one error that crosses the wire, and its errno.

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error("no such file or directory")]
    NotFound,
    #[error("the name exists")]
    Exists,
    #[error("the directory is not empty")]
    NotEmpty,
    #[error("not a directory")]
    NotDirectory,
    #[error("is a directory")]
    IsDirectory,
    #[error("the name is too long")]
    NameTooLong,
    #[error("the pool is full")]
    NoSpace,
    #[error("the file is too large or in too many pieces")]
    TooBig,
    #[error("too many links")]
    TooManyLinks,
    #[error("too many locks on one file")]
    TooManyLocks,
    #[error("invalid argument")]
    Invalid,
    #[error("permission denied")]
    Denied,
    #[error("operation not permitted")]
    NotPermitted,
    #[error("the attached folder is read-only")]
    ReadOnly,
    #[error("a folder is attached there")]
    Attached,
    #[error("cannot be moved across the edge of an attached folder")]
    CrossesAttachment,
    #[error("no such attribute")]
    NoAttribute,
    #[error("the offset is past the last data")]
    PastEnd,
    #[error("not supported")]
    Unsupported,
    #[error("another process holds the lock")]
    Locked,
    #[error("the file is a program that is running")]
    Running,
    #[error("interrupted")]
    Interrupted,
    #[error("bad file descriptor")]
    BadHandle,
    /// The kernel answers this by looking the path up again.
    #[error("the file is gone")]
    Stale,

    /// What the caller read has changed since; it reads again and retries.
    #[error("changed meanwhile")]
    Conflict,
    /// The request has not taken effect and never will; the caller sends it again under a new id.
    #[error("the request was abandoned")]
    Abandoned,
    /// The receiver does not play that part in its epoch; the caller waits for a view and retries.
    #[error("the node does not serve that")]
    NotMine,
    #[error("the node does not answer")]
    Unreachable,
    #[error("this node was cut off from the pool")]
    Fenced,
    #[error("no live node holds the bytes")]
    Lost,
    #[error("the file changed on the global file system; run `ifs refresh`")]
    SourceChanged,
    /// From the global file system or a store.
    #[error("{}", std::io::Error::from_raw_os_error(*.0))]
    Os(i32),
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub fn failed(cause: impl std::fmt::Display) -> Self {
        Self::Failed(format!("{cause:#}"))
    }

    pub fn errno(&self) -> i32 {
        match self {
            Self::NotFound => libc::ENOENT,
            Self::Exists => libc::EEXIST,
            Self::NotEmpty => libc::ENOTEMPTY,
            Self::NotDirectory => libc::ENOTDIR,
            Self::IsDirectory => libc::EISDIR,
            Self::NameTooLong => libc::ENAMETOOLONG,
            Self::NoSpace | Self::Os(libc::ENOSPC | libc::EDQUOT) => libc::ENOSPC,
            Self::TooBig => libc::EFBIG,
            Self::TooManyLinks => libc::EMLINK,
            Self::TooManyLocks => libc::ENOLCK,
            Self::Invalid => libc::EINVAL,
            Self::Denied | Self::Os(libc::EACCES) => libc::EACCES,
            Self::NotPermitted => libc::EPERM,
            Self::ReadOnly => libc::EROFS,
            Self::Attached => libc::EBUSY,
            Self::CrossesAttachment => libc::EXDEV,
            Self::NoAttribute => libc::ENODATA,
            Self::PastEnd => libc::ENXIO,
            Self::Unsupported => libc::EOPNOTSUPP,
            Self::Locked => libc::EAGAIN,
            Self::Running => libc::ETXTBSY,
            Self::Interrupted => libc::EINTR,
            Self::BadHandle => libc::EBADF,
            Self::Stale => libc::ESTALE,
            Self::Conflict
            | Self::Abandoned
            | Self::NotMine
            | Self::Unreachable
            | Self::Fenced
            | Self::Lost
            | Self::SourceChanged
            | Self::Os(_)
            | Self::Failed(_) => libc::EIO,
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        error.raw_os_error().map_or_else(|| Self::failed(error), Self::Os)
    }
}
