"""Scripts that Snakemake takes for its shell, and that start the real one on another node."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path


class StandIns:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Every job touches these, which is quicker outside the pool. The scripts cannot go there: it may be `noexec`.
        self._marks = tempfile.TemporaryDirectory(prefix="ifs-snakemake.")
        self._pids = Path(self._marks.name, "pids")
        self._cancelled = Path(self._marks.name, "cancelled")
        self._scripts: dict[tuple[str, ...], str] = {}

    def script(self, *words: str) -> str:
        """A script that passes its arguments to this command, whose last word is the shell."""
        if words not in self._scripts:
            # Snakemake tells the kind of shell by its name. Other shells than bash drop the functions of `module`.
            script = self._folder / f"shell-{len(self._scripts)}" / Path(words[-1]).name
            script.parent.mkdir()
            # In this order, a script that starts during `terminate` is either listed or sees the mark.
            text = (
                f"#!{shutil.which('bash') or '/bin/sh'}\n"
                f"echo $$ >>{shlex.quote(str(self._pids))}\n"
                f"[ ! -e {shlex.quote(str(self._cancelled))} ] || exit 1\n"
                f'exec {shlex.join(words)} "$@" </dev/null\n'
            )
            # A child that another thread forks would inherit the open file, and while it has that, nobody can run it.
            subprocess.run(["sh", "-c", 'cat >"$0"', script], input=os.fsencode(text), check=True)
            script.chmod(0o700)
            self._scripts[words] = str(script)
        return self._scripts[words]

    def terminate(self) -> None:
        """Ends the scripts that run, and lets no other start its command."""
        try:
            self._cancelled.touch()
        except FileNotFoundError:
            # Snakemake also cancels when it is interrupted after the shutdown.
            return
        self._pids.touch()
        self._signal(signal.SIGTERM)

    def kill_after(self, deadline: float) -> None:
        """Waits for the terminated scripts until this time of `time.monotonic`."""
        while self._running() and time.monotonic() < deadline:
            time.sleep(0.05)
        self._signal(signal.SIGKILL)

    def _signal(self, number: signal.Signals) -> None:
        for pid in self._running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _running(self) -> list[int]:
        running = []
        with contextlib.suppress(FileNotFoundError):
            for pid in map(int, self._pids.read_text().split()):
                with contextlib.suppress(ChildProcessError):
                    # This fails unless the number still belongs to a child, and leaves its status for Snakemake.
                    if not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                        running.append(pid)
        return running

    def close(self) -> None:
        self._marks.cleanup()
