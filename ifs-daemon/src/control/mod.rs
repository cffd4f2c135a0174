//! Carries out the commands that arrive on the daemon's Unix socket, by calling the layers below and the other nodes.

mod drain;
mod dropped;
mod flush;
mod past;
mod slow;
mod socket;
mod status;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use ifs_proto::control::{Answer, Command, Identity, MAX_INODES};
use ifs_proto::{Error, InodeId, NodeId, Result, rpc};
use parking_lot::Mutex;

use crate::Config;
use crate::attach::Attachments;
use crate::checkpoint::Checkpoints;
use crate::cluster::{Cluster, ExitReason};
use crate::monitor::Monitor;
use crate::remake::Remake;
use crate::runtime::clock::{Instant, sleep, timeout};
use crate::tasks::Tasks;
use crate::transfer::Transfer;
use crate::vfs::Vfs;
use socket::Output;
pub use socket::Socket;

const PROGRESS_EVERY: Duration = Duration::from_millis(500);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

rpc! {
    /// Tells a node to stop, and is answered once it has unmounted.
    Stop {} -> ();
}

pub struct Control {
    config: Config,
    cluster: Arc<Cluster>,
    transfer: Arc<Transfer>,
    vfs: Arc<Vfs>,
    attachments: Arc<Attachments>,
    checkpoints: Arc<Checkpoints>,
    monitor: Arc<Monitor>,
    pub(crate) tasks: Arc<Tasks>,
    remake: Arc<Remake>,
    /// Each running command holds this for reading, so that a daemon that ends can let them answer first.
    commands: tokio::sync::RwLock<()>,
    drains: tokio::sync::RwLock<()>,
    /// This is set once the daemon has been told to end.
    ending: AtomicBool,
    unmounted: tokio::sync::watch::Sender<bool>,
    /// Why this node, which is draining, cannot get rid of its bytes.
    drain_trouble: Mutex<Option<Error>>,
}

impl Control {
    pub(crate) fn start(
        config: Config,
        vfs: Arc<Vfs>,
        transfer: Arc<Transfer>,
        attachments: Arc<Attachments>,
        checkpoints: Arc<Checkpoints>,
        tasks: Arc<Tasks>,
        remake: Arc<Remake>,
    ) -> Arc<Self> {
        let (cluster, (commands, drains, unmounted, drain_trouble)) = (transfer.cluster.clone(), Default::default());
        let control = Arc::new(Self {
            config,
            cluster,
            transfer,
            vfs,
            attachments,
            checkpoints,
            monitor: tasks.monitor.clone(),
            tasks,
            remake,
            commands,
            drains,
            ending: AtomicBool::new(false),
            unmounted,
            drain_trouble,
        });
        control.cluster.on(&control, |control, _, Stop {}| async move {
            let _running = control.commands.read().await;
            control.cluster.request_exit(ExitReason::Stopped);
            control.unmounted.subscribe().wait_for(|unmounted| *unmounted).await.map(drop).map_err(Error::failed)
        });
        control.answer_status();
        control.answer_drain();
        control.answer_dropped();
        control.answer_about_past();
        control.cluster.runtime.jobs.spawn("control.drain_when_slow", control.clone().drain_when_slow());
        control
    }

    /// Lets the commands that are running answer. It is called once the mount is gone.
    pub(crate) async fn finish(&self) {
        self.unmounted.send_replace(true);
        drop(self.commands.write().await);
        // Their answers to other nodes are still on their way out.
        sleep(Duration::from_millis(20)).await;
    }

    /// Carries out a command that has come by no socket, and gives the lines of its answer.
    pub async fn answer(&self, command: Command) -> Result<Vec<u8>> {
        let mut lines = Vec::new();
        self.run(command, &mut Output(&mut lines)).await.map(|()| lines)
    }

    /// A command that needs the whole pool ends when that cannot go on, and says why.
    async fn run(&self, command: Command, output: &mut Output<'_>) -> Result<()> {
        use Command::{Attach, Broadcast, Checkpoint, Detach, Drain, Dropped, Figures, Flush, Lost, Refresh, Why};
        let needs_all = matches!(
            command,
            Attach { .. }
                | Broadcast { .. }
                | Checkpoint { .. }
                | Detach { .. }
                | Drain { .. }
                | Dropped
                | Flush { .. }
                | Figures
                | Why { .. }
                | Lost
                | Refresh { .. }
        );
        tokio::select! {
            biased;
            cause = self.cluster.outage(), if needs_all => Err(cause),
            outcome = self.carry_out(command, output) => outcome.map_err(|error| self.cluster.explain(error)),
        }
    }

