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

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from ifs import Placement, Pool
from ifs._advice import Advisor  # noqa: PLC2701 - Both packages are one distribution.
from snakemake_executor_plugin_ifs._shell_jobs import ShellJobs
from snakemake_executor_plugin_ifs._undocumented import has_pipe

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


def _required(job: JobExecutorInterface) -> list[str]:
    return str(job.resources.get("ifs_require") or "").split()


class Executor(RemoteExecutor):
    def __post_init__(self) -> None:
        self._advisor = Advisor(Pool())
        # By rule. The shortest run, because the others include the waits and fetches that placement weighs against it.
        self._seconds: dict[str, float] = {}
        # By job, with the time of its start.
        self._placed: dict[object, tuple[Placement | None, float]] = {}
        # By job. Snakemake's own list of active jobs is empty during a check, so a cancellation could miss them.
        self._scripts: dict[object, subprocess.Popen[bytes]] = {}
        self._shell_jobs = ShellJobs(self.workflow, self.logger, Path(self.tmpdir), self._finish)
        # The limit for the job whose script is being written, if its node is too small for it.
        self._max_threads: int | None = None
        # The cores that it is then told it has, if it cannot run on fewer.
        self._needed_cores: int | None = None

    def run_job(self, job: JobExecutorInterface) -> None:
        placement = self._place(job)
        node = placement.node if placement else "this node"
        self.logger.info(f"Job {job.jobid} runs on {node}.")
        self._placed[job.jobid] = placement, time.monotonic()
        members = self._advisor.members() if placement else []
        cores = next((member.cores for member in members if member.name == node), 0)
        prefix = self._advisor.exec_prefix(node, min(job.threads, cores), _required(job)) if placement else []
        # Params and resources can depend on the threads, so only a job script can lower them.
        self._max_threads = cores if 0 < cores < job.threads else None
        self._needed_cores = job.threads if self._max_threads and has_pipe(job) else None
        if self.is_default_jobscript and not self._max_threads and (shell := self._shell_jobs.shell_of(job)):
            self._shell_jobs.run(job, prefix, shell)
            return
        script = self.get_jobscript(job)
        self.write_jobscript(job, script)
        # `ifs exec` keeps the working directory, on that node's own mount.
        process = subprocess.Popen([*prefix, script], stdin=subprocess.DEVNULL, cwd=self.workflow.workdir_init)
        self._scripts[job.jobid] = process
        self.report_job_submission(SubmittedJobInfo(job, f"{node}:{process.pid}"))

    def _place(self, job: JobExecutorInterface) -> Placement | None:
        try:
            # A fraction comes as text, since early versions of Snakemake 9 allow no floats among the resources.
            seconds = float(job.resources.get("ifs_seconds") or 0)
        except ValueError:
            self._advisor.give_up(f"ifs_seconds of {job.name} is not a number")
            return None
        return self._advisor.place(
            [] if self.executor_settings.ignore_inputs else [str(path) for path in job.input],
            seconds=seconds or self._seconds.get(job.name),
            cores=job.threads,
            require=_required(job),
        )

    @property
    def cores(self) -> int | str:
        given: int | str = super().cores
        return self._needed_cores or given

    def additional_general_args(self) -> str:
        return f"--max-threads {self._max_threads}" if self._max_threads else ""

    def _finish(self, job: JobExecutorInterface, has_succeeded: bool) -> None:
        placement, begun = self._placed.pop(job.jobid)
        self._advisor.finish(placement)
        if has_succeeded:
            seconds = time.monotonic() - begun
            self._seconds[job.name] = min(seconds, self._seconds.get(job.name, seconds))

    async def check_active_jobs(  # type: ignore[override]
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncGenerator[SubmittedJobInfo, None]:
        # It is set here because the first check can come before `__post_init__`.
        self.next_seconds_between_status_checks = _POLL_SECONDS
        for info in active_jobs:
            status = self._scripts[info.job.jobid].poll()
            if status is None:
                yield info
                continue
            del self._scripts[info.job.jobid]
            self._finish(info.job, status == 0)
            if status == 0:
                self.report_job_success(info)
            else:
                self.report_job_error(info, msg=f"The job ended with status {status}. ")

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        self._shell_jobs.terminate()
        processes = list(self._scripts.values())
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + _CANCEL_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            process.kill()
        self._shell_jobs.kill_after(deadline)

    def shutdown(self) -> None:
        self._shell_jobs.shutdown()
        super().shutdown()  # type: ignore[no-untyped-call]
