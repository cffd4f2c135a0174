//! Finds pools in the kernel's mount table, which answers even when a mount does not.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::{env, fs};

use crate::wire::FS_TYPE;
use crate::{Error, Result};

/// The numbers by which `statfs` names them.
const SHARED_FILE_SYSTEMS: [u32; 15] = [
    0x6969,      // NFS
    0x0bd0_0bd0, // Lustre
    0x4750_4653, // GPFS
    0x1983_0326, // BeeGFS
    0x00c3_6400, // CephFS
    0xaad7_aaea, // PanFS
    0x1803_1977, // WekaFS
    0x2003_0528, // OrangeFS
    0x5346_414f, // AFS
    0xff53_4d42, // CIFS
    0xfe53_4d42, // SMB 2
    0x0116_1970, // GFS2
    0x7461_636f, // OCFS2
    0x0102_1997, // 9P
    0x6573_5546, // FUSE, as for GlusterFS, DAOS and sshfs
];

/// A pool's mount on this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    point: PathBuf,
    pub(crate) socket: PathBuf,
    pub(crate) device: u64,
    /// Whether this user mounted it.
    own: bool,
    /// Whether it shows the whole pool, and not one folder of it.
    is_whole: bool,
    /// The other paths at which folders of it are bound, as `--overlay` and `--cache` do.
    binds: Vec<PathBuf>,
}

impl Mount {
    #[doc(hidden)]
    pub const TABLE: &str = "/proc/self/mountinfo";

    /// The pool that holds one of `paths`, else the one at `mount`, `IFS_MOUNT`, the current directory, `/ifs`,
    /// or where `ifs up` mounts when it cannot use `/ifs`.
    ///
    /// Paths may be relative, go through symbolic links, or not exist yet.
    pub fn find(paths: impl IntoIterator<Item = impl AsRef<Path>>, mount: Option<&Path>) -> Result<Self> {
        let mounts = Self::all()?;
        if let Some(found) = paths.into_iter().find_map(|path| holder(&mounts, &resolve(path.as_ref())?)) {
            return Ok(found);
        }
        let from_env = env::var_os("IFS_MOUNT").filter(|value| !value.is_empty()).map(PathBuf::from);
        if let Some(named) = mount.or(from_env.as_deref()) {
            // The name as written comes first, as resolving it would wait for a mount that hangs.
            let plain = std::path::absolute(named).ok().filter(|path| !has_parent_step(path));
            return plain
                .and_then(|path| holder(&mounts, &path))
                .or_else(|| holder(&mounts, &resolve(named)?))
                .ok_or_else(|| Error::NotMounted { mount: named.to_owned() });
        }
        let mut usual = Self::defaults();
        if batch_job().is_some() {
            // If this job had to mount elsewhere, /ifs is another job's.
            usual.reverse();
        }
        let here = env::current_dir().ok().and_then(|dir| holder(&mounts, &dir));
        here.or_else(|| usual.iter().filter_map(|dir| holder(&mounts, dir)).min_by_key(|mount| !mount.own))
            .ok_or(Error::NoPool)
    }

    /// Like [`Mount::find`] with nothing given.
    pub fn from_env() -> Result<Self> {
        Self::find([""; 0], None)
    }

    /// The mount point.
    pub fn path(&self) -> &Path {
        &self.point
    }

    /// The path of its daemon's Unix socket.
    #[doc(hidden)]
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Whether this user mounted it.
    #[doc(hidden)]
    pub fn is_own(&self) -> bool {
        self.own
    }

    /// The `st_dev` of its files.
    #[doc(hidden)]
    pub fn device(&self) -> u64 {
        self.device
    }

    /// Where a pool is mounted when nobody says, best first.
    #[doc(hidden)]
    pub fn defaults() -> [PathBuf; 2] {
        let name = batch_job().map_or("mnt".into(), |job| format!("job-{job}"));
        ["/ifs".into(), Self::user_dir().join(name)]
    }

    /// This user's folder for mount points. It is in `TMPDIR`, unless other machines share that.
    #[doc(hidden)]
    pub fn user_dir() -> PathBuf {
        let temp = resolve(&env::temp_dir()).filter(|dir| !Self::is_on_file_server(dir));
        temp.unwrap_or_else(|| "/tmp".into()).join(format!("ifs-user-{}", rustix::process::geteuid().as_raw()))
    }

