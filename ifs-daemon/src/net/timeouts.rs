//! The times that QUIC and TCP connections share.

use std::time::Duration;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
pub const KEEP_ALIVE: Duration = Duration::from_secs(3);
/// A connection is given up when its peer has not acknowledged anything for this long.
pub const SILENCE_MS: u32 = 10_000;
/// A connection that has carried no request for this long is closed.
pub const UNUSED_AFTER: Duration = Duration::from_secs(15);
