//! Runs a test's script in a folder of its own, under a deadline, and leaves no process or mount behind.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use ifs_client::Mount;
use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use crate::common::clean_command;

pub const IFS: &str = env!("CARGO_BIN_EXE_ifs");
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const DEADLINE_SECONDS: u64 = 300;

/// Ends the test, saying so, unless the machine has all of these: `fuse`, `root`, or a program's name.
/// With `IFS_TEST_NO_SKIP` set, the test fails instead.
macro_rules! needs {
    ($($need:literal),+) => {
        if !crate::harness::has_all(&[$($need),+]) {
            return;
        }
    };
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn has_all(needs: &[&str]) -> bool {
    let succeeds = |script: &str| Command::new("sh").args(["-c", script]).output().unwrap().status.success();
    let has = |need: &str| match need {
        "fuse" => succeeds("true <>/dev/fuse && command -v fusermount3"),
        "root" => is_root() && succeeds("unshare --mount --net --pid --fork true"),
        "userns" => succeeds("unshare --user true"),
        program => succeeds(&format!("PATH=$PATH:/usr/sbin; command -v {program}")),
    };
    let Some(missing) = needs.iter().find(|need| !has(need)) else { return true };
    assert!(env::var_os("IFS_TEST_NO_SKIP").is_none(), "this test needs {missing}");
    // Past the capture of output, which would hide this for a test that passes.
    let test = thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("SKIPPED {test}: it needs {missing}\n").as_bytes()).unwrap();
    false
}

/// Runs `script` in bash, which stops at the first command that fails.
pub fn script(script: &str) {
    Sandbox::new().run(&[], script);
}

/// Runs `script` inside the mount of `n0`, in a pool of `nodes` that is stopped afterwards.
pub fn in_pool(nodes: u32, body: &str) {
    needs!("fuse");
    script(&format!("up --local {nodes}; cd \"$M\"\n{body}\ncd /; ifs down"));
}

/// Runs `script` where every user can mount, with `as_user UID CMD...` at hand. Needs root.
pub fn with_other_users(script: &str) {
    let sandbox = Sandbox::new();
    let setup = r#"
        mkdir dev bin
        mount -t tmpfs tmpfs dev
        mknod -m 666 dev/fuse c 10 229
        mount --bind dev/fuse /dev/fuse
        cp "$(command -v ifs)" bin/
        PATH=$T/bin:$PATH
        chmod 1777 "$T"
        as_user() { setpriv --reuid="$1" --regid="$1" --clear-groups "${@:2}"; }
    "#;
    sandbox.run(&["unshare", "--mount", "--pid", "--kill-child", "--mount-proc"], &format!("{setup}\n{script}"));
}

/// Runs `script` with mounts, processes and a loopback network of its own, which end with it. Needs root.
pub fn isolated(script: &str) {
    // The mount table begins as a copy, with the pools of other tests in it.
    let setup = "umount --all --lazy --no-canonicalize --types fuse.ifs; ip link set lo up";
    let wrapper = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"];
    Sandbox::new().run(&wrapper, &format!("{setup}\n{script}"));
}

/// Runs `script` on the head of a three-node cluster with Slurm or ssh. Needs root.
pub fn on_cluster(service: &str, script: &str) {
    on_edited_cluster(service, "", script);
}

/// Works like [`on_cluster`], after the sed script `edit` has been applied to `slurm.conf`.
pub fn on_edited_cluster(service: &str, edit: &str, script: &str) {
    let (setting, cluster) = (format!("SLURM_EDIT={edit}"), format!("{ROOT}/tests/e2e/cluster.sh"));
    Sandbox::new().run(&["env", &setting, &cluster, service], script);
}

pub struct Sandbox {
    dir: TempDir,
}

impl Sandbox {
    pub fn new() -> Self {
        let dir = tempfile::Builder::new().prefix("ifs-t").tempdir().unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
        Self { dir }
    }

    pub fn path(&self) -> PathBuf {
        self.dir.path().canonicalize().unwrap()
    }

    /// Gives what the script printed. `$T` is the folder, and `$M` the mount point that `up` and `run` use.
    pub fn run(&self, wrapper: &[&str], script: &str) -> String {
        let dir = self.path();
        let (file, out, err) = (dir.join(".script"), dir.join(".stdout"), dir.join(".stderr"));
        fs::write(&file, format!("{}\n{script}\n", include_str!("prelude.sh"))).unwrap();
        let path = format!("{}:{}:/usr/sbin", Path::new(IFS).parent().unwrap().display(), env::var("PATH").unwrap());
        let mut words = wrapper.iter().chain(&["bash"]);
        let mut command = clean_command(words.next().unwrap());
        command.args(words).arg(&file).current_dir(&dir).process_group(0);
        command.env("PATH", path).env("ROOT", ROOT).env("M", dir.join("m"));
        command.envs(["T", "HOME", "TMPDIR"].map(|name| (name, &dir)));
        command.stdin(Stdio::null()).stdout(File::create(&out).unwrap()).stderr(File::create(&err).unwrap());
        let (mut child, begun) = (command.spawn().unwrap(), Instant::now());
        let deadline = env::var("IFS_TEST_SECONDS").map_or(DEADLINE_SECONDS, |seconds| seconds.parse().unwrap());
        while child.try_wait().unwrap().is_none() && begun.elapsed() < Duration::from_secs(deadline) {
            thread::sleep(Duration::from_millis(20));
        }
        let passed = child.try_wait().unwrap().is_some_and(|status| status.success());
        let _ = rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL);
        let status = child.wait().unwrap();
        let [out, err] = [out, err].map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned());
        assert!(passed, "the script ended with {status} after {:.0?}\n{out}\n{err}", begun.elapsed());
        out
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        for mount in Mount::all().unwrap().iter().filter(|mount| mount.path().starts_with(self.path())) {
            for flag in ["--discard", "--force"] {
                let _ = clean_command(IFS).args(["down", flag, "--mount"]).arg(mount.path()).output();
            }
        }
    }
}
