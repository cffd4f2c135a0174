//! The processes of this machine, as `/proc` shows them, and the tree of those that one command has started.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Pid, Signal};

use crate::machine;

/// How often to look whether processes have ended. Most of them are not this one's children, so no signal tells.
pub const POLL: Duration = Duration::from_millis(100);

/// The names of a resident launcher, of a task's parent, and of that parent once only the task's orphans are left.
pub const LAUNCHER: &CStr = c"ifs-launcher";
pub const TASK_PARENT: &CStr = ifs_daemon::PARENT_NAME;
pub const ORPHANS_PARENT: &CStr = c"ifs-orphans";

/// A process that was alive when it was read.
#[derive(Clone)]
pub struct Process {
    pub pid: Pid,
    pub name: String,
    pub group: Option<Pid>,
    parent: Option<Pid>,
    /// In clock ticks since boot. It tells the process from a later one with the same id.
    started: u64,
}

impl Process {
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(entry.file_name().to_str()?.parse().ok()?))
    }

    /// Gives `None` if the process has ended, even if its parent has not collected it yet.
    pub fn read(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        let id = |at: usize| Pid::from_raw(fields.get(at)?.parse::<i32>().ok()?.max(0));
        let (pid, started) = (Pid::from_raw(pid.try_into().ok()?)?, fields.get(19)?.parse().ok()?);
        (fields[0] != "Z").then(|| Self { pid, name: name.into(), parent: id(1), group: id(2), started })
    }

    fn file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid.as_raw_nonzero()).into()
    }

    pub fn rename_own(name: &CStr) {
        let _ = rustix::thread::set_name(name);
    }

    pub fn is_named(&self, name: &CStr) -> bool {
        self.name.as_bytes() == name.to_bytes()
    }

    /// Whether it is this user's.
    pub fn is_own(&self) -> bool {
        self.file("").metadata().is_ok_and(|info| info.uid() == rustix::process::geteuid().as_raw())
    }

    pub fn start_time(&self) -> SystemTime {
        let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().unwrap_or_default();
        let started = Duration::from_secs(self.started) / rustix::param::clock_ticks_per_second() as u32;
        SystemTime::now() - Duration::saturating_sub(uptime, started)
    }

    pub fn arguments(&self) -> Vec<OsString> {
        let line = fs::read(self.file("cmdline")).unwrap_or_default();
        line.split(|&byte| byte == 0).map(|word| OsStr::from_bytes(word).into()).collect()
    }

    /// Whether it passes signals on to what runs below it.
    fn relays_signals(&self) -> bool {
        self.name == "slurmstepd" || !self.is_named(LAUNCHER) && !self.is_named(ORPHANS_PARENT) && self.is_ifs()
    }

    /// Whether it runs this same program.
    pub fn is_ifs(&self) -> bool {
        fs::read_link(self.file("exe")).is_ok_and(|program| machine::own_program().is_ok_and(|own| own == program))
    }

    /// Whether its command line ends with these words.
    pub fn has_last_arguments(&self, words: &[&str]) -> bool {
        let wanted = format!("\0{}\0", words.join("\0"));
        fs::read(self.file("cmdline")).is_ok_and(|line| line.ends_with(wanted.as_bytes()))
    }

    /// Whether it was started with this variable in its environment.
    pub fn has_variable(&self, Variable { name, value }: &Variable) -> bool {
        let wanted = format!("{name}={value}");
        fs::read(self.file("environ")).is_ok_and(|all| all.split(|&byte| byte == 0).any(|it| it == wanted.as_bytes()))
    }

    /// Whether its program, its working directory or one of its open files lies in `dir`.
    pub fn uses(&self, dir: &Path) -> bool {
        let descriptors = fs::read_dir(self.file("fd")).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut links = [self.file("cwd"), self.file("exe")].into_iter().chain(descriptors);
        links.any(|link| fs::read_link(link).is_ok_and(|goal| goal.starts_with(dir)))
    }

    pub fn ignores(&self, signal: Signal) -> bool {
        let status = fs::read_to_string(self.file("status")).unwrap_or_default();
        let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        mask.is_some_and(|mask| mask & 1 << (signal.as_raw() - 1) != 0)
    }

    /// A process that has ended meanwhile is no error.
    pub fn signal(&self, signal: Signal) {
        let _ = rustix::process::kill_process(self.pid, signal);
    }
}

