//! The daemons of a simulated pool: starting, killing and draining them, and giving them commands.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use ifs_daemon::{Attached, Config, ExitReason, HistoryConfig, Node, TierConfig};
use ifs_proto::control::{Answer, Command, LauncherKind, LostFile, NodeState, PoolStatus};
use ifs_proto::{Error, NodeId, Phase, Result};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::chance::{one_in, pick, trace};
use crate::kernel::Kernel;
use crate::machine::Machine;
use crate::network::Network;

/// The folder that is written back, in the mount and in the run's directory.
pub const TARGET: &str = "out";
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Setup {
    pub nodes: usize,
    pub nodes_per_host: usize,
    pub replicas: u8,
    pub ram_bytes: u64,
    pub ssd_bytes: Option<u64>,
    pub writes_back: bool,
    /// As `--replicas auto` takes it.
    pub mtbf: Option<Duration>,
}

impl Setup {
    pub fn of(nodes: usize) -> Self {
        Self {
            nodes,
            nodes_per_host: 1,
            replicas: 1,
            ram_bytes: 256 << 20,
            ssd_bytes: None,
            writes_back: false,
            mtbf: None,
        }
    }
}

#[derive(Clone)]
pub struct Daemon {
    pub machine: Arc<Machine>,
    pub node: Arc<Node>,
    pub kernel: Arc<Kernel>,
    pub mount: PathBuf,
    port: u16,
}

impl Daemon {
    pub fn member(&self) -> NodeId {
        self.node.routing().me
    }

    pub async fn command<T: DeserializeOwned>(&self, command: Command) -> Result<T> {
        let control = self.node.control.clone();
        let lines = self.node.runtime.jobs.spawn("control.connection", async move { control.answer(command).await });
        let lines = lines.await??;
        match serde_json::from_slice(lines.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default()) {
            Ok(Answer::Done(value)) => Ok(value),
            _ => Err(Error::failed(String::from_utf8_lossy(&lines))),
        }
    }

    pub async fn status(&self) -> PoolStatus {
        self.command(Command::Status).await.expect("status")
    }

    pub async fn lost(&self) -> Result<Vec<String>> {
        let files: Vec<LostFile> = self.command(Command::Lost).await?;
        Ok(files.into_iter().map(|file| file.path.to_string_lossy().into()).collect())
    }

    pub async fn used_bytes(&self) -> u64 {
        let reports = self.status().await.nodes.into_iter().filter_map(|node| node.report);
        reports.map(|report| report.ram.used_bytes + report.ssd.used_bytes).sum()
    }
}

pub struct Pool {
    pub setup: Setup,
    pub dir: PathBuf,
    pub network: Arc<Network>,
    /// Those that have mounted and not ended, by seat. A seat keeps its name and its store.
    daemons: Mutex<BTreeMap<usize, Daemon>>,
    /// The port that each seat had last.
    ports: Mutex<BTreeMap<usize, u16>>,
    next_port: AtomicU16,
    restores: AtomicU32,
}

/// Waits for something that must come about.
pub async fn eventually<F: Future<Output = bool>>(what: &str, holds: impl Fn() -> F) {
    let begun = Instant::now();
    while !holds().await {
        assert!(begun.elapsed() < PATIENCE, "not within {PATIENCE:?}: {what}");
        sleep(Duration::from_millis(150).max(begun.elapsed() / 20)).await;
    }
}

impl Pool {
    pub async fn start(dir: &Path, setup: Setup) -> Arc<Self> {
        let (network, daemons, ports, restores) = Default::default();
        let pool = Self { setup, dir: dir.into(), network, daemons, ports, next_port: AtomicU16::new(1), restores };
        pool.network.change(|conditions| conditions.delay_ms = 1);
        std::fs::create_dir(dir.join(TARGET)).unwrap();
        pool.found(pool.setup.nodes).await;
        if pool.setup.writes_back {
            let (daemon, source, scratch) = (pool.any(), dir.join(TARGET).into(), Vec::new());
            daemon.kernel.mkdir(TARGET).await.expect("the target's directory");
            let inode = daemon.kernel.stat(TARGET).await.expect("the target's directory").id.0;
            let attach = Command::Attach { source, inode, write_back: true, in_place: false, scratch };
            daemon.command::<()>(attach).await.expect("the target is attached");
            daemon.kernel.sync_names().await.expect("the target is attached");
        }
        Arc::new(pool)
    }

    async fn found(&self, nodes: usize) {
        let first = self.open(0, nodes).await;
        let others = (1..nodes).map(|seat| async move { self.mount(self.open(seat, nodes).await).await });
        tokio::join!(self.mount(first), join_all(others));
        self.settle().await;
    }

    /// Kills all daemons, and starts others from the checkpoint.
    pub async fn restore(&self, nodes: usize) {
        for seat in self.seats() {
            self.kill(seat).await;
        }
        self.restores.fetch_add(1, Relaxed);
        self.found(nodes).await;
    }

    pub fn checkpoint_dir(&self) -> PathBuf {
        self.dir.join("saved")
    }

    pub fn store_dir(&self, seat: usize) -> PathBuf {
        self.dir.join(format!("store{}-{seat}", self.restores.load(Relaxed)))
    }