    async fn carry_out(&self, command: Command, output: &mut Output<'_>) -> Result<()> {
        match command {
            Command::Identify => output.done(self.identity()).await,
            Command::Status => output.done(self.status().await).await,
            Command::Locate { inodes } => output.done(self.transfer.locate(&ids(inodes)?).await?).await,
            Command::Bookings => {
                let mut list = self.monitor.bookings.list(Instant::now());
                list.bookings.extend(self.tasks.bookings());
                output.done(list).await
            }
            Command::Book { seen, bookings } => {
                output.done(self.monitor.bookings.book(seen, bookings, Instant::now())).await
            }
            Command::Slow(change) => output.done(self.monitor.slow_detector.change(change).await?).await,
            Command::Jobs => output.done(self.jobs().await).await,
            Command::Lost => output.done(self.lost().await?).await,
            Command::Attach { source, inode, write_back, in_place, scratch } => {
                let rules = ifs_proto::Rules { in_place, scratch };
                output.done(self.attachments.attach(source.into(), InodeId(inode), write_back, rules).await?).await
            }
            Command::Flush { inodes, within_ms } => {
                self.flush(&ids(inodes)?, within_ms.map(Duration::from_millis), output).await
            }
            Command::Refresh { inode } => output.done(self.attachments.refresh(InodeId(inode)).await?).await,
            Command::Detach { inode } => output.done(self.attachments.detach(InodeId(inode)).await?).await,
            Command::Broadcast { inodes, nodes } => self.broadcast(ids(inodes)?, nodes, output).await,
            // These last as long as the connection, so the socket's own code carries them out.
            Command::Exec(_) | Command::Once { .. } | Command::Remember(_) => Err(Error::Invalid),
            Command::Attribute { task, inodes } => {
                output.done(self.tasks.history.attribute(task, &ids(inodes)?).await?).await
            }
            Command::Why { inode } => output.done(self.tasks.history.why(InodeId(inode)).await?).await,
            Command::Figures => output.done(self.figures().await?).await,
            Command::Tasks => output.done(self.tasks.list_all().await).await,
            Command::StartLaunchers => output.done(self.tasks.start_launchers().await?).await,
            Command::Checkpoint { dir } => output.done(self.checkpoints.save(dir).await?).await,
            Command::Drain { nodes, within } => output.done(self.drain(&nodes, within).await?).await,
            Command::Dropped => output.done(self.dropped().await?).await,
            Command::AnnounceEnding => {
                self.ending.store(true, Relaxed);
                self.tasks.close();
                output.done(()).await
            }
            Command::Stop => output.done(self.stop().await?).await,
        }
    }

    fn identity(&self) -> Identity {
        let Config { name, mount, pool_dir, launcher, checkpoint, .. } = self.config.clone();
        Identity {
            node: name,
            mount: mount.into(),
            pool_dir: pool_dir.into(),
            launcher,
            checkpoint: checkpoint.map(Into::into),
            pid: std::process::id(),
        }
    }

    fn node(&self, name: &str) -> Result<NodeId> {
        let member = self.cluster.routing().view.named(name).map(|member| member.id);
        member.ok_or_else(|| Error::Failed(format!("the pool has no live node {name:?}")))
    }

    async fn broadcast(&self, inodes: Vec<InodeId>, names: Vec<String>, output: &mut Output<'_>) -> Result<()> {
        let nodes = names.iter().map(|name| self.node(name)).collect::<Result<Vec<_>>>()?;
        let count = if nodes.is_empty() { self.cluster.routing().up.len() } else { nodes.len() }.max(1) as u64;
        let report = async {
            loop {
                sleep(PROGRESS_EVERY).await;
                let (mut done_bytes, mut total_bytes) = (0, 0);
                for location in self.transfer.locate(&inodes).await?.into_iter().flatten() {
                    let reached = location.nodes.iter().filter(|(name, _)| names.is_empty() || names.contains(name));
                    done_bytes += reached.map(|(_, bytes)| bytes).sum::<u64>() / count;
                    total_bytes += location.size;
                }
                output.send(Answer::<()>::Progress { done_bytes, total_bytes }).await?;
            }
        };
        tokio::select! {
            outcome = self.transfer.broadcast(inodes.clone(), (!nodes.is_empty()).then_some(nodes)) => outcome?,
            failed = report => return failed,
        }
        output.done(()).await
    }

    async fn stop(&self) -> Result<()> {
        let routing = self.cluster.routing();
        let others = routing.view.live().filter(|member| member.id != routing.me);
        let stops =
            others.map(|member| timeout(STOP_TIMEOUT, self.cluster.call_once(member.id, &Stop {}, Bytes::new())));
        futures_util::future::join_all(stops).await;
        self.cluster.end_pool().await;
        self.cluster.request_exit(ExitReason::Stopped);
        Ok(())
    }
}

fn ids(inodes: Vec<u64>) -> Result<Vec<InodeId>> {
    if inodes.len() > MAX_INODES {
        return Err(Error::Failed(format!("more than {MAX_INODES} files in one request")));
    }
    Ok(inodes.into_iter().map(InodeId).collect())
}
