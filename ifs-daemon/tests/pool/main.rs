//! Whole pools in one process, on loopback and without a mount. `docs/testing.md` says how to replay a failure.
#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "the tests stand outside the nodes")]

mod client;
mod harness;
mod model;

mod failover;
mod races;
mod random;
mod resize;
mod scratch;
mod space;
mod write_back;
