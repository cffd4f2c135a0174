//! Ask an ifs pool where files are.
//!
//! A [`Mount`] is a pool's mount on this machine, and a [`Client`] is one lasting connection to the daemon behind it.
//!
//! ```no_run
//! use ifs_client::{Client, Mount};
//!
//! let inputs = ["tiles/17.fits", "tiles/18.fits"];
//! let mut client = Client::connect(Mount::find(inputs, None)?)?;
//! for (path, found) in inputs.iter().zip(client.locate(&inputs)?) {
//!     match found {
//!         Some(location) => println!("{path}: {} bytes, held as {:?}", location.size, location.nodes),
//!         None => println!("{path} is not there yet"),
//!     }
//! }
//! # Ok::<(), ifs_client::Error>(())
//! ```
//!
//! What this documentation shows keeps working, with later releases of the crate and of the daemon. Hidden items serve
//! the `ifs` command, and may change.
#![deny(missing_docs)]

mod client;
mod error;
mod locate;
mod mount;
mod status;
mod wire;

pub use client::Client;
pub use error::{Error, Result};
pub use locate::Location;
pub use mount::Mount;
pub use status::{Node, NodeState, Space, Status};
