//! Symbolic links that cross the edge of an attached folder.
//!
//! The mount and the global file system have the folder at different paths, among different neighbours. So a link that
//! leaves the folder is read with the text that leads to where it would have led, and one that leads into the pool is
//! saved as something that outlives the pool. A folder that the job sees in place has the same path and neighbours on both
//! sides, so there only links that name the pool's mount point are changed.

use std::ffi::OsStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use ifs_proto::{Body, Error, Inode, InodeId, Name, Origin, Result, SharedInode};

use super::global::Global;
use crate::namespace::Namespace;

/// As in Linux.
const MAX_LINKS_FOLLOWED: u32 = 40;
const MAX_COPIED_FILES: usize = 1_000_000;

/// What stands on the target for a link that leads into the pool.
#[derive(Clone, PartialEq)]
pub enum SavedForm {
    Link(Name),
    /// Its goal stays in the pool.
    Copy(InodeId),
    /// It has no goal that could be saved, so it keeps its text.
    Dangling,
}

/// Where a path in the pool leads.
enum Goal {
    /// To this path of the global file system, through an attached folder or a link.
    Outside {
        path: PathBuf,
        is_target: bool,
    },
    Pool(InodeId),
    /// Nowhere, after this many names that do exist.
    Missing {
        found: usize,
    },
}

/// A link in an attached folder.
struct Link<'a> {
    origin: &'a Origin,
    text: &'a Path,
    /// The paths of its directory and of the attached folder, on the global file system.
    dir: PathBuf,
    root: PathBuf,
    in_place: bool,
}

pub struct Links {
    namespace: Arc<Namespace>,
    global: Arc<Global>,
}

/// A file or directory in a tree, with its parent's position in the list and its own name.
pub struct Member {
    pub id: InodeId,
    pub inode: SharedInode,
    pub place: Option<(usize, Name)>,
}

/// `path` without `.` and `..`, taking no name in it for a link.
fn normalize(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut normal, step| {
        match step {
            Component::ParentDir if normal.file_name().is_some() || normal.has_root() => _ = normal.pop(),
            Component::CurDir => {}
            step => normal.push(step),
        }
        normal
    })
}

/// The path from the directory `from` to `to`. Both are absolute.
fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|pair| pair.0 == pair.1).count();
    let up = from.components().skip(shared).map(|_| Component::ParentDir);
    let path: PathBuf = up.chain(to.components().skip(shared)).collect();
    if path.as_os_str().is_empty() { ".".into() } else { path }
}

fn bytes(path: &Path) -> Name {
    path.as_os_str().as_bytes().into()
}

impl Link<'_> {
    /// Where its text leads on the global file system.
    fn goal_at_source(&self) -> PathBuf {
        normalize(&self.dir.join(self.text))
    }

    /// Its goal from the attached folder's root, if that lies outside.
    fn escape(&self) -> Option<PathBuf> {
        let inside = self.dir.strip_prefix(&self.root).ok().filter(|_| self.text.is_relative() && !self.in_place)?;
        Some(normalize(&inside.join(self.text))).filter(|path| path.starts_with(".."))
    }
}

impl Links {
    pub fn new(namespace: Arc<Namespace>, global: Arc<Global>) -> Arc<Self> {
        Arc::new(Self { namespace, global })
    }

