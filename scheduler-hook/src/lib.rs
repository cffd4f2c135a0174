//! Rank the nodes of an ifs pool for a task.
//!
//! The best node is the one where the task would finish first: the time to fetch the bytes that the node lacks, plus
//! the wait for a free core. A [`Placer`] only advises; starting the task is left to the caller's scheduler.
//!
//! ```no_run
//! use ifs_client::{Client, Mount};
//! use scheduler_hook::{Placer, Task};
//!
//! let mut placer = Placer::new(Client::connect(Mount::from_env()?)?);
//! for tile in ["tiles/17.fits", "tiles/18.fits"] {
//!     let placement = placer.place(&Task::new([tile, "region.hdr"]))?;
//!     println!("srun --nodelist {} project {tile}", placement.node);
//! }
//! # Ok::<(), scheduler_hook::Error>(())
//! ```
//!
//! What this documentation shows keeps working, with later releases of the crate and of the daemon. Hidden items serve
//! the `ifs` command, and may change.
#![deny(missing_docs)]

mod board;
mod error;
mod placer;
mod queue;
mod task;
mod wire;

pub use board::{Candidate, Placement};
pub use error::{Error, Result};
pub use placer::Placer;
pub use task::Task;
