//! Names, inodes and locks. Every node plays two parts here.
//!
//! As [`owner`], it serves the records in its own slots, and grants and recalls leases on them. As [`client`], it reads
//! and changes any record in the pool, and caches what it has leased. The client calls this node's owner directly, and
//! the owner knows the client only as one more cache.
//!
//! Locks are taken in this order: the table, the owner's leases, the client's cache, then whatever the [`KernelView`] takes.

mod client;
mod owner;

pub use client::{
    Bucket, KERNEL_TTL, KernelView, Namespace, RenameMode, ScratchRule, Sequence, Template, check_name, dissolve,
};
pub use owner::{CACHEABLE_ENTRIES, file_needs_repair, needs_repair, wanted_copies};