/// An environment variable by which related processes are recognised.
#[derive(Clone)]
pub struct Variable {
    pub name: &'static str,
    pub value: String,
}

impl Variable {
    /// Marks everything that the command of one `ifs run` starts, on every node.
    pub const RUN: &str = "IFS_RUN_ID";
    /// Marks everything that one step or login starts.
    pub const TASK: &str = "IFS_TASK_ID";
    /// Lists the ids of the resident launchers' tasks within which a process runs, the outermost first.
    pub const TASK_CHAIN: &str = "IFS_TASKS";

    /// A value that no other run or task has.
    pub fn unique_value() -> String {
        let now = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        format!("{:x}-{:x}", std::process::id(), now.as_nanos())
    }
}

/// A command and all that it has started on this machine.
///
/// A process belongs to it if its parent does, or if it has inherited the marker. The marker finds orphans, and the
/// parent finds those that have cleared their environment.
pub struct ProcessTree {
    /// Without one, the members are this process's own descendants.
    marker: Option<Variable>,
    /// The id and start time of every member seen so far.
    known: HashSet<(Pid, u64)>,
}

impl ProcessTree {
    pub fn new(root: Option<u32>, marker: Variable) -> Self {
        let known = root.and_then(Process::read).map(|root| (root.pid, root.started));
        Self { marker: Some(marker), known: known.into_iter().collect() }
    }

    /// For a process that adopts orphans, and so needs no marker.
    pub fn below_this_process() -> Self {
        Self { marker: None, known: HashSet::new() }
    }

    /// The live members, oldest first, each with whether signals should be sent to it from here.
    fn members(&mut self) -> Vec<(Process, bool)> {
        let own = rustix::process::getpid();
        let all: HashMap<_, _> = Process::all().filter(|it| it.pid != own).map(|it| (it.pid, it)).collect();
        let is_seed = |it: &&Process| match &self.marker {
            Some(marker) => self.known.contains(&(it.pid, it.started)) || it.has_variable(marker) && !it.is_ifs(),
            None => it.parent == Some(own),
        };
        let seeds: HashSet<_> = all.values().filter(is_seed).map(|seed| seed.pid).collect();
        let mut members = Vec::new();
        for process in all.values() {
            let lineage = std::iter::successors(Some(process), |child| all.get(&child.parent?)).take(all.len());
            if lineage.clone().any(|ancestor| seeds.contains(&ancestor.pid)) {
                // `ifs exec` and Slurm pass signals on to what runs below them, and a second copy would cut short
                // the clean-up that the first one began.
                let is_relayed = lineage.skip(1).any(Process::relays_signals);
                members.push((process.clone(), !is_relayed));
            }
        }
        members.sort_by_key(|(member, _)| (member.started, member.pid.as_raw_nonzero()));
        self.known = members.iter().map(|(member, _)| (member.pid, member.started)).collect();
        members
    }

    /// Signals the chosen members. Parents come first, so that they do not take a child's end for its own failure.
    pub fn signal(&mut self, signal: Signal, chosen: impl Fn(&Process) -> bool) {
        for (member, _) in self.members().iter().filter(|(member, is_direct)| *is_direct && chosen(member)) {
            member.signal(signal);
        }
    }

    pub fn has_ended(&mut self) -> bool {
        self.members().is_empty()
    }

    pub fn kill(&mut self) {
        for (member, _) in self.members() {
            // srun takes its step along on SIGTERM, but not on SIGKILL.
            member.signal(if member.name == "srun" { Signal::TERM } else { Signal::KILL });
        }
    }

    /// Sends SIGTERM, and kills what has not ended within `grace`.
    pub fn terminate(&mut self, grace: Duration) {
        let begun = Instant::now();
        self.signal(Signal::TERM, |_| true);
        while !self.has_ended() && begun.elapsed() < grace {
            thread::sleep(POLL);
        }
        self.kill();
    }
}
