//! Starts and ends pools and tasks. Internal to ifs: nothing here is stable.
//!
//! `ifs run` and `ifs up` start a [`supervisor`], which has a [`launcher`] start a [`node`] on each host. The modules
//! are listed in groups from the bottom up, and each uses only those of its own group and earlier ones.
#![doc(hidden)]

// This machine and this process.
pub mod checks;
mod grace;
pub mod json_lines;
pub mod machine;
pub mod mounts;
pub mod network;
mod processes;
pub mod shims;
pub mod signals;
pub mod terminal;
pub mod userns;

// Other machines, and a pool that is running.
pub mod allocation;
pub mod launcher;
pub mod pool_paths;
pub mod saving;
pub mod settings;
pub mod task;
pub mod task_link;
mod view;

// The processes that make up a pool.
pub mod node;
mod node_group;
pub mod protocol;
pub mod resident;
pub mod supervisor;
pub mod survey;

// What the commands ask for.
pub mod doctor;
pub mod entry;
pub mod exec;
pub mod in_place;
pub mod pitfalls;
pub mod pool;
pub mod release_idle;
pub mod remote_pool;
pub mod run;
pub mod stop;
