//! Makes, links, removes and renames. Each reads what it needs, and then sends steps by which the owners check it all
//! again.

use ifs_proto::limits::{MAX_DEPTH, MAX_NAME_BYTES};
use ifs_proto::{
    Body, Destination, Edits, Entry, Error, Home, Inode, InodeId, NodeId, Origin, OriginUpdate, Part, PartId, Place,
    Result, SharedInode, Step, Update, acl,
};

use super::Namespace;

/// A node with this many inodes, and several times the others' mean, gives new directories away.
const CROWDED_INODES: u64 = 500_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
}

/// A new inode, before it has inherited from its directory.
pub struct Template {
    pub inode: Inode,
    pub umask: u32,
    /// The node that opens it for writing.
    pub writer: Option<NodeId>,
    /// Whether that open would have left the bytes of a file of this name, had there been one.
    pub keeps_bytes: bool,
}

/// A name in a directory that may be changed.
struct NameInDir {
    place: Place,
    dir: SharedInode,
    has_whiteout: bool,
}

impl NameInDir {
    fn set(&self, part: PartId, from: Option<Entry>, to: Option<Entry>) -> Step {
        let from = from.or(self.has_whiteout.then_some(Entry::WHITEOUT)).map(|entry| entry.inode);
        // Without a whiteout, the next lookup would find the name at the source again.
        let to = to.or(self.dir.is_unlisted().then_some(Entry::WHITEOUT));
        Step::SetEntry { part, name: self.place.name.clone(), from, to }
    }
}

/// A name that an inode is about to get.
struct NewName<'a> {
    at_name: &'a NameInDir,
    entry: Entry,
    into: Option<Destination>,
}

impl NewName<'_> {
    fn relink(&self, from: Option<&NameInDir>) -> Step {
        let (from, to) = (from.map(|from| from.place.clone()), Some(self.at_name.place.clone()));
        Step::Update(self.entry.inode, Update::Relink { from, to, into: self.into })
    }
}

pub fn check_name(name: &[u8]) -> Result<()> {
    if name.len() > MAX_NAME_BYTES { Err(Error::NameTooLong) } else { Ok(()) }
}

fn check_changeable(dir: &Inode) -> Result<()> {
    match dir.attachment() {
        _ if dir.links == 0 => Err(Error::NotFound),
        Some(attachment) if !attachment.writable => Err(Error::ReadOnly),
        _ => Ok(()),
    }
}

impl Namespace {
    async fn at_name(&self, dir: InodeId, name: &[u8]) -> Result<NameInDir> {
        check_name(name)?;
        let (place, dir) = (Place { dir, name: name.into() }, self.directory(dir, name).await?);
        check_changeable(&dir)?;
        let has_whiteout = dir.origin().is_some_and(|origin| origin.imported)
            && self.entry_or_whiteout(&dir, name).await?.0.is_some_and(|entry| entry.is_whiteout());
        Ok(NameInDir { place, dir, has_whiteout })
    }

    /// Returns the part that takes the name. For a directory's first entry, it adds the steps that make that part, as a
    /// rule on this node.
    fn part_at(&self, at_name: &NameInDir, steps: &mut Vec<Step>) -> Result<PartId> {
        if let Some(home) = at_name.dir.home()? {
            return Ok(home.part_for(&at_name.place.name));
        }
        let (routing, usage, dir) = (self.cluster.routing(), *self.cluster.usage.lock(), at_name.place.dir);
        let crowded = usage.own.inodes > CROWDED_INODES.max(4 * usage.others.inodes / routing.up.len().max(1) as u64);
        let slot = if crowded { self.slots.any_slot() } else { self.slots.slot_of(routing.me) };
        let part = PartId { number: self.slots.new_number(slot), dir };
        steps.push(Step::Update(
            dir,
            Update::SetHome { from: None, to: Some(Box::new(Home { head: part, shards: Vec::new() })) },
        ));
        steps.push(Step::NewPart { part, record: Part::default(), entries: Vec::new() });
        Ok(part)
    }

