//! The record that format version 2 has added. Nothing here may change or move.
//!
//! Since version 2, an entry with inode 0 and type 0 is a whiteout, and an unlisted directory may have entries.

use serde::{Deserialize, Serialize};

use super::v1::{List, Place};

/// Comes just before the record of an inode that has an origin.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    pub inode: u64,
    pub device: u32,
    pub imported: bool,
    pub saved_size: u64,
    pub other_links: u32,
    pub cut: Option<u64>,
    /// Each range's start and end.
    pub edited: List<(u64, u64)>,
    pub overwrites: bool,
    pub changed_mode: bool,
    pub changed_owner: bool,
    pub changed_times: bool,
    pub changed_xattrs: bool,
    /// The rules, which only an attached folder's root has.
    pub in_place: bool,
    pub scratch_patterns: List<String>,
    pub scratch_names: List<Place>,
    pub scratch_copy: Option<ScratchCopy>,
}

#[derive(Serialize, Deserialize)]
pub struct ScratchCopy {
    pub path: Vec<u8>,
    pub anchor: u64,
    pub depth: u32,
    pub links: u32,
}