    /// Whether `path` lies, or would lie, on a kind of file system that machines share.
    ///
    /// That is no place for a mount point. fusermount refuses several of these kinds, and one machine's `rmdir` would
    /// take the mount from the others.
    #[doc(hidden)]
    pub fn is_on_file_server(path: &Path) -> bool {
        let info = path.ancestors().find_map(|known| rustix::fs::statfs(known).ok());
        info.is_some_and(|info| SHARED_FILE_SYSTEMS.contains(&(info.f_type as u32)))
    }

    /// Every ifs mount that this process can see, those of dead daemons included.
    #[doc(hidden)]
    pub fn all() -> Result<Vec<Self>> {
        let table = fs::read(Self::TABLE).map_err(|cause| Error::File { path: Self::TABLE.into(), cause })?;
        Ok(fold_binds(table.split(|&byte| byte == b'\n').filter_map(Self::parse)))
    }

    /// Whether this absolute path is in the pool, going by its text alone.
    #[doc(hidden)]
    pub fn shows(&self, path: &Path) -> bool {
        self.point_above(path).is_some()
    }

    #[doc(hidden)]
    pub fn has_binds(&self) -> bool {
        !self.binds.is_empty()
    }

    fn point_above(&self, path: &Path) -> Option<&PathBuf> {
        let points = self.binds.iter().chain([&self.point]);
        points.filter(|point| path.starts_with(point)).max_by_key(|point| point.as_os_str().len())
    }

    /// `path`, made absolute and free of links as far as it exists.
    #[doc(hidden)]
    pub fn resolve(path: &Path) -> Option<PathBuf> {
        resolve(path)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ');
        let (major, minor) = std::str::from_utf8(fields.nth(2)?).ok()?.split_once(':')?;
        let (is_whole, point) = (fields.next()? == b"/", unescape(fields.next()?));
        let mut tail = fields.skip_while(|field| *field != b"-").skip(1);
        if tail.next()? != FS_TYPE.as_bytes() {
            return None;
        }
        let device = rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?);
        let (socket, me) = (unescape(tail.next()?), format!("user_id={}", rustix::process::geteuid().as_raw()));
        Some(Self {
            point,
            socket,
            device,
            own: tail.next()?.split(|&byte| byte == b',').any(|it| it == me.as_bytes()),
            is_whole,
            binds: Vec::new(),
        })
    }
}

fn batch_job() -> Option<String> {
    let id = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"]
        .iter()
        .find_map(|name| env::var(name).ok().filter(|id| !id.is_empty()));
    id.map(|id| id.replace('/', "_"))
}

fn has_parent_step(path: &Path) -> bool {
    path.components().any(|step| step == Component::ParentDir)
}

/// A folder of a pool stands for the pool only where the whole is out of sight, as it may be in a container.
fn fold_binds(listed: impl Iterator<Item = Mount>) -> Vec<Mount> {
    let mut mounts = Vec::<Mount>::new();
    for mount in listed {
        match mounts.iter_mut().find(|whole| !mount.is_whole && whole.is_whole && whole.device == mount.device) {
            Some(whole) => whole.binds.push(mount.point),
            None => mounts.push(mount),
        }
    }
    mounts
}

fn holder(mounts: &[Mount], path: &Path) -> Option<Mount> {
    let above = mounts.iter().filter_map(|mount| Some((mount, mount.point_above(path)?)));
    above.max_by_key(|(_, point)| point.as_os_str().len()).map(|(mount, _)| mount.clone())
}

fn resolve(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    path.ancestors().find_map(|known| {
        let mut real = known.canonicalize().ok()?;
        real.extend(path.strip_prefix(known).ok()?);
        Some(real)
    })
}

/// The table writes white space and backslashes as `\ooo`.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push(((a - b'0') << 6) | ((b - b'0') << 3) | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_escaped_names_and_skips_other_file_systems() {
        let line = br"90 30 0:61 / /a\040b\012c\134 rw shared:4 master:1 - fuse.ifs /tmp/s\040t rw,user_id=0";
        let mount = Mount::parse(line).unwrap();
        assert_eq!(mount.point, Path::new("/a b\nc\\"));
        assert_eq!(mount.socket, Path::new("/tmp/s t"));
        assert_eq!(mount.device, rustix::fs::makedev(0, 61));
        assert_eq!(Mount::parse(b"90 30 0:61 / /a rw - fuse.sshfs host: rw"), None);
        assert_eq!(Mount::parse(b""), None);
    }

    #[test]
    fn a_mount_holds_whole_components_only() {
        let mounts = [Mount::parse(b"1 1 0:1 / /m/n1 rw - fuse.ifs /s rw").unwrap()];
        assert!(holder(&mounts, Path::new("/m/n1/file")).is_some());
        assert!(holder(&mounts, Path::new("/m/n10/file")).is_none());
    }
}
