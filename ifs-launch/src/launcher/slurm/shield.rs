//! Keeps signals from ending the `srun` that holds a pool's step.
//!
//! srun answers SIGTERM, SIGHUP and SIGQUIT by having its step killed outright, which would leave the daemons no time to
//! save. It gets them whenever every process of the job is signalled, as with `SignalChildrenProcesses=yes`. Only
//! SIGKILL ends a shielded srun, and its step with it.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::job;

/// The first release that has `--ignore-signals`.
const HAS_FLAG: (u32, u32) = (26, 5);

/// Call this before the step's program is added to `srun`.
pub fn from_signals(srun: &mut Command) {
    if job::version().is_some_and(|version| version >= HAS_FLAG) {
        srun.arg("--ignore-signals=SIGHUP,SIGINT,SIGQUIT,SIGTERM");
        return;
    }
    // SAFETY: the closure makes system calls only.
    #[allow(unsafe_code)]
    unsafe {
        // Where filters are not allowed, an unshielded pool is better than none.
        srun.pre_exec(|| end_threads_that_wait_for_signals().or(Ok(())));
    }
}

/// An older srun blocks these signals in all its threads, and has one thread take them with `sigwait`, so ignoring or
/// blocking them beforehand changes nothing. This seccomp filter ends that thread at its first wait, and the signals
/// then stay pending for good. It binds srun alone: the step's tasks are started by slurmd.
fn end_threads_that_wait_for_signals() -> io::Result<()> {
    let instruction =
        |code: u32, skip_if_unequal, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip_if_unequal, k };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, std::mem::offset_of!(libc::seccomp_data, nr) as u32),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_rt_sigtimedwait as u32),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_KILL_THREAD),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the program and its instructions outlive the call, which copies them.
    #[allow(unsafe_code)]
    let outcome =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::c_ulong::from(libc::SECCOMP_MODE_FILTER), &program) };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
