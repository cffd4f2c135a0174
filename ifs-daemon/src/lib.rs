//! One node of a pool. Internal to ifs: nothing here is stable.
//!
//! The modules are listed from the bottom layer up. Each uses only those before it, which `tests/layers.rs` at the top
//! of the repository checks.
#![doc(hidden)]

pub mod runtime;

mod config;
mod pool_dir;
mod stats;

mod net;

mod cluster;
mod store;

mod slots;

mod namespace;

mod transfer;

pub mod vfs;

mod history;

mod attach;
pub mod checkpoint;
mod monitor;

mod tasks;

mod remake;

mod calls;
mod control;

mod node;
mod serve;

pub use calls::Calls;
pub use cluster::ExitReason;
pub use config::{Attached, Config, HistoryConfig, TaskConfig, TierConfig};
pub use control::Socket;
pub use history::PARENT_NAME;
pub use monitor::memory;
pub use net::{Answering, Frame, Inbox, Transport, bind_udp};
pub use node::Node;
pub use serve::{Mount, Stop, serve};
