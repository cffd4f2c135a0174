//! What can go wrong. Each error prints as one line.

/// The result of every call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a task was not placed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The pool gave no answer.
    #[error(transparent)]
    Pool(#[from] ifs_client::Error),
    /// Too few nodes are up and meet the task's requirements.
    #[error("{reason}")]
    #[non_exhaustive]
    NoFit {
        /// What ruled out the others, for people; the wording may change.
        reason: String,
    },
}
