//! What the test binaries that start processes share.
#![allow(unsafe_code)]

use std::env;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// A command that inherits nothing from whoever ran the tests, except `PATH` and `IFS_LOG`.
///
/// It starts with umask 022 and with no signal ignored or blocked. A shell cannot arrange that for itself, because it
/// may not reset a signal that was ignored when it started, as SIGHUP is under `nohup`.
pub fn clean_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "IFS_LOG")).env("LC_ALL", "C");
    let last_signal = libc::SIGRTMAX();
    // SAFETY: these calls are async-signal-safe, and the set that they point to outlives them.
    unsafe {
        command.pre_exec(move || {
            for signal in 1..=last_signal {
                libc::signal(signal, libc::SIG_DFL);
            }
            let mut none = std::mem::zeroed();
            libc::sigemptyset(&mut none);
            libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
            libc::umask(0o022);
            Ok(())
        });
    }
    command
}
