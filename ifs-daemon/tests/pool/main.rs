//! Whole pools in one process, on loopback and without a mount. `docs/testing.md` says how to replay a failure.

mod client;
mod harness;
mod model;

mod failover;
mod races;
mod random;
mod resize;
mod space;
mod write_back;
