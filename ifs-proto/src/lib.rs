//! Ids, the ring, records, messages and errors. No I/O. Internal to ifs: nothing here is stable.
#![doc(hidden)]

pub mod acl;
pub mod codec;
pub mod control;
pub mod figures;
pub mod history;
pub mod limits;
pub mod load;
pub mod messages;
pub mod multicast;
pub mod protect;
pub mod scratch;
pub mod tasks;

mod error;
mod extents;
mod hints;
mod ids;
mod inode;
mod layout;
mod locks;
mod origin;
mod patch;
mod records;
mod ring;
mod routing;
mod steps;
mod view;

pub use error::*;
pub use extents::*;
pub use hints::*;
pub use ids::*;
pub use inode::*;
pub use layout::*;
pub use locks::*;
pub use origin::*;
pub use patch::*;
pub use records::*;
pub use ring::*;
pub use routing::*;
pub use steps::*;
pub use view::*;
