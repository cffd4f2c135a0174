//! One node of a pool. Internal to ifs: nothing here is stable.
#![doc(hidden)]

mod config;

pub use config::{Config, TierConfig};
