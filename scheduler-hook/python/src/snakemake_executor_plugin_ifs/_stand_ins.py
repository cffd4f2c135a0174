"""Scripts that Snakemake takes for its shell, and that start the real one on another node."""

import contextlib
import os
import shlex
import shutil
import signal
import tempfile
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
            script.write_text(
                f"#!{shutil.which('bash') or '/bin/sh'}\n"
                f"echo $$ >>{shlex.quote(str(self._pids))}\n"
                f"[ ! -e {shlex.quote(str(self._cancelled))} ] || exit 1\n"
                f'exec {shlex.join(words)} "$@" </dev/null\n'
            )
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
        for pid in map(int, self._pids.read_text().split()):
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                # This fails unless the number still belongs to a child, and leaves its status for Snakemake.
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                os.kill(pid, signal.SIGTERM)

    def close(self) -> None:
        self._marks.cleanup()