    async fn new_name<'a>(&self, at_name: &'a NameInDir, entry: Entry) -> Result<NewName<'a>> {
        Ok(NewName { at_name, entry, into: self.destination(&at_name.dir, &at_name.place.name, entry.is_dir()).await? })
    }

    /// Since the directory was read, it may have been moved into a write-back folder, or into scratch or out of it, and
    /// write-back may have listed it without this name.
    async fn follow_adoption(&self, NewName { at_name, entry, into: mut sent }: NewName<'_>) {
        let Place { dir, name } = &at_name.place;
        loop {
            let follow = || async move {
                let dir = self.inode(*dir).await?;
                let now = self.destination(&dir, name, entry.is_dir()).await?;
                let Some(into) = now.filter(|_| now != sent) else { return Ok(None) };
                // Whoever has changed the name since has seen the directory as it is now.
                Box::pin(self.entry(&dir, name)).await?.0.filter(|found| *found == entry).ok_or(Error::Stale)?;
                let part = dir.home()?.ok_or(Error::Stale)?.part_for(name);
                let still_there = Step::ExpectEntry { part, name: name.clone(), inode: entry.inode };
                let adopt = Update::Origin(OriginUpdate::Adopt { into, name: at_name.place.clone() });
                Box::pin(self.transact(vec![still_there, Step::Update(entry.inode, adopt)])).await.map(|_| now)
            };
            let Ok(Some(into)) = self.cluster.retry(follow).await else { return };
            sent = Some(into);
        }
    }

    /// Makes an inode that inherits from its directory. `announce` learns each number before any other node can.
    pub async fn make<T>(
        &self,
        dir: InodeId,
        name: &[u8],
        template: &Template,
        announce: impl Fn(InodeId) -> T,
    ) -> Result<(InodeId, SharedInode, T)> {
        self.cluster
            .retry(|| async {
                let (at_name, mut steps) = (self.at_name(dir, name).await?, Vec::with_capacity(2));
                let part = self.part_at(&at_name, &mut steps)?;
                let (id, mut inode) = (self.slots.new_number(part.slot()), inherit(template, &at_name.dir));
                let new = self.new_name(&at_name, Entry { inode: id, kind: inode.mode & libc::S_IFMT }).await?;
                if let Some(Destination { attachment, is_scratch, .. }) = new.into {
                    let edits = Edits { overwrites: !template.keeps_bytes, ..Edits::default() };
                    let mut origin =
                        Origin { attachment, edits, writers: Vec::from_iter(template.writer), ..Origin::default() };
                    *(if is_scratch { &mut origin.scratch_names } else { &mut origin.names }) =
                        vec![at_name.place.clone()];
                    inode.extra_mut().origin = Some(origin);
                }
                steps.push(at_name.set(part, None, Some(new.entry)));
                steps.push(Step::NewInode(id, Box::new(inode)));
                let announced = announce(id);
                let made = self.transact(steps).await?.inode(id).cloned();
                self.follow_adoption(new).await;
                Ok((id, if let Some(made) = made { made } else { self.inode(id).await? }, announced))
            })
            .await
    }

    /// Makes an inode with no name, as for `O_TMPFILE`.
    pub async fn make_unnamed(&self, dir: InodeId, id: InodeId, template: &Template) -> Result<()> {
        let dir = self.inode(dir).await?;
        check_changeable(&dir)?;
        let inode = Inode { links: 0, ..inherit(template, &dir) };
        self.transact(vec![Step::NewInode(id, Box::new(inode))]).await.map(drop)
    }

    pub async fn link(&self, id: InodeId, dir: InodeId, name: &[u8]) -> Result<()> {
        self.cluster
            .retry(|| async {
                let (at_name, inode, mut steps) = (self.at_name(dir, name).await?, self.inode(id).await?, Vec::new());
                if inode.is_dir() {
                    return Err(Error::NotPermitted);
                }
                let part = self.part_at(&at_name, &mut steps)?;
                let new = self.new_name(&at_name, Entry { inode: id, kind: inode.mode & libc::S_IFMT }).await?;
                steps.extend([at_name.set(part, None, Some(new.entry)), new.relink(None)]);
                self.transact(steps).await?;
                self.follow_adoption(new).await;
                Ok(())
            })
            .await
    }

    pub async fn remove(&self, dir: InodeId, name: &[u8], is_dir: bool) -> Result<()> {
        self.cluster
            .retry(|| async {
                let (at_name, mut steps) = (self.at_name(dir, name).await?, Vec::with_capacity(2));
                let entry = self.entry(&at_name.dir, name).await?.0.ok_or(Error::NotFound)?;
                let part = self.part_at(&at_name, &mut steps)?;
                steps.push(at_name.set(part, Some(entry), None));
                self.remove_name(&at_name, entry, is_dir, &mut steps).await?;
                self.transact(steps).await.map(drop).map_err(outdated_entry)
            })
            .await
    }

    async fn remove_name(&self, at_name: &NameInDir, entry: Entry, as_dir: bool, steps: &mut Vec<Step>) -> Result<()> {
        match (entry.is_dir(), as_dir) {
            (true, false) => return Err(Error::IsDirectory),
            (false, true) => return Err(Error::NotDirectory),
            (false, false) => {}
            (true, true) => {
                let dir = self.inode(entry.inode).await.map_err(outdated_entry)?;
                if dir.is_attachment_root() || dir.attachment().is_some_and(|own| at_name.dir.attachment() != Some(own))
                {
                    return Err(Error::Attached);
                }
                // The owners check this too, but may by then have taken the name from kernels that work below it.
                if !Box::pin(self.is_empty(entry.inode, &dir)).await.map_err(outdated_entry)? {
                    return Err(Error::NotEmpty);
                }
                steps.extend(dissolve(entry.inode, &dir)?);
            }
        }
        steps.push(Step::Update(
            entry.inode,
            Update::Relink { from: Some(at_name.place.clone()), to: None, into: None },
        ));
        Ok(())
    }

    async fn is_empty(&self, id: InodeId, dir: &Inode) -> Result<bool> {
        match dir.home()? {
            _ if dir.origin().is_some_and(|origin| origin.imported || origin.unlisted) => {
                Ok(self.list(id).await?.is_empty())
            }
            Some(home) if home.shards.is_empty() => Ok(self.head(home.head, false).await?.0.entries == 0),
            Some(_) => Ok(self.list(id).await?.is_empty()),
            None => Ok(true),
        }
    }

    /// Gives what the two names lead to afterwards.
    pub async fn rename(
        &self,
        from: (InodeId, &[u8]),
        to: (InodeId, &[u8]),
        mode: RenameMode,
    ) -> Result<(Option<Entry>, Entry)> {
        self.cluster
            .retry(|| async {
                let (old, new, mut steps) =
                    (self.at_name(from.0, from.1).await?, self.at_name(to.0, to.1).await?, Vec::new());
                let moved = self.entry(&old.dir, from.1).await?.0.ok_or(Error::NotFound)?;
                let target = self.entry(&new.dir, to.1).await?.0;
                match (target, mode) {
                    (Some(_), RenameMode::NoReplace) => return Err(Error::Exists),
                    (None, RenameMode::Exchange) => return Err(Error::NotFound),
                    (Some(target), _) if target == moved => return Ok((Some(moved), moved)),
                    (Some(target), RenameMode::Replace) if target.inode == from.0 => return Err(Error::NotEmpty),
                    _ => {}
                }
                let (old_part, new_part) = (self.part_at(&old, &mut steps)?, self.part_at(&new, &mut steps)?);
                let exchanged = target.filter(|_| mode == RenameMode::Exchange);
                self.forbid_cycle(moved, &old, &new, &mut steps).await?;
                steps.extend([old.set(old_part, Some(moved), exchanged), new.set(new_part, target, Some(moved))]);
                let (there, mut back) = (self.new_name(&new, moved).await?, None);
                steps.push(there.relink(Some(&old)));
                if let Some(exchanged) = exchanged {
                    self.forbid_cycle(exchanged, &new, &old, &mut steps).await?;
                    steps.push(back.insert(self.new_name(&old, exchanged).await?).relink(Some(&new)));
                } else if let Some(replaced) = target {
                    self.remove_name(&new, replaced, moved.is_dir(), &mut steps).await?;
                }
                self.transact(steps)
                    .await
                    .map_err(|error| if error == Error::Exists { Error::Conflict } else { outdated_entry(error) })?;
                for name in [there].into_iter().chain(back) {
                    self.follow_adoption(name).await;
                }
                Ok((exchanged, moved))
            })
            .await
    }

    /// Pins the chain from the new parent to the root, so that two moves cannot put each directory below the other.
    async fn forbid_cycle(&self, moved: Entry, old: &NameInDir, new: &NameInDir, steps: &mut Vec<Step>) -> Result<()> {
        if !moved.is_dir() || old.place.dir == new.place.dir {
            return Ok(());
        }
        let chain = self.ancestry(new.place.dir).await?;
        if chain.contains(&moved.inode) {
            return Err(Error::Invalid);
        }
        steps.extend(chain.windows(2).map(|pair| Step::ExpectParent { dir: pair[0], parent: pair[1] }));
        Ok(())
    }

    /// Lists the directory, its parent, and so on to the root.
    pub async fn ancestry(&self, mut dir: InodeId) -> Result<Vec<InodeId>> {
        let mut chain = vec![dir];
        while dir != InodeId::ROOT {
            dir = self.inode(dir).await?.parent()?;
            if chain.contains(&dir) {
                return Err(Error::Conflict);
            }
            if chain.len() > MAX_DEPTH {
                return Err(Error::NameTooLong);
            }
            chain.push(dir);
        }
        Ok(chain)
    }
}

/// Returns the steps that remove an empty directory's parts.
pub fn dissolve(id: InodeId, dir: &Inode) -> Result<Vec<Step>> {
    let home = dir.home()?;
    let unset = Step::Update(id, Update::SetHome { from: home.cloned().map(Box::new), to: None });
    Ok(home.into_iter().flat_map(Home::parts).map(Step::RemovePart).chain([unset]).collect())
}

/// An entry that leads to an inode that is gone has been changed meanwhile.
fn outdated_entry(error: Error) -> Error {
    if matches!(error, Error::Stale | Error::NotFound) { Error::Conflict } else { error }
}

fn inherit(template: &Template, dir: &Inode) -> Inode {
    let mut inode = template.inode.clone();
    if !matches!(inode.body, Body::Symlink(_)) {
        acl::inherit(&mut inode, dir, template.umask);
    }
    if dir.mode & libc::S_ISGID != 0 {
        inode.gid = dir.gid;
        inode.mode |= if inode.is_dir() { libc::S_ISGID } else { 0 };
    }
    if matches!(inode.body, Body::File(_) | Body::Directory { .. }) && *dir.hints() != ifs_proto::Hints::NONE {
        inode.extra_mut().hints = dir.hints().clone();
    }
    inode
}
