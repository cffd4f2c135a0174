"""`snakemake --executor ifs`: runs each job on the node where it would finish first, through `ifs exec`.

An executor plugin rather than a submit command, since Snakemake leaves long input lists out of job scripts, and a
plugin knows when each job ends.
"""

import contextlib
import subprocess
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from ifs import Placement, Pool
from ifs._advice import Advisor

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


@dataclass
class _Running:
    process: subprocess.Popen[bytes]
    placement: Placement | None
    begun: float


class Executor(RemoteExecutor):
    def __post_init__(self) -> None:
        self._advisor = Advisor(Pool(), self.logger.warning)  # type: ignore[attr-defined]
        # By rule. The shortest run, because the others include the waits and fetches that placement weighs against it.
        self._seconds: dict[str, float] = {}

    def run_job(self, job: Any) -> None:
        script = self.get_jobscript(job)
        self.write_jobscript(job, script)
        placement = self._advisor.place(
            [] if self.executor_settings.ignore_inputs else [str(path) for path in job.input],
            seconds=job.resources.get("ifs_seconds") or self._seconds.get(job.name),
            cores=job.threads,
            require=str(job.resources.get("ifs_require") or "").split(),
        )
        prefix = self._advisor.pool.exec_prefix(placement.node) if placement else []
        # `ifs exec` keeps the working directory, on that node's own mount.
        process = subprocess.Popen([*prefix, script], stdin=subprocess.DEVNULL, cwd=self.workflow.workdir_init)
        node = placement.node if placement else "this node"
        self.logger.info(f"Job {job.jobid} runs on {node}.")
        running = _Running(process, placement, time.monotonic())
        self.report_job_submission(SubmittedJobInfo(job, f"{node}:{process.pid}", {"running": running}))

    async def check_active_jobs(  # type: ignore[override]
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncGenerator[SubmittedJobInfo, None]:
        for info in active_jobs:
            running = _running(info)
            status = running.process.poll()
            if status is None:
                yield info
                continue
            self._advisor.finish(running.placement)
            if status == 0:
                seconds = time.monotonic() - running.begun
                self._seconds[info.job.name] = min(seconds, self._seconds.get(info.job.name, seconds))
                self.report_job_success(info)
            else:
                self.report_job_error(info, msg=f"The job ended with status {status}. ")

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        processes = [_running(info).process for info in active_jobs]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + _CANCEL_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            process.kill()

    @property
    def next_seconds_between_status_checks(self) -> float:
        return _POLL_SECONDS

    @next_seconds_between_status_checks.setter
    def next_seconds_between_status_checks(self, value: float) -> None:
        pass


def _running(info: SubmittedJobInfo) -> _Running:
    running: _Running = (info.aux or {})["running"]
    return running
