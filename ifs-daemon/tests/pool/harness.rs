//! Nodes with a runtime each, so that one can be killed, and their commands.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use ifs_daemon::{Attached, Config, Node, Socket, TierConfig};
use ifs_proto::control::{Answer, Command, LauncherKind, LostFile, NodeReport, PoolStatus, Saved};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tempfile::TempDir;
use tokio::runtime::{Builder, Handle, Runtime};

pub const MIB: usize = 1 << 20;
const WORKERS: usize = 2;
const DEADLINE: Duration = Duration::from_secs(60);

/// `IFS_TEST_SEED`, or the same on every run. Printed, so that a failure shows it.
pub fn seed() -> u64 {
    let seed = std::env::var("IFS_TEST_SEED").map_or(1, |seed| seed.parse().expect("IFS_TEST_SEED is a number"));
    println!("IFS_TEST_SEED={seed}");
    seed
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let begun = Instant::now();
    while !holds() {
        assert!(begun.elapsed() < DEADLINE, "not within {DEADLINE:?}: {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

/// Runs `work` for each item at once.
pub fn together<I: Send, T: Send>(items: impl IntoIterator<Item = I>, work: impl Fn(I) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub struct Daemon {
    pub name: String,
    pub node: Arc<Node>,
    pub store: PathBuf,
    socket: Socket,
    handle: Handle,
    runtime: Mutex<Option<Runtime>>,
}

impl Daemon {
    #[track_caller]
    pub fn run<T>(&self, call: impl Future<Output = T>) -> T {
        self.handle.block_on(async { tokio::time::timeout(DEADLINE, call).await }).expect("a call hangs")
    }

    /// To the others the node falls silent, as when its host dies.
    pub fn kill(&self) {
        drop(self.runtime.lock().take());
    }

    /// Stops the node's threads until the guard is dropped.
    pub fn pause(&self) -> impl Sized {
        let gate = Arc::new(tokio::sync::RwLock::new(()));
        let closed = gate.clone().try_write_owned().unwrap();
        let stopped = Arc::new(Barrier::new(WORKERS + 1));
        for _ in 0..WORKERS {
            let (gate, stopped) = (gate.clone(), stopped.clone());
            self.handle.spawn(async move {
                stopped.wait();
                while gate.try_read().is_err() {
                    thread::sleep(Duration::from_millis(20));
                }
            });
        }
        stopped.wait();
        closed
    }

    pub fn command<T: DeserializeOwned>(&self, command: Command) -> Result<T, String> {
        let mut stream = UnixStream::connect(&self.socket.path).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        writeln!(stream, "{}", serde_json::to_string(&command).unwrap()).unwrap();
        let mut answers = BufReader::new(stream).lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap());
        let outcome = answers.find_map(|answer| match answer {
            Answer::Progress { .. } => None,
            Answer::Done(value) => Some(Ok(value)),
            Answer::Failed(cause) => Some(Err(cause)),
        });
        outcome.expect("no answer")
    }

    pub fn status(&self) -> PoolStatus {
        self.command(Command::Status).unwrap()
    }

    pub fn used_bytes(&self) -> usize {
        self.status().nodes.into_iter().filter_map(|node| node.report).map(|node| node.ram.used_bytes as usize).sum()
    }

    /// The sum of a figure over all nodes.
    pub fn total(&self, figure: fn(&NodeReport) -> u64) -> u64 {
        self.status().nodes.iter().flat_map(|node| &node.report).map(figure).sum()
    }

    pub fn lost(&self) -> Vec<PathBuf> {
        self.command::<Vec<LostFile>>(Command::Lost).unwrap().into_iter().map(|file| file.path.into()).collect()
    }

    #[track_caller]
    pub fn settle(&self) {
        eventually("nothing is degraded", || self.status().degraded == 0);
    }

    /// Ends the daemons as their processes would end, and removes their stores.
    pub fn drain(&self, leaving: &[&Arc<Daemon>]) -> Result<(), String> {
        self.command::<()>(Command::Drain {
            nodes: leaving.iter().map(|node| node.name.clone()).collect(),
            within: Vec::new(),
        })?;
        for daemon in leaving {
            assert_eq!(daemon.run(daemon.node.exit_reason()), ifs_daemon::ExitReason::Drained);
            daemon.run(daemon.node.stop());
            daemon.kill();
        }
        Ok(())
    }
}

impl Drop for Daemon {
    /// The others would take a node with a panic for dead, and the test might pass all the same.
    fn drop(&mut self) {
        let panicked = self.node.runtime.jobs.panicked();
        assert!(thread::panicking() || panicked.is_none(), "the job {panicked:?} of {} panicked", self.name);
    }
}

pub struct Pool {
    /// The first founded the pool, and leads it.
    pub nodes: Vec<Arc<Daemon>>,
    replicas: u8,
    ram_bytes: usize,
    delay: Duration,
    /// What the command line of the next restore attaches.
    pub attachments: Vec<Attached>,
    /// Counts restarts.
    life: u32,
    dir: TempDir,
}

impl Pool {
    pub fn new(count: usize) -> Self {
        Self::with(count, 1, 128 * MIB)
    }

    pub fn with(count: usize, replicas: u8, ram_bytes: usize) -> Self {
        Self::with_delay(count, replicas, ram_bytes, Duration::from_secs(1))
    }

    pub fn with_delay(count: usize, replicas: u8, ram_bytes: usize, delay: Duration) -> Self {
        let (nodes, attachments) = Default::default();
        let mut pool = Self { nodes, replicas, ram_bytes, delay, attachments, life: 0, dir: TempDir::new().unwrap() };
        pool.start(count);
        pool
    }

    fn start(&mut self, count: usize) {
        // The modes of what the tests and write-back make must not depend on who runs them.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        let opened: Vec<_> = (0..count).map(|number| self.open(&format!("n{number}"), count)).collect();
        together(&opened, |daemon| daemon.run(daemon.node.join()).unwrap());
        self.nodes = opened;
    }

    pub fn checkpoint(&self) {
        self.nodes[0].command::<Saved>(Command::Checkpoint { dir: self.path("saved").into() }).unwrap();
    }

    /// Kills all nodes, and starts `count` new ones from the checkpoint.
    pub fn restore(&mut self, count: usize) {
        self.nodes.iter().for_each(|node| node.kill());
        self.life += 1;
        self.start(count);
    }

    pub fn join(&self, name: &str) -> Arc<Daemon> {
        let daemon = self.open(name, 1);
        daemon.run(daemon.node.join()).unwrap();
        daemon
    }

    /// Starts a killed node on a copy of its store, since this process still has the lock on the original.
    pub fn revive(&self, killed: &Daemon) -> Arc<Daemon> {
        let original = killed.store.with_extension("locked");
        std::fs::rename(&killed.store, &original).unwrap();
        assert!(
            std::process::Command::new("cp").arg("-a").args([&original, &killed.store]).status().unwrap().success()
        );
        self.join(&killed.name)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    fn open(&self, name: &str, expect: usize) -> Arc<Daemon> {
        let config = Config {
            global_calls: 128,
            tasks: Default::default(),
            history: Default::default(),
            write_back_delay: self.delay,
            attachments: self.attachments.clone(),
            generation: None,
            pool_dir: self.path(format!("pool{}", self.life)),
            mount: self.path("mount"),
            name: name.into(),
            listen: [127, 0, 0, 1].into(),
            expect: expect as u32,
            join_timeout: DEADLINE,
            ram: TierConfig { dir: self.path(name), size_bytes: self.ram_bytes as u64 },
            ssd: None,
            unnamed_store: false,
            ports: None,
            replicas: self.replicas,
            buffer_writes: false,
            allow_other: false,
            labels: Vec::new(),
            launcher: LauncherKind::Local,
            restore: (self.life > 0).then(|| self.path("saved")),
            checkpoint: None,
            slow: Default::default(),
        };
        let runtime = Builder::new_multi_thread().worker_threads(WORKERS).enable_all().build().unwrap();
        let node = runtime.block_on(Node::open(config)).unwrap();
        let socket = runtime.block_on(async { Socket::listen(node.control.clone()) }).unwrap();
        let (handle, runtime) = (runtime.handle().clone(), Mutex::new(Some(runtime)));
        Arc::new(Daemon { name: name.into(), node, store: self.path(name), socket, handle, runtime })
    }
}
