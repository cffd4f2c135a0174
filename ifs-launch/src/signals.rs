//! Turns signals into messages, and exit statuses into the numbers that a shell reports.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::Result;
use rustix::process::Signal;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

use crate::processes::Process;

/// These signals ask a command to end.
pub const ENDING: [Signal; 3] = [Signal::HUP, Signal::INT, Signal::TERM];
/// These are meant for the user's programs, although a batch system may send them to every process of a job.
pub const FOR_TASKS: [Signal; 3] = [Signal::QUIT, Signal::USR1, Signal::USR2];
/// These are all the signals that are passed on to a child, and SIGCHLD, which tells of its end.
pub const FOR_CHILD: [Signal; 7] =
    [Signal::HUP, Signal::INT, Signal::TERM, Signal::QUIT, Signal::USR1, Signal::USR2, Signal::CHILD];

#[derive(Clone, Copy)]
pub struct Caught {
    pub signal: Signal,
    /// A terminal signals its whole foreground group, so children in this group have it already.
    pub from_terminal: bool,
}

/// Calls `handle` on a thread of its own for each of `signals`, for the rest of the process's life.
pub fn on(signals: &[Signal], mut handle: impl FnMut(Caught) + Send + 'static) -> Result<()> {
    let wanted = signals.iter().filter(|&&signal| signal != Signal::HUP || !under_nohup());
    let mut source = SignalsInfo::<WithOrigin>::new(wanted.map(|signal| signal.as_raw()))?;
    thread::spawn(move || {
        for origin in &mut source {
            if let Some(signal) = Signal::from_named_raw(origin.signal) {
                handle(Caught { signal, from_terminal: origin.cause == Cause::Kernel });
            }
        }
    });
    Ok(())
}

/// Catches [`FOR_CHILD`].
pub fn for_child() -> Result<Receiver<Caught>> {
    let (sender, receiver) = mpsc::channel();
    on(&FOR_CHILD, move |caught| _ = sender.send(caught))?;
    Ok(receiver)
}

pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// Whether a shell's status says that one of the signals that are passed on has ended the process.
pub fn is_end_by_request(status: u8) -> bool {
    ENDING.iter().chain(&FOR_TASKS).any(|signal| 128 + signal.as_raw() == i32::from(status))
}

fn under_nohup() -> bool {
    Process::read(std::process::id()).is_some_and(|own| own.ignores(Signal::HUP))
}

/// For blocking signals and reading them from a descriptor.
pub fn set_of(signals: impl IntoIterator<Item = Signal>) -> nix::sys::signal::SigSet {
    signals.into_iter().filter_map(|signal| nix::sys::signal::Signal::try_from(signal.as_raw()).ok()).collect()
}
