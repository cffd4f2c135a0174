//! Stands in for a running task: it takes the task's signals, stops when that stops, and ends as that ends.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{self, Resource, Rlimit, Signal};

use super::descriptors::Descriptors;
use crate::task_link::{End, Exit, Frame, Link, Start, Streams};
use crate::{signals, terminal};

const PASSED_ON: [Signal; 12] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::ABORT,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::TERM,
    Signal::CONT,
    Signal::TSTP,
    Signal::XCPU,
    Signal::WINCH,
];

struct StandIn<'a> {
    link: Link,
    streams: Streams,
    descriptors: &'a mut Descriptors,
    signals: SignalFd,
    /// How often SIGCONT has been passed on.
    continues: u64,
}

/// Returns once the task has ended and its output is written.
pub fn run(link: Link, start: Start, descriptors: &mut Descriptors) -> Result<Exit> {
    let caught = signals::set_of(PASSED_ON);
    caught.thread_block()?;
    let signals = SignalFd::with_flags(&caught, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let mut streams = Streams::new(link.clone());
    // If the node has gone meanwhile, the first attempt to receive shows that.
    if link.send_with(&Frame::Start(Box::new(start)), &descriptors.passed()).is_err() {
        link.close();
    }
    descriptors.connect(&mut streams).context("cannot connect the task's streams")?;
    let mut stand_in = StandIn { link, streams, descriptors, signals, continues: 0 };
    let exit = stand_in.await_end()?;
    // The last output may wait long for its reader, and a signal must be able to end that.
    caught.thread_unblock()?;
    match stand_in.streams.finish() {
        Err(error) if !matches!(exit.end, End::Lost) => Err(error).context("cannot write the task's output"),
        _ => Ok(exit),
    }
}

/// Gives the status to exit with. If a signal has ended the task, it ends this process too.
pub fn end_like(end: End, node: &str) -> u8 {
    match end {
        End::Lost => {
            terminal::note(format_args!("{node}: the task has ended with its node, which has died or left the pool"))
        }
        End::Killed(signal) => die_of(signal),
        End::Exited(_) => (),
    }
    end.status()
}

impl StandIn<'_> {
    fn await_end(&mut self) -> Result<Exit> {
        loop {
            let mut polled =
                [self.link.as_fd(), self.signals.as_fd()].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))?;
            let has_frame = !polled[0].revents().is_empty();
            self.pass_on_signals()?;
            if !has_frame {
                continue;
            }
            let Ok((frame, _)) = self.link.receive() else { return Ok(Exit::of(End::Lost)) };
            match self.streams.take(frame)? {
                Some(Frame::Exit(exit)) => {
                    exit.positions.iter().for_each(|&(stream, position)| self.descriptors.advance(stream, position));
                    return Ok(exit);
                }
                Some(Frame::Note(note)) => terminal::note(note),
                Some(Frame::Modes(modes)) => self.descriptors.terminal.iter_mut().for_each(|it| it.follow(modes)),
                Some(Frame::Stopped { continues }) if continues == self.continues => {
                    self.descriptors.terminal.iter_mut().for_each(|terminal| terminal.restore());
                    process::kill_process(process::getpid(), Signal::STOP)?;
                }
                _ => (),
            }
        }
    }

    fn pass_on_signals(&mut self) -> Result<()> {
        while let Some(caught) = self.signals.read_signal()? {
            let (number, from_terminal) = (caught.ssi_signo as i32, caught.ssi_code == libc::SI_KERNEL);
            self.continues += u64::from(number == libc::SIGCONT);
            if let (libc::SIGCONT | libc::SIGWINCH, Some(terminal)) = (number, &mut self.descriptors.terminal) {
                terminal.follow(terminal.modes());
                self.link.send(&Frame::Window(terminal.window()));
            }
            self.link.send(&Frame::Signal { number, from_terminal });
        }
        Ok(())
    }
}

/// A shell ends a loop at Ctrl-C only if its child has died of the signal.
fn die_of(signal: i32) {
    let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    // SAFETY: the default action is no handler.
    #[allow(unsafe_code)]
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
