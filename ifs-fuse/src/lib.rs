//! Turns the kernel's FUSE requests into calls on the daemon's `vfs`. Internal to ifs: nothing here is stable.
#![doc(hidden)]

mod adapter;
mod busy_poll;
mod convert;
mod device;
pub mod fusermount;
mod mount;
mod notify;
pub mod relay;
mod replies;
pub mod shared_offset;

pub use mount::Mounted;
