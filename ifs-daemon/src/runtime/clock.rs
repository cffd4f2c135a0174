//! The steady clock for deadlines and leases.
//!
//! It is tokio's, which is the machine's in a daemon and which a simulator can pause and advance. The standard library's
//! `Instant` would go on running beside it, so the layers above must not use that one.

pub use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout, timeout_at};