    /// `None` for one that cannot leave its directory, or has no name.
    async fn describe<'a>(&self, inode: &'a Inode) -> Result<Option<Link<'a>>> {
        let (Body::Symlink(text), Some(origin)) = (&inode.body, inode.origin()) else { return Ok(None) };
        let text = Path::new(OsStr::from_bytes(text));
        let may_leave = text.components().any(|step| matches!(step, Component::RootDir | Component::ParentDir));
        let Some(place) = origin.mount_names().next().filter(|_| may_leave) else { return Ok(None) };
        let mut dir = self.global.wanted_path(place).await?;
        dir.pop();
        let top = self.namespace.inode(origin.attachment.root).await?;
        let (root, in_place) =
            (self.global.locate(&top).await?.path.plain().into(), top.rules().is_some_and(|it| it.in_place));
        Ok(Some(Link { origin, text, dir, root, in_place }))
    }

    /// The text with which the link is read in the mount.
    pub async fn text_in_mount(&self, inode: &Inode) -> Result<Option<Name>> {
        let Some(link) = self.describe(inode).await?.filter(|link| !link.in_place) else { return Ok(None) };
        let (goal, attachment) = (link.goal_at_source(), link.origin.attachment);
        let Some(escape) = link.escape() else {
            // Past the pool, it would show a result as it was before the job changed it.
            let bypasses = link.text.is_absolute() && attachment.writable && goal.starts_with(&link.root);
            return Ok(bypasses.then(|| bytes(&relative(&link.dir, &goal))));
        };
        let stays = match self.follow(attachment.root, &escape).await? {
            Goal::Outside { path, .. } if path == goal => true,
            _ if link.origin.imported => false,
            // The job has made the link, and may mean something in the pool that it has yet to make.
            Goal::Missing { found: 0 } => !self.exists_at_source(&link, &escape).await?,
            _ => true,
        };
        Ok((!stays).then(|| bytes(&if goal.starts_with(&link.root) { relative(&link.dir, &goal) } else { goal })))
    }

    /// Whether the global file system has the first name that `escape` comes to.
    async fn exists_at_source(&self, link: &Link<'_>, escape: &Path) -> Result<bool> {
        let ups = escape.components().take_while(|step| *step == Component::ParentDir).count();
        let first = normalize(&link.root.join(escape.components().take(ups + 1).collect::<PathBuf>()));
        let path = self.global.path(first);
        Ok(self.global.run(link.origin.attachment, move || path.look()).await.is_ok_and(|found| found.is_some()))
    }

    /// `None` for anything that is saved as it is.
    pub async fn saved_form(&self, inode: &Inode) -> Result<Option<SavedForm>> {
        let Some(link) = self.describe(inode).await?.filter(|link| !link.origin.imported) else { return Ok(None) };
        let goal = match (self.global.below_mount(link.text), link.escape()) {
            (Some(inside), _) => self.follow(InodeId::ROOT, inside).await?,
            (None, Some(escape)) => self.follow(link.origin.attachment.root, &escape).await?,
            (None, None) => return Ok(None),
        };
        Ok(match goal {
            Goal::Outside { path, .. } if link.text.is_relative() && path == link.goal_at_source() => None,
            Goal::Outside { path, is_target: false } => Some(SavedForm::Link(bytes(&path))),
            Goal::Outside { path, is_target: true } => Some(SavedForm::Link(bytes(&relative(&link.dir, &path)))),
            // Above the mount's root, and at it, a relative link means what it does on the global file system.
            Goal::Missing { found: 0 } | Goal::Pool(InodeId::ROOT) if link.text.is_relative() => None,
            Goal::Missing { .. } | Goal::Pool(InodeId::ROOT) => Some(SavedForm::Dangling),
            Goal::Pool(id) => Some(SavedForm::Copy(id)),
        })
    }

    /// Whether the link, as it is saved, leads to scratch of its own folder.
    pub async fn leads_to_scratch(&self, inode: &Inode, form: Option<&SavedForm>) -> Result<bool> {
        let (Body::Symlink(text), Some(origin)) = (&inode.body, inode.origin()) else { return Ok(false) };
        let text = match form {
            None => text,
            Some(SavedForm::Link(text)) => text,
            Some(_) => return Ok(false),
        };
        let patterns = self.namespace.patterns(origin.attachment).await?;
        let Some((patterns, place)) = patterns.zip(origin.names.first()) else { return Ok(false) };
        let goal = normalize(&self.global.wanted_path(place).await?.with_file_name("").join(OsStr::from_bytes(text)));
        let root = self.global.locate_id(origin.attachment.root).await?.path;
        Ok(goal.strip_prefix(root.plain()).is_ok_and(|inside| patterns.match_path(inside, true)))
    }

    /// Changes whenever what stands for the link would.
    pub async fn sum(&self, form: &SavedForm) -> u64 {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        match form {
            SavedForm::Link(text) => hasher.hash_one(text),
            SavedForm::Copy(goal) => {
                let tree = tree_below(&self.namespace, *goal).await.unwrap_or_default();
                hasher.hash_one(tree.iter().map(|member| (member.id, member.inode.ctime)).collect::<Vec<_>>())
            }
            SavedForm::Dangling => 0,
        }
    }

    /// Walks `path` from the directory `at`, up to the first attached folder that it enters.
    async fn follow(&self, mut at: InodeId, path: &Path) -> Result<Goal> {
        let (mut rest, mut found, mut links) = (path.to_owned(), 0, 0);
        loop {
            let mut steps = rest.components();
            let (step, after) = (steps.next(), steps.as_path().to_owned());
            match step {
                None => return Ok(Goal::Pool(at)),
                Some(Component::RootDir) => match self.global.below_mount(&rest) {
                    Some(inside) => {
                        (at, rest) = (InodeId::ROOT, inside.into());
                        continue;
                    }
                    None => return Ok(Goal::Outside { path: rest, is_target: false }),
                },
                Some(Component::ParentDir) if at == InodeId::ROOT => return Ok(Goal::Missing { found }),
                Some(Component::ParentDir) => at = self.namespace.inode(at).await?.parent()?,
                Some(Component::Normal(name)) => {
                    let entry = match self.namespace.lookup(at, name.as_bytes()).await {
                        Ok(Some(entry)) if links < MAX_LINKS_FOLLOWED => entry,
                        Ok(_) | Err(Error::NotDirectory) => return Ok(Goal::Missing { found }),
                        Err(error) => return Err(error),
                    };
                    let inode = self.namespace.inode(entry.inode).await?;
                    found += 1;
                    if let Some((origin, root)) =
                        inode.origin().and_then(|origin| Some((origin, origin.root_path.as_ref()?)))
                    {
                        let path = normalize(&Path::new(root).join(after));
                        return Ok(Goal::Outside { path, is_target: origin.attachment.writable });
                    }
                    if let Body::Symlink(text) = &inode.body {
                        (rest, links) = (Path::new(OsStr::from_bytes(text)).join(after), links + 1);
                        continue;
                    }
                    at = entry.inode;
                }
                Some(_) => {}
            }
            rest = after;
        }
    }
}

/// The inode and all below it, each directory before what it holds. Attached folders are left out.
pub async fn tree_below(namespace: &Namespace, top: InodeId) -> Result<Vec<Member>> {
    let (mut tree, mut next) = (vec![Member { id: top, inode: namespace.inode(top).await?, place: None }], 0);
    while let Some(dir) = tree.get(next).map(|member| member.inode.is_dir().then_some(member.id)) {
        for (name, entry) in if let Some(dir) = dir { namespace.list_loaded(dir).await? } else { Vec::new() } {
            let inode = namespace
                .inode(entry.inode)
                .await
                .map_err(|error| if error == Error::Stale { Error::Conflict } else { error })?;
            tree.extend((!inode.is_attachment_root()).then_some(Member {
                id: entry.inode,
                inode,
                place: Some((next, name)),
            }));
        }
        if tree.len() > MAX_COPIED_FILES {
            return Err(Error::Failed(format!(
                "it is a link to more than {MAX_COPIED_FILES} files that stay in the pool"
            )));
        }
        next += 1;
    }
    Ok(tree)
}
