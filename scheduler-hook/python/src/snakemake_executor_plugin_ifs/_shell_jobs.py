"""Gives jobs that are one shell command to the executor plugin `local`, with a `shell_exec` that leads to their node.

A job script starts Snakemake anew, which takes about a second. This way a job costs one `ifs exec`, and it is still
Snakemake that prepares the outputs and applies conda, modules and `shell.prefix`.
"""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from snakemake_interface_executor_plugins.executors.base import AbstractExecutor, SubmittedJobInfo
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface, SingleJobExecutorInterface
from snakemake_interface_executor_plugins.logging import LoggerExecutorInterface
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry
from snakemake_interface_executor_plugins.registry.plugin import Plugin
from snakemake_interface_executor_plugins.settings import DeploymentMethod
from snakemake_interface_executor_plugins.workflow import WorkflowExecutorInterface

from snakemake_executor_plugin_ifs._stand_ins import StandIns
from snakemake_executor_plugin_ifs._undocumented import plain_shell


class _Resources(dict[str, int | str]):
    """Commands name a resource as `{resources.mem_mb}`."""

    def __getattr__(self, name: str) -> int | str:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _JobView:
    """A job with other resources. The job itself stays as Snakemake made it, also for a retry."""

    def __init__(self, job: JobExecutorInterface, **resources: str) -> None:
        self.job = job
        self.resources = _Resources(job.resources.items(), **resources)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.job, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.job

    def __hash__(self) -> int:
        return hash(self.job)


class _Reporter(AbstractExecutor):
    """Goes before an executor's class, so that Snakemake hears of the job and not of its view."""

    on_end: Callable[["_Reporter", JobExecutorInterface, bool], None]

    def report_job_submission(self, job_info: SubmittedJobInfo) -> None:
        super().report_job_submission(_unwrapped(job_info))

    def report_job_success(self, job_info: SubmittedJobInfo) -> None:
        self.on_end(self, _unwrapped(job_info).job, True)
        super().report_job_success(_unwrapped(job_info))

    def report_job_error(self, job_info: SubmittedJobInfo, msg: str | None = None, **kwargs: Any) -> None:
        self.on_end(self, _unwrapped(job_info).job, False)
        super().report_job_error(_unwrapped(job_info), msg, **kwargs)


def _unwrapped(info: SubmittedJobInfo) -> SubmittedJobInfo:
    return dataclasses.replace(info, job=cast(_JobView, info.job).job)


class ShellJobs:
    """`folder` takes the stand-ins for the shell, and `on_end` is told whether each job has succeeded."""

    def __init__(
        self,
        workflow: WorkflowExecutorInterface,
        logger: LoggerExecutorInterface,
        folder: Path,
        on_end: Callable[[JobExecutorInterface, bool], None],
    ) -> None:
        self._workflow, self._logger, self._on_end = workflow, logger, on_end
        self._stand_ins = StandIns(folder)
        local = cast(Plugin, ExecutorPluginRegistry().get_plugin("local"))
        self._kind = type("Executor", (_Reporter, cast(type, local.executor)), {})
        # A local executor runs only as many jobs at once as suit one machine, so each gets one at a time.
        self._executors: list[_Reporter] = []
        self._idle: list[_Reporter] = []

    def shell_of(self, job: JobExecutorInterface) -> str | None:
        """None for the jobs that need a job script."""
        if not isinstance(job, SingleJobExecutorInterface) or job.benchmark is not None:
            return None
        # Snakemake would look for the stand-in inside the container.
        if DeploymentMethod.APPTAINER in self._workflow.deployment_settings.deployment_method:
            return None
        if not (shell := plain_shell(job)):
            return None
        # Until a job script evaluates `tmpdir`, the params that use it hold its placeholder.
        if str(job.resources["tmpdir"]) in job.format_wildcards("{params}"):
            return None
        return str(job.resources.get("shell_exec") or shell)

    def run(self, job: JobExecutorInterface, prefix: list[str], shell: str) -> None:
        view = _JobView(job, shell_exec=self._stand_ins.script(*prefix, shell), tmpdir=tempfile.gettempdir())
        executor = self._idle.pop() if self._idle else self._new_executor()
        executor.run_job(cast(JobExecutorInterface, view))

    def _new_executor(self) -> _Reporter:
        executor: _Reporter = self._kind(self._workflow, self._logger)
        executor.on_end = self._end
        self._executors.append(executor)
        return executor

    def _end(self, executor: _Reporter, job: JobExecutorInterface, has_succeeded: bool) -> None:
        self._idle.append(executor)
        self._on_end(job, has_succeeded)

    def terminate(self) -> None:
        self._stand_ins.terminate()

    def kill_after(self, deadline: float) -> None:
        self._stand_ins.kill_after(deadline)

    def shutdown(self) -> None:
        for executor in self._executors:
            executor.shutdown()  # type: ignore[no-untyped-call]
        self._stand_ins.close()
