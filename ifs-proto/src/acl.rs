//! POSIX access control lists, kept in the extended attributes and the encoding that Linux uses for them.
//!
//! A file's mode bits always mirror its list: the owner's entry, the mask or else the group's entry, and the others'.

use crate::{Error, Inode, Result};

pub const ACCESS: &[u8] = b"system.posix_acl_access";
pub const DEFAULT: &[u8] = b"system.posix_acl_default";

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;

#[derive(Clone, Copy)]
struct Rule {
    tag: u16,
    rights: u32,
    id: u32,
}

struct Acl(Vec<Rule>);

impl Acl {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (rules, []) = bytes.strip_prefix(&VERSION)?.as_chunks::<8>() else { return None };
        let rule = |&[a, b, c, d, e, f, g, h]: &[u8; 8]| Rule {
            tag: u16::from_le_bytes([a, b]),
            rights: u16::from_le_bytes([c, d]).into(),
            id: u32::from_le_bytes([e, f, g, h]),
        };
        let acl = Self(rules.iter().map(rule).collect());
        [OWNER, OWNING_GROUP, OTHERS].iter().all(|&tag| acl.rights(tag).is_some()).then_some(acl)
    }

    fn of(inode: &Inode, name: &[u8]) -> Option<Self> {
        Self::parse(inode.xattr(name)?)
    }

    fn encode(&self) -> Box<[u8]> {
        let rule =
            |rule: &Rule| (u64::from(rule.tag) | u64::from(rule.rights) << 16 | u64::from(rule.id) << 32).to_le_bytes();
        VERSION.into_iter().chain(self.0.iter().flat_map(rule)).collect()
    }

    fn rights(&self, tag: u16) -> Option<u32> {
        self.0.iter().find(|rule| rule.tag == tag).map(|rule| rule.rights)
    }

    /// The rules that the mode bits mirror, each with the position of its three bits.
    fn mirrored(&mut self) -> impl Iterator<Item = (&mut Rule, u32)> {
        let group = if self.rights(MASK).is_some() { MASK } else { OWNING_GROUP };
        let shifts = [(OWNER, 6), (group, 3), (OTHERS, 0)];
        self.0.iter_mut().filter_map(move |rule| {
            let shift = shifts.iter().find(|shift| shift.0 == rule.tag)?.1;
            Some((rule, shift))
        })
    }

    /// Makes this the inode's list. One that says no more than the mode bits is not kept.
    fn give_to(mut self, inode: &mut Inode) {
        inode.mode = self.mirrored().fold(inode.mode & !0o777, |mode, (rule, shift)| mode | (rule.rights & 7) << shift);
        if self.0.len() > 3 {
            inode.extra_mut().xattrs.insert(ACCESS.into(), self.encode());
        } else if let Some(extra) = &mut inode.extra {
            extra.xattrs.remove(ACCESS);
        }
    }
}

pub fn is_acl(name: &[u8]) -> bool {
    [ACCESS, DEFAULT].contains(&name)
}

/// Sets or removes one of the two lists. An empty list counts as none.
pub fn set(inode: &mut Inode, name: &[u8], value: Option<&[u8]>) -> Result<()> {
    let value = value.filter(|value| value.len() > VERSION.len());
    match value.map(|value| Acl::parse(value).ok_or(Error::Invalid)).transpose()? {
        None => _ = inode.extra_mut().xattrs.remove(name),
        Some(acl) if name == ACCESS => acl.give_to(inode),
        Some(acl) if inode.is_dir() => _ = inode.extra_mut().xattrs.insert(DEFAULT.into(), acl.encode()),
        Some(_) => return Err(Error::Denied),
    }
    Ok(())
}

/// Brings the list in line with mode bits that have just been set.
pub fn follow_mode(inode: &mut Inode) {
    if let Some(mut acl) = Acl::of(inode, ACCESS) {
        acl.mirrored().for_each(|(rule, shift)| rule.rights = inode.mode >> shift & 7);
        acl.give_to(inode);
    }
}

/// Limits a new inode's permissions: by its directory's default list if there is one, and else by `umask`.
pub fn inherit(inode: &mut Inode, dir: &Inode, umask: u32) {
    let Some(mut acl) = Acl::of(dir, DEFAULT) else {
        inode.mode &= !(umask & 0o777);
        return;
    };
    if inode.is_dir() {
        inode.extra_mut().xattrs.insert(DEFAULT.into(), acl.encode());
    }
    acl.mirrored().for_each(|(rule, shift)| rule.rights &= inode.mode >> shift);
    acl.give_to(inode);
}

/// Whether the list, or else the mode bits, give the rights `wanted` to a user who is not root.
pub fn allows(inode: &Inode, uid: u32, groups: &[u32], wanted: u32) -> bool {
    let grants = |rights: u32| rights & wanted == wanted;
    if inode.uid == uid {
        return grants(inode.mode >> 6);
    }
    // Linux does not consult a list whose mask is empty.
    let Some(acl) = Acl::of(inode, ACCESS).filter(|_| inode.mode & 0o070 != 0) else {
        return grants(if groups.contains(&inode.gid) { inode.mode >> 3 } else { inode.mode });
    };
    let masked = |rule: &Rule| grants(rule.rights & inode.mode >> 3);
    if let Some(named) = acl.0.iter().find(|rule| (rule.tag, rule.id) == (USER, uid)) {
        return masked(named);
    }
    let is_member = |rule: &&Rule| match rule.tag {
        OWNING_GROUP => groups.contains(&inode.gid),
        GROUP => groups.contains(&rule.id),
        _ => false,
    };
    let mut memberships = acl.0.iter().filter(is_member).peekable();
    if memberships.peek().is_some() { memberships.any(masked) } else { grants(inode.mode) }
}
