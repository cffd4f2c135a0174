//! The daemons, and what the test is doing to each.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, thread};

use ifs_client::{Client, Mount, NodeState, Status};
use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use crate::common::clean_command;
use crate::network::Network;

/// The program under test.
fn program() -> PathBuf {
    let named = env::var_os("IFS_BIN").unwrap_or(env!("CARGO_BIN_EXE_ifs").into());
    fs::canonicalize(named).expect("IFS_BIN must be the path of ifs")
}

/// Runs a command that must succeed, and gives its output.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} ended with {}\n{out}{err}", output.status);
    out.into()
}

/// The `ifs` command with a deadline, for the pool at `seat`.
pub fn ifs(seat: &Seat) -> Command {
    let mut command = clean_command("timeout");
    command.arg("60").arg(program()).env("IFS_MOUNT", &seat.mount);
    command
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let begun = Instant::now();
    while !holds() {
        assert!(begun.elapsed() < Duration::from_secs(60), "not within 60 s: {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

/// A condition that comes and goes: a count that is odd while it holds.
#[derive(Default)]
pub struct Spell(AtomicU64);

impl Spell {
    pub fn set(&self, holds: bool) {
        self.0.fetch_add(u64::from(self.holds() != holds), SeqCst);
    }

    pub fn holds(&self) -> bool {
        self.mark() % 2 == 1
    }

    pub fn mark(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn held_since(&self, mark: u64) -> bool {
        mark % 2 == 1 || self.mark() != mark
    }
}

/// A place for one daemon, which keeps its name and store when that is restarted.
#[derive(Default)]
pub struct Seat {
    pub mount: PathBuf,
    /// Calls on it may fail.
    pub absent: Spell,
    /// Its locks, and its work that is not synced, may vanish.
    pub dying: Spell,
    /// It is rejoining, so a directory's fsync says nothing of changes from before.
    pub returning: Spell,
}

pub struct Cluster {
    pub seats: Arc<Vec<Seat>>,
    pub network: Option<Network>,
    founders: usize,
    /// In the order of joining.
    daemons: Vec<(usize, Child)>,
    dir: TempDir,
}

impl Cluster {
    pub fn start(seats: usize, founders: usize, network: Option<Network>) -> Self {
        let dir = tempfile::Builder::new().prefix("ifs-faults").tempdir().unwrap();
        let seat =
            |seat| Seat { mount: dir.path().canonicalize().unwrap().join(format!("n{seat}")), ..Seat::default() };
        let seats = Arc::new((0..seats).map(seat).collect());
        let mut cluster = Self { seats, network, founders, daemons: Vec::new(), dir };
        cluster.seats.iter().for_each(|seat| seat.absent.set(true));
        (0..founders).for_each(|seat| cluster.spawn(seat));
        cluster.settle();
        cluster
    }

    pub fn members(&self) -> Vec<usize> {
        self.daemons.iter().map(|daemon| daemon.0).collect()
    }

    pub fn spawn(&mut self, seat: usize) {
        let (mut command, address) = match &self.network {
            Some(network) => (network.command(seat, &program()), Network::address(seat)),
            None => (clean_command(program()), "127.0.0.1".into()),
        };
        let log = File::options().create(true).append(true).open(self.log(seat)).unwrap();
        command.current_dir(&self.dir).env("IFS_LOG", "info").stdout(log.try_clone().unwrap()).stderr(log);
        // glibc cannot give back the free end of any arena but the first, which would look like growth.
        command.env("MALLOC_ARENA_MAX", "1");
        command.args(["daemon", "--pool", "pool", "--ram", "ram", "--ram-size", "256MiB", "--replicas", "2"]);
        command.args(["--name", &format!("n{seat}"), "--listen", &address, "--expect", &self.founders.to_string()]);
        self.daemons.push((seat, command.arg("--mount").arg(&self.seats[seat].mount).spawn().unwrap()));
    }

    /// A folder outside the pool.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn pid(&self, seat: usize) -> Pid {
        Pid::from_child(&self.daemons.iter().find(|daemon| daemon.0 == seat).unwrap().1)
    }

    pub fn signal(&self, seat: usize, signal: Signal) {
        rustix::process::kill_process(self.pid(seat), signal).unwrap();
    }

    pub fn reap(&mut self, seat: usize) -> ExitStatus {
        let at = self.daemons.iter().position(|daemon| daemon.0 == seat).unwrap();
        eventually("the daemon ends", || self.daemons[at].1.try_wait().unwrap().is_some());
        self.daemons.remove(at).1.wait().unwrap()
    }

    pub fn drain(&self, seat: usize, asked: usize) {
        succeed(ifs(&self.seats[asked]).args(["drain", &format!("n{seat}")]));
    }

    /// How often the pool has taken the seat's daemon for dead while it lived.
    pub fn rejoins(&self, seat: usize) -> usize {
        fs::read_to_string(self.log(seat)).unwrap().matches("rejoining").count()
    }

    pub fn await_death(&self, seat: usize) {
        let witness = self.members().into_iter().find(|&other| other != seat).unwrap();
        let is_down = |node: &ifs_client::Node| node.name == format!("n{seat}") && node.state == NodeState::Down;
        eventually("the node is down", || self.status(witness).is_some_and(|status| status.nodes.iter().any(is_down)));
    }

    /// Waits until every daemon serves and any one may die. From then on nothing is excused.
    pub fn settle(&self) {
        let is_whole = |status: Status| {
            let serving = status.nodes.iter().filter(|node| node.state != NodeState::Down && node.mounted);
            status.degraded == 0 && serving.count() == self.daemons.len()
        };
        for seat in self.members() {
            eventually("nothing is degraded", || self.status(seat).is_some_and(is_whole));
        }
        for seat in self.members().into_iter().map(|seat| &self.seats[seat]) {
            [&seat.absent, &seat.dying, &seat.returning].into_iter().for_each(|spell| spell.set(false));
        }
    }

    fn status(&self, seat: usize) -> Option<Status> {
        let mount = Mount::all().unwrap().into_iter().find(|mount| mount.path() == self.seats[seat].mount)?;
        Client::connect(mount).ok()?.status().ok()
    }

    fn log(&self, seat: usize) -> PathBuf {
        self.dir.path().join(format!("n{seat}.log"))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for (_, daemon) in &mut self.daemons {
            let _ = daemon.kill();
        }
        for (_, daemon) in &mut self.daemons {
            let _ = daemon.wait();
        }
        for seat in self.seats.iter() {
            let _ = Command::new("fusermount3").args(["-u", "-z"]).arg(&seat.mount).output();
        }
        if thread::panicking() {
            self.dir.disable_cleanup(true);
            println!("the daemons' logs are in {:?}", self.dir.path());
        }
    }
}
