//! Arguments that several commands share, and the files that they name.

mod attachments;
mod entries;
mod hostfile;
pub mod hosts;
pub mod in_place;
pub mod launch_flags;
pub mod lists;
pub mod pool_choice;
pub mod pool_flags;
pub mod requirements;
pub mod scratch;
pub mod slow;
pub mod values;