    async fn open(&self, seat: usize, expect: usize) -> Daemon {
        let (setup, restores) = (&self.setup, self.restores.load(Relaxed));
        let tier = |name, size_bytes| TierConfig { dir: self.store_dir(seat).join(name), size_bytes };
        let (name, source) = (TARGET.into(), self.dir.join(TARGET));
        let target = Attached { name, source, writable: true, in_place: false, scratch: Vec::new() };
        let config = Config {
            pool_dir: self.dir.join(format!("pool{restores}")),
            mount: self.dir.join("mount"),
            name: format!("n{seat}"),
            listen: [0; 4].into(),
            ports: None,
            expect: expect as u32,
            join_timeout: PATIENCE,
            ram: tier("ram", setup.ram_bytes),
            ssd: setup.ssd_bytes.map(|bytes| tier("ssd", bytes)),
            unnamed_store: false,
            replicas: setup.replicas,
            buffer_writes: false,
            allow_other: false,
            labels: Vec::new(),
            launcher: LauncherKind::Local,
            slow: Default::default(),
            tasks: Default::default(),
            history: HistoryConfig { dir: self.dir.clone(), remake: false, mtbf: setup.mtbf },
            global_calls: 16,
            write_back_delay: Duration::from_millis(300),
            attachments: Vec::from_iter(setup.writes_back.then_some(target)),
            restore: (restores > 0).then(|| self.checkpoint_dir()),
            generation: None,
            checkpoint: None,
        };
        let machine = Arc::new(Machine { seat, host: seat / setup.nodes_per_host, ..Machine::default() });
        let earlier = self.ports.lock().get(&seat).copied().filter(|_| one_in(3));
        let port = earlier.unwrap_or_else(|| self.next_port.fetch_add(1, Relaxed));
        let node = Node::simulated(config, machine.clone(), |jobs| self.network.plug_in(port, machine.clone(), jobs));
        let node = node.await.unwrap_or_else(|error| panic!("n{seat} cannot start: {error:#}"));
        Daemon { machine, kernel: Kernel::mount(node.clone()), node, mount: self.dir.join("mount"), port }
    }

    async fn mount(&self, daemon: Daemon) {
        let (seat, node) = (daemon.machine.seat, daemon.node.clone());
        let joined = daemon.node.runtime.jobs.spawn("node.join", async move { node.join().await }).await;
        joined.unwrap().unwrap_or_else(|error| panic!("n{seat} cannot join: {error:#}"));
        trace!("n{seat} has joined as {}", daemon.member());
        self.ports.lock().insert(seat, daemon.port);
        self.daemons.lock().insert(seat, daemon);
    }

    pub async fn join(&self, seat: usize) {
        self.mount(self.open(seat, 1).await).await;
    }

    pub fn seats(&self) -> Vec<usize> {
        self.daemons.lock().keys().copied().collect()
    }

    pub fn daemons(&self) -> Vec<Daemon> {
        self.daemons.lock().values().cloned().collect()
    }

    pub fn daemon(&self, seat: usize) -> Daemon {
        self.daemons.lock()[&seat].clone()
    }

    pub fn any(&self) -> Daemon {
        pick(&self.daemons())
    }

    /// Whether some node knows that this member has been declared dead.
    pub fn has_died(&self, member: NodeId) -> bool {
        let views = self.daemons().into_iter().map(|daemon| daemon.node.routing());
        views.into_iter().any(|now| member < now.view.next_id && !now.view.is_live(member))
    }

    pub fn set_stopped(&self, seat: usize, is_stopped: bool) {
        self.daemon(seat).machine.set_stopped(is_stopped);
        self.network.change(|_| {});
    }

    pub async fn kill(&self, seat: usize) {
        let daemon = self.daemons.lock().remove(&seat).expect("a running daemon");
        // What is left of the daemon in this process has the store open, so the next one gets a copy.
        let (store, old) = (self.store_dir(seat), self.dir.join("killed"));
        std::fs::rename(&store, &old).unwrap();
        assert!(std::process::Command::new("cp").arg("-a").args([&old, &store]).status().unwrap().success());
        std::fs::remove_dir_all(old).unwrap();
        daemon.node.halt().await;
    }

    /// Ends a daemon that is being drained, when it has left the pool.
    pub async fn retire(&self, seat: usize) {
        let daemon = self.daemon(seat);
        assert_eq!(daemon.node.exit_reason().await, ExitReason::Drained);
        self.daemons.lock().remove(&seat);
        daemon.node.stop().await;
    }

    /// Waits until every daemon serves and any one may die.
    pub async fn settle(&self) {
        eventually("the pool is whole", || async {
            let (daemons, asked) = (self.daemons(), self.any());
            let routing = asked.node.routing();
            let agrees = |daemon: &Daemon| daemon.node.routing().view.epoch == routing.view.epoch;
            if routing.view.phase != Phase::Steady || !daemons.iter().all(agrees) {
                return false;
            }
            if join_all(daemons.iter().map(|daemon| daemon.kernel.sync_names())).await.iter().any(Result::is_err) {
                return false;
            }
            let status = asked.status().await;
            let serving = status.nodes.iter().filter(|node| node.state != NodeState::Down);
            let is_whole = serving.map(|node| node.report.is_some()).eq(daemons.iter().map(|_| true));
            // A lost file is degraded for as long as it exists.
            is_whole
                && (status.degraded == 0 || asked.lost().await.is_ok_and(|lost| lost.len() as u64 >= status.degraded))
        })
        .await;
    }
}
