//! Operations on many files of a pool at once: gather and reduce. Internal to ifs: nothing here is stable.
//!
//! They work through the mount and the local daemon's socket, as any client could.
#![doc(hidden)]

mod archive;
mod gather;
mod pending_file;
pub mod reduce;

pub use gather::gather;
