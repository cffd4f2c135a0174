//! The mount point: checking it, mounting on it, and unmounting.

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use fuser::{MountOption, Session, SessionACL};
use ifs_daemon::vfs::Kernel;
use ifs_daemon::{Config, Mount, Node, runtime};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use tokio::sync::oneshot;

use crate::adapter::Adapter;
use crate::device::Device;
use crate::fusermount;
use crate::notify::Notifier;
use crate::relay::Relay;

/// Unmounts when dropped.
pub struct Mounted {
    point: PathBuf,
    kernel: Arc<Notifier>,
    /// `None` once someone else has unmounted it.
    session: Option<oneshot::Receiver<std::io::Result<()>>>,
}

impl Mount for Mounted {
    /// Refuses what would fail or hide files later, before the other nodes count on this one.
    fn prepare(point: &Path) -> Result<()> {
        fs::File::options()
            .read(true)
            .write(true)
            .open("/dev/fuse")
            .map_err(|error| anyhow!("cannot open /dev/fuse: {error}; run `ifs doctor`"))?;
        let check = || -> Result<()> {
            let is_dead = || {
                rustix::fs::statfs(point)
                    .is_err_and(|error| [rustix::io::Errno::NOTCONN, rustix::io::Errno::CONNABORTED].contains(&error))
            };
            if is_dead() {
                let real = point
                    .parent()
                    .and_then(|parent| parent.canonicalize().ok())
                    .zip(point.file_name())
                    .map(|(parent, name)| parent.join(name));
                let real =
                    real.map(|real| fs::read_link(&real).map_or(real.clone(), |target| real.with_file_name(target)));
                let dead = ifs_client::Mount::all()?.into_iter().find(|mount| Some(mount.path()) == real.as_deref());
                fusermount::detach(dead.context("it is busy with another program's dead mount")?.path())?;
            }
            fs::create_dir_all(point)?;
            let device = |path: &Path| {
                rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
                    .map(|info| (info.stx_dev_major, info.stx_dev_minor))
            };
            ensure!(device(point)? == device(&point.join(".."))?, "it is busy: something is mounted there");
            ensure!(fs::read_dir(point)?.next().is_none(), "it is not empty");
            Ok(())
        };
        check().with_context(|| format!("cannot use the mount point {point:?}"))
    }

    fn new(config: &Config, node: &Node, socket: &Path) -> Result<Self> {
        let mut options = fuser::Config::default();
        // Commands find the daemon through the mount table, which answers even when the mount does not.
        options.mount_options = vec![
            MountOption::FSName(socket.to_string_lossy().into()),
            MountOption::CUSTOM("subtype=ifs".into()),
            MountOption::NoAtime,
        ];
        options.n_threads = Some(runtime::thread_count());
        if config.allow_other {
            options.acl = SessionACL::All;
            options.mount_options.push(MountOption::DefaultPermissions);
        }
        let (point, device) = (config.mount.canonicalize()?, Arc::new(Device::default()));
        let session = Session::new(Adapter::new(node, device.clone()), &point, &options);
        let session = session
            .map_err(|error| anyhow!("cannot mount at {point:?}: {}; run `ifs doctor`", error.to_string().trim()))?;
        device.set(session.as_fd().try_clone_to_owned()?);
        let relay = Relay::start(session.as_fd()).context("cannot start the relay to the kernel")?;
        let kernel = Arc::new(Notifier::new(relay, device, socket.into(), node.runtime.jobs.clone()));
        node.vfs.set_kernel(kernel.clone());
        let (ended, receiver) = oneshot::channel();
        std::thread::Builder::new().name("fuse".into()).spawn(move || ended.send(session.run()))?;
        Ok(Self { point, kernel, session: Some(receiver) })
    }

    async fn ended(&mut self) -> Result<()> {
        let Some(session) = &mut self.session else { return Ok(()) };
        let outcome = session.await;
        self.session = None;
        outcome?.context("the kernel's connection failed")
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        // Once it has been detached, the next pool may be using the point.
        if self.session.is_some() && self.kernel.is_mounted() {
            let _ = fusermount::detach(&self.point);
        }
    }
}
