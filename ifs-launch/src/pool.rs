//! Starts a pool for `ifs run` and `ifs up`, and holds their end of the connection to its supervisor.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ifs_client::Mount;
use ifs_proto::control::LauncherKind;
use parking_lot::Mutex;
use rustix::process::Signal;

use crate::grace::Grace;
use crate::launcher::Route;
use crate::processes::Variable;
use crate::protocol::{Event, Order, Request};
use crate::settings::{AbsolutePath, Attachment, Settings};
use crate::signals::{self, Caught};
use crate::task::Target;
use crate::{json_lines, machine, remote_pool, terminal};

/// Where to start a pool, and with what.
pub struct Launch {
    pub launcher: LauncherKind,
    /// These are node names or, for ssh, destinations.
    pub hosts: Vec<String>,
    pub attachments: Vec<Attachment>,
    pub settings: Settings,
}

/// A running pool, which ends with this process unless it is released.
pub struct Pool {
    /// The supervisor's standard input. Closing it ends the pool.
    orders: ChildStdin,
    targets: Vec<Target>,
    /// The nodes that have left, each with whether it left because of an error.
    gone: Arc<Mutex<HashMap<String, bool>>>,
    /// Whether the nodes were told to end from outside, as by `scancel`.
    is_ending: Arc<AtomicBool>,
    pub grace: Grace,
    /// This channel closes when the supervisor has cleaned up.
    ended: Receiver<()>,
    attachments: Vec<Attachment>,
}

impl Pool {
    /// Returns when every node is mounted. `run_id` will mark the processes of the command, if there is to be one.
    pub fn start(launch: Launch, run_id: Option<String>) -> Result<Self> {
        let Launch { launcher, hosts, attachments, mut settings } = launch;
        settings.settle()?;
        let (restored, generation, grace) = (settings.restore.clone(), settings.generation, settings.grace());
        // Only a command that is started from here can be moved into a user namespace.
        let may_use_userns = run_id.is_some();
        // The supervisor's parent exits at once, so that nothing that signals this process's descendants finds it.
        let mut starter = Command::new(machine::own_program()?);
        starter.args(["internal", "detach"]).current_dir("/").env_remove(Variable::RUN).env_remove(Variable::TASK);
        // An overlay would cover the mount point that goes there.
        let temporary = Mount::resolve(&std::env::temp_dir()).unwrap_or_default();
        if settings.binds.iter().any(|bind| temporary.starts_with(&bind.path)) {
            starter.env_remove("TMPDIR");
        }
        let mut starter = starter.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (mut orders, events) =
            starter.stdin.take().zip(starter.stdout.take()).context("no pipes to the supervisor")?;
        starter.wait()?;
        let start_dir = AbsolutePath::new(".").ok();
        let request = Request { settings, attachments, launcher, hosts, start_dir, may_use_userns, run_id };
        json_lines::send(&mut orders, &request)?;
        let mut events = BufReader::new(events);
        let targets = loop {
            match json_lines::receive(&mut events)?.context("the launcher died")? {
                Event::Ready(targets) => break targets,
                Event::Failed(error) => bail!(error),
                event => show(&event),
            }
        };
        if let Some(dir) = &restored {
            let which = generation.map(|number| format!(", generation {number}")).unwrap_or_default();
            let held = ifs_daemon::checkpoint::generations(dir).unwrap_or_default();
            let age = held.iter().find(|it| generation.is_none_or(|number| number == it.number));
            let age = age.and_then(|it| it.saved_at.elapsed().ok()).map(|age| Duration::from_secs(age.as_secs()));
            let age = age.map(|age| format!(", saved {} ago", humantime::format_duration(age))).unwrap_or_default();
            terminal::note(format_args!("resumed from the checkpoint in {}{which}{age}", dir.display()));
        }
        let (alive, ended) = mpsc::channel();
        let gone = Arc::<Mutex<HashMap<_, _>>>::default();
        let is_ending = Arc::new(AtomicBool::new(false));
        let (record, ending) = (gone.clone(), is_ending.clone());
        thread::spawn(move || {
            while let Ok(Some(event)) = json_lines::receive(&mut events) {
                show(&event);
                match event {
                    Event::Gone { node, error } => _ = record.lock().insert(node, error.is_some()),
                    // To this process, the end of its nodes is the same as a SIGTERM of its own.
                    Event::Ending if !ending.swap(true, Relaxed) => {
                        _ = rustix::process::kill_process(rustix::process::getpid(), Signal::TERM);
                    }
                    _ => (),
                }
            }
            drop(alive);
        });
        Ok(Self { orders, targets, gone, is_ending, grace, ended, attachments: request.attachments })
    }

