"""`snakemake --executor ifs`: runs each job on the node where it would finish first, through `ifs exec`.

An executor plugin rather than a submit command, since Snakemake leaves long input lists out of job scripts, and a
plugin knows when each job ends.
"""

import contextlib
import subprocess
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from ifs import Placement, Pool
from ifs._advice import Advisor
from snakemake_executor_plugin_ifs import _shell_jobs

# Snakemake finds the plugin by this module's name. Nothing here is for importing.
__all__: list[str] = []

# Asking a child process whether it has ended costs nothing, unlike asking a batch system.
_POLL_SECONDS = 0.05
_CANCEL_SECONDS = 10


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    ignore_inputs: bool = field(
        default=False, metadata={"help": "Spread jobs by load alone, to see what placement gains."}
    )


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    auto_deploy_default_storage_provider=False,
)


class Executor(RemoteExecutor):
    def __post_init__(self) -> None:
        self._advisor = Advisor(Pool(), self.logger.warning)  # type: ignore[attr-defined]
        # By rule. The shortest run, because the others include the waits and fetches that placement weighs against it.
        self._seconds: dict[str, float] = {}
        # By job, with the time of its start.
        self._placed: dict[object, tuple[Placement | None, float]] = {}
        self._shell_jobs = _shell_jobs.ShellJobs(self.workflow, self.logger, self._finish)

    def run_job(self, job: Any) -> None:
        placement = self._advisor.place(
            [] if self.executor_settings.ignore_inputs else [str(path) for path in job.input],
            seconds=job.resources.get("ifs_seconds") or self._seconds.get(job.name),
            cores=job.threads,
            require=str(job.resources.get("ifs_require") or "").split(),
        )
        prefix = self._advisor.pool.exec_prefix(placement.node) if placement else []
        node = placement.node if placement else "this node"
        self.logger.info(f"Job {job.jobid} runs on {node}.")
        self._placed[job.jobid] = placement, time.monotonic()
        if self.is_default_jobscript and _shell_jobs.fits(job):
            self._shell_jobs.run_behind(prefix, job, Path(self.tmpdir))
            return
        script = self.get_jobscript(job)
        self.write_jobscript(job, script)
        # `ifs exec` keeps the working directory, on that node's own mount.
        process = subprocess.Popen([*prefix, script], stdin=subprocess.DEVNULL, cwd=self.workflow.workdir_init)
        self.report_job_submission(SubmittedJobInfo(job, f"{node}:{process.pid}", {"process": process}))

    def _finish(self, job: Any, has_succeeded: bool) -> None:
        placement, begun = self._placed.pop(job.jobid)
        self._advisor.finish(placement)
        if has_succeeded:
            seconds = time.monotonic() - begun
            self._seconds[job.name] = min(seconds, self._seconds.get(job.name, seconds))

    async def check_active_jobs(  # type: ignore[override]
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncGenerator[SubmittedJobInfo, None]:
        for info in active_jobs:
            status = _process(info).poll()
            if status is None:
                yield info
                continue
            self._finish(info.job, status == 0)
            if status == 0:
                self.report_job_success(info)
            else:
                self.report_job_error(info, msg=f"The job ended with status {status}. ")

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        self._shell_jobs.terminate()
        processes = [_process(info) for info in active_jobs]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + _CANCEL_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            process.kill()

    def shutdown(self) -> None:
        self._shell_jobs.shutdown()  # type: ignore[no-untyped-call]
        super().shutdown()  # type: ignore[no-untyped-call]

    @property
    def next_seconds_between_status_checks(self) -> float:
        return _POLL_SECONDS

    @next_seconds_between_status_checks.setter
    def next_seconds_between_status_checks(self, value: float) -> None:
        pass


def _process(info: SubmittedJobInfo) -> subprocess.Popen[bytes]:
    process: subprocess.Popen[bytes] = (info.aux or {})["process"]
    return process
