"""Runs jobs that are one shell command as Snakemake's local executor does, but with a shell on another node.

A job script starts Snakemake anew, which takes about a second. This way a job costs one `ifs exec`.
"""

import shlex
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from snakemake.executors.local import Executor as LocalExecutor
from snakemake.shell import shell

# Each running job has a thread, which is started only when it is needed.
_MAX_JOBS = 10_000


def fits(job: Any) -> bool:
    """The other jobs do work in Snakemake's own process, or would look for this shell inside a container.

    Scripts and wrappers are left out because Snakemake writes `shell_exec` into their Python source without quotes.
    """
    if job.is_group() or not job.is_shell:
        return False
    return not (job.is_shadow or job.benchmark is not None or job.container_img_url)


class ShellJobs(LocalExecutor):
    def __init__(self, workflow: Any, logger: Any, on_end: Callable[[Any, bool], None]) -> None:
        super().__init__(workflow, logger)
        self.pool = ThreadPoolExecutor(_MAX_JOBS)
        self._on_end = on_end
        self._running: set[int] = set()
        self._shells: dict[tuple[str, ...], str] = {}

    def run_behind(self, prefix: list[str], job: Any, folder: Path) -> None:
        """`folder` takes the stand-ins for the shell."""
        # For a remote executor Snakemake leaves `tmpdir` to the job script, and so the params that use it.
        resources = job.rule.expand_resources(job.wildcards_dict, job.input, job.attempt)
        real = resources.get("shell_exec") or shell.get_executable() or "/bin/sh"
        stand_in = {"shell_exec": self._stand_in((*prefix, real), folder)}
        job._resources, job._params = type(resources)(fromdict=dict(resources.items()) | stand_in), None
        self._running.add(job.jobid)
        self.run_job(job)

    def _stand_in(self, words: tuple[str, ...], folder: Path) -> str:
        if words not in self._shells:
            # Snakemake tells the kind of shell by its name. Other shells than bash drop the functions of `module`.
            script = folder / f"shell-{len(self._shells)}" / Path(words[-1]).name
            script.parent.mkdir()
            script.write_text(f'#!{shutil.which("bash") or "/bin/sh"}\nexec {shlex.join(words)} "$@" </dev/null\n')
            script.chmod(0o700)
            self._shells[words] = str(script)
        return self._shells[words]

    def report_job_success(self, job_info: Any) -> None:
        self._end(job_info.job, True)
        super().report_job_success(job_info)

    def report_job_error(self, job_info: Any, *args: Any, **kwargs: Any) -> None:
        self._end(job_info.job, False)
        super().report_job_error(job_info, *args, **kwargs)

    def _end(self, job: Any, has_succeeded: bool) -> None:
        self._running.discard(job.jobid)
        self._on_end(job, has_succeeded)

    def terminate(self) -> None:
        for jobid in list(self._running):
            shell.terminate(jobid)
