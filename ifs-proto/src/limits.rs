//! Sizes that every node must agree on. `docs/limits.md` states them for users.

/// Daemons with different versions refuse each other.
pub const PROTOCOL_VERSION: u32 = 3;

/// The unit of checksums, caching and transfer.
pub const CHUNK_BYTES: u64 = 128 << 10;
/// The unit of placement and replication.
pub const SEGMENT_BYTES: u64 = 8 << 20;
/// A file this small rides inside its inode.
pub const INLINE_BYTES: u64 = 64;

pub const MAX_NODES: usize = 10_000;
pub const MAX_REPLICAS: u8 = 4;
pub const MAX_MESSAGE_BYTES: usize = 128 << 20;
pub const MAX_NAME_BYTES: usize = 255;
pub const MAX_LINKS: u32 = 65_000;
/// Chunk numbers are 32 bits.
pub const MAX_FILE_BYTES: u64 = 1 << 48;
pub const MAX_EXTENTS: usize = 1 << 20;
/// Names and values of one inode together.
pub const MAX_XATTR_BYTES: usize = 256 << 10;
pub const MAX_LOCKS_PER_FILE: usize = 65_536;
/// Directories between the root and any other.
pub const MAX_DEPTH: usize = 4096;
