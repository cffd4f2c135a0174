//! Facts about this machine and the user, the user's own folder on it, and unmounting.

use std::env;
use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ifs_client::Mount;
use ifs_daemon::runtime::Disk;
pub use ifs_fuse::fusermount::detach as detach_mount;
use rustix::fs::Access;
use rustix::process::{Resource, Rlimit};

/// These list the GPUs that a program may use.
pub const GPU_VARIABLES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Only `HOME` is asked. To search the user database, the static binary would load the modules of another glibc.
pub fn home() -> Option<PathBuf> {
    env::var_os("HOME").map(PathBuf::from).filter(|home| home.is_absolute())
}

/// Whether a scheduler's `name` for a host means this machine. Either may have a domain that the other lacks.
pub fn is_own_name(name: &str) -> bool {
    let (name, own) = (name.to_ascii_lowercase(), hostname().to_ascii_lowercase());
    let lacks_domain_of = |short: &str, full: &str| full.split_once('.').is_some_and(|(host, _)| host == short);
    name == own || lacks_domain_of(&name, &own) || lacks_domain_of(&own, &name)
}

/// Gives an id that is equal for two processes of one machine if each sees what the other mounts in the user's folder.
/// That is so within a mount namespace, and among those whose mounts are peers.
pub fn mount_scope() -> String {
    let (table, dir) = (fs::read(Mount::TABLE).unwrap_or_default(), Mount::user_dir());
    let table = String::from_utf8_lossy(&table);
    let mounts = table.lines().map(|line| Vec::from_iter(line.split(' ').skip(4).take_while(|field| *field != "-")));
    let holder = mounts
        .filter(|fields| fields.first().is_some_and(|point| dir.starts_with(point)))
        .max_by_key(|fields| fields[0].len());
    let peers = holder.into_iter().flatten().find(|field| field.starts_with("shared:"));
    peers.map_or_else(|| namespace_id("mnt"), String::from)
}

/// Gives an id that is equal for two processes exactly if they share a kernel and its namespace of this kind, such as
/// `mnt` or `net`.
pub fn namespace_id(kind: &str) -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| hostname());
    let namespace = fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |info| info.ino());
    format!("{}/{namespace}", boot.trim())
}

pub fn own_program() -> Result<PathBuf> {
    env::current_exe().context("cannot find the ifs program itself")
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    let mut places = env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).collect::<Vec<_>>().into_iter();
    places.find(|path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok())
}

pub fn is_writable(dir: &Path) -> bool {
    dir.is_dir() && rustix::fs::access(dir, Access::WRITE_OK | Access::EXEC_OK).is_ok()
}

/// Fails unless `dir` is a folder whose entries can be reached by name. It need not be possible to list them.
pub fn check_searchable(dir: &Path) -> std::io::Result<()> {
    dir.join(".").metadata().map(drop)
}

/// Makes a folder in a place that all users share, and refuses one that somebody else made first.
pub fn make_own_dir(dir: &Path) -> Result<()> {
    // Others may pass through, to reach a mount started with --allow-other.
    match DirBuilder::new().recursive(true).mode(0o711).create(dir) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            Err(error).context(format!("cannot create {dir:?}"))?
        }
        _ => (),
    }
    let info = dir.symlink_metadata()?;
    let private = info.is_dir() && info.uid() == rustix::process::geteuid().as_raw() && info.mode() & 0o022 == 0;
    ensure!(private, "{dir:?} is not a folder that only you can change; remove it, or set TMPDIR");
    Ok(())
}

/// Gives this user's folder for default mount points and logs, and makes it if need be.
pub fn user_dir() -> Result<PathBuf> {
    let dir = Mount::user_dir();
    make_own_dir(&dir)?;
    Ok(dir)
}

/// Gives this user's folder for links to `program`.
pub fn own_links_dir(program: &Path) -> Result<PathBuf> {
    Ok(user_dir()?.join("bin").join(program.strip_prefix("/")?))
}

/// Makes `link` and its folder, unless an earlier run has.
pub fn link_program(program: &Path, link: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(link.parent().unwrap_or(link))?;
    match std::os::unix::fs::symlink(program, link) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error).context(format!("cannot create {link:?}")),
        _ => Ok(()),
    }
}

/// Gives the cores that this job may use here.
pub fn cores() -> u32 {
    // A cluster that binds no task to its cores still gives the job only a share of them.
    let slurm =
        env::var_os("SLURMD_NODENAME").and(env::var("SLURM_CPUS_ON_NODE").ok()).and_then(|count| count.parse().ok());
    slurm.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, |count| count.get() as u32))
}

/// Lists the GPUs that the environment names. If it is silent, `owns_machine` takes all that NVIDIA's driver has.
pub fn gpus(owns_machine: bool) -> Vec<String> {
    let Some(list) = GPU_VARIABLES.into_iter().find_map(|name| env::var(name).ok()) else {
        let count = fs::read_dir("/proc/driver/nvidia/gpus").ok().filter(|_| owns_machine).map_or(0, Iterator::count);
        return (0..count).map(|index| index.to_string()).collect();
    };
    // CUDA takes the first entry that is no GPU for the end of the list.
    let is_gpu = |name: &&str| name.parse::<u32>().is_ok() || name.starts_with("GPU-") || name.starts_with("MIG-");
    list.split(',').map(str::trim).take_while(is_gpu).map(String::from).collect()
}

/// Lets this process open as many files as it may be allowed to.
pub fn raise_descriptor_limit() {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

/// Gives the memory that this job may use here: the machine's, or less under a control group or Slurm.
pub fn memory_bytes() -> u64 {
    let number = |name| env::var(name).ok()?.parse::<u64>().ok().filter(|&number| number > 0);
    let product = |each, count| number(each)?.checked_mul(number(count)?);
    let slurm_mib = number("SLURM_MEM_PER_NODE")
        .or_else(|| product("SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"))
        .or_else(|| product("SLURM_MEM_PER_GPU", "SLURM_GPUS_ON_NODE"));
    // After `salloc` on a login node, the variables describe other machines.
    let slurm = slurm_mib.filter(|_| env::var_os("SLURMD_NODENAME").is_some()).map(|mib| mib.saturating_mul(1 << 20));
    slurm.into_iter().fold(ifs_daemon::memory().0, u64::min)
}

/// Whether the files in `dir` take memory, or will once it is made.
pub fn is_in_memory(dir: &Path) -> bool {
    dir.ancestors().find_map(|dir| fs::File::open(dir).ok()).is_some_and(|dir| Disk::holding(dir).is_memory())
}

pub struct DiskSpace {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// Measures the file system that holds `dir`, or that will hold it once it is made.
pub fn disk_space(dir: &Path) -> Result<DiskSpace> {
    let info = dir.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok());
    let info = info.with_context(|| format!("cannot measure the space in {dir:?}"))?;
    Ok(DiskSpace { total_bytes: info.f_blocks * info.f_frsize, free_bytes: info.f_bavail * info.f_frsize })
}
