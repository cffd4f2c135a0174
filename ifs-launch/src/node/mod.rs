//! One daemon in this process, whether a launcher or a user has started it.

mod answers;
mod auto_checkpoint;
pub mod launched;
mod shutdown;
pub mod standalone;