    /// Attaches the folders of the command line. If it returns false, the failure has already been reported.
    pub fn attach(&self, signals: &Receiver<Caught>) -> Result<bool> {
        let entry_node = self.entry_node().context("every node has left")?;
        for attachment in &self.attachments {
            let path = Path::new(&entry_node.mount).join(&attachment.name);
            let patterns = Vec::from_iter(attachment.scratch.iter().map(|pattern| format!("--scratch={pattern}")));
            let flags = ["attach"].into_iter().chain(attachment.write_back.then_some("--write-back"));
            let flags = flags.chain(attachment.in_place.then_some("--in-place"));
            let flags = flags.chain(patterns.iter().map(String::as_str)).map(OsStr::new);
            let attach = entry_node.ifs(flags.chain([attachment.folder.as_os_str(), path.as_os_str()]))?;
            if attach.finish(false, signals)? != 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Gives the node through which commands enter the pool: a live one, on this machine if possible.
    pub fn entry_node(&self) -> Option<&Target> {
        let gone = self.gone.lock();
        self.targets.iter().find(|target| !gone.contains_key(&target.node))
    }

    /// Whether the nodes were told to end. They then save by themselves once the command has ended.
    pub fn is_ending(&self) -> bool {
        self.is_ending.load(Relaxed)
    }

    /// Has the supervisor end the command if this process dies. A supervisor that cannot be told has itself died, which
    /// its events will show.
    pub fn guard_command(&mut self, local_pid: Option<u32>) {
        let _ = json_lines::send(&mut self.orders, &Order::CommandStarted(local_pid));
    }

    /// Tells the supervisor that the command has ended.
    pub fn stop_guarding(&mut self) {
        let _ = json_lines::send(&mut self.orders, &Order::CommandEnded);
    }

    pub fn node_count(&self) -> usize {
        self.targets.len()
    }

    /// Whether the pool has ended and been cleaned up within this time.
    pub fn ends_within(&self, time: Duration) -> bool {
        self.ended.recv_timeout(time) == Err(mpsc::RecvTimeoutError::Disconnected)
    }

    /// Attaches the folders and releases the pool. Gives the mount point, or `None` after a failure that was reported.
    pub fn leave_running(self) -> Result<Option<OsString>> {
        if !self.attach(&signals::for_child()?)? {
            self.end();
            return Ok(None);
        }
        let entry_node = self.entry_node().context("every node has left")?.clone();
        if entry_node.route != Route::Here {
            remote_pool::remember(&entry_node)?;
            terminal::note("this machine is not one of the nodes, so only `ifs status` and `ifs down` work from here");
        }
        self.release()?;
        Ok(Some(entry_node.mount))
    }

    /// Lets the pool outlive this process.
    pub fn release(mut self) -> Result<()> {
        Ok(json_lines::send(&mut self.orders, &Order::Release)?)
    }

    /// Has the nodes save and leave, however long that takes. Returns whether they all did so without an error.
    pub fn end_by_itself(self) -> bool {
        drop(self.orders);
        let _ = self.ended.recv();
        !self.gone.lock().values().any(|&failed| failed)
    }

    /// Has the nodes save what they can and leave, and waits a while for that.
    pub fn end(self) {
        drop(self.orders);
        let _ = self.ended.recv_timeout(Duration::from_secs(30));
    }
}

fn show(event: &Event) {
    match event {
        Event::Log(line) => _ = writeln!(io::stderr(), "{}", terminal::text(line)),
        Event::Gone { node, error: Some(error) } => terminal::note(format_args!("{node}: {error}")),
        _ => (),
    }
}
