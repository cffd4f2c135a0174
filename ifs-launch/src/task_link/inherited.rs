//! What a child inherits from a process, apart from descriptors and the environment.

use std::ffi::OsString;

use ifs_proto::history::Environment;
use rustix::fs::Mode;
use rustix::process::{self, Resource, Rlimit};
use serde::{Deserialize, Serialize};

const LIMITS: [Resource; 15] = [
    Resource::As,
    Resource::Core,
    Resource::Cpu,
    Resource::Data,
    Resource::Fsize,
    Resource::Locks,
    Resource::Memlock,
    Resource::Msgqueue,
    Resource::Nice,
    Resource::Nofile,
    Resource::Nproc,
    Resource::Rss,
    Resource::Rtprio,
    Resource::Sigpending,
    Resource::Stack,
];
const SIGNALS: std::ops::Range<i32> = 1..32;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Inherited {
    umask: u32,
    /// The soft and the hard value of each of [`LIMITS`].
    limits: [(u64, u64); LIMITS.len()],
    niceness: i32,
    ignored_signals: u32,
}

impl Inherited {
    /// Call it while the process has one thread, since the umask can be read only by setting it.
    pub fn of_this_process() -> Self {
        let umask = process::umask(Mode::empty());
        process::umask(umask);
        // Rust ignores SIGPIPE in every program, so what this one was given is unknown.
        let ignored = SIGNALS.filter(|&signal| signal != libc::SIGPIPE && is_ignored(signal));
        Self {
            umask: umask.bits(),
            limits: LIMITS.map(limit),
            niceness: process::getpriority_process(None).unwrap_or(0),
            ignored_signals: ignored.map(|signal| 1 << signal).sum(),
        }
    }

    fn soft_limit(&mut self, wanted: Resource) -> &mut u64 {
        &mut self.limits[LIMITS.iter().position(|&resource| resource == wanted).unwrap_or_default()].0
    }

    /// Gives what a task needs of these to run again, along with its variables.
    pub fn environment(mut self, variables: Vec<(OsString, OsString)>) -> Environment {
        let (stack_bytes, descriptors) = (*self.soft_limit(Resource::Stack), *self.soft_limit(Resource::Nofile));
        Environment { variables, umask: self.umask, stack_bytes, descriptors }
    }

    /// Does the reverse of [`Self::environment`].
    pub fn as_in(mut self, environment: &Environment) -> Self {
        *self.soft_limit(Resource::Stack) = environment.stack_bytes;
        *self.soft_limit(Resource::Nofile) = environment.descriptors;
        Self { umask: environment.umask, ignored_signals: 0, ..self }
    }

    /// Takes them on, as far as this process may. It makes only system calls, so it may run between fork and exec.
    pub fn adopt(&self) {
        process::umask(Mode::from_bits_retain(self.umask));
        for (resource, (soft, hard)) in LIMITS.into_iter().zip(self.limits) {
            let most = limit(resource).1;
            let _ =
                process::setrlimit(resource, Rlimit { current: Some(soft.min(most)), maximum: Some(hard.min(most)) });
        }
        let _ = process::setpriority_process(None, self.niceness);
        for signal in SIGNALS {
            let action = if self.ignored_signals & 1 << signal == 0 { libc::SIG_DFL } else { libc::SIG_IGN };
            // SAFETY: neither action is a handler.
            #[allow(unsafe_code)]
            unsafe {
                libc::signal(signal, action)
            };
        }
    }
}

fn limit(resource: Resource) -> (u64, u64) {
    let Rlimit { current, maximum } = process::getrlimit(resource);
    (current.unwrap_or(u64::MAX), maximum.unwrap_or(u64::MAX))
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and the call only fills it in.
    #[allow(unsafe_code)]
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
