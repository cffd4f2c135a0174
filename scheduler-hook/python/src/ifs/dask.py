"""Dask: a scheduler plugin that sends each task to its files, at the moment when its dependencies are done.

    client.register_plugin(ifs.dask.Placer())
    with ifs.dask.reads("tile.fits"):
        client.submit(project, "tile.fits", written)

The scheduler must run on a node of the pool. The pin is soft: an idle worker may still steal the task.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from dask.base import annotate
from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin, Status
from distributed.scheduler import TaskState, WorkerState

from ifs._advice import Advisor
from ifs._pool import AnyPath, Placement, Pool, absolute, words

__all__ = ["Placer", "reads"]

# The scheduler's event loop stands still during a query.
_TIMEOUT_SECONDS = 5.0


@contextlib.contextmanager
def reads(*inputs: AnyPath, seconds: float | None = None, require: Iterable[str] = ()) -> Iterator[None]:
    """Declares the files of the tasks made in this block. They need not exist yet.

    Without `seconds`, Dask's own average for the function is used.
    """
    with annotate(ifs={"inputs": absolute(inputs), "seconds": seconds, "require": words(require)}):
        yield


class Placer(SchedulerPlugin):
    """A worker belongs to the node that it is named after (`n3`, `n3-0`), or else to the one with its address."""

    name = "ifs"

    def __init__(self, mount: AnyPath | None = None) -> None:
        self._mount = os.environ.get("IFS_MOUNT") if mount is None else absolute([mount])[0]

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._advisor = Advisor(Pool(self._mount, timeout=_TIMEOUT_SECONDS))
        self._placed: dict[Key, Placement] = {}

    async def close(self) -> None:
        self._advisor.pool.close()

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        # Plugins hear of a transition before the scheduler acts on what follows from it.
        task = self._scheduler.tasks.get(key)
        if key in self._placed:
            is_over = finish not in ("processing", "queued", "no-worker")
            if is_over:
                self._advisor.finish(self._placed.pop(key))
            # Once the task has its worker, others may steal it. But a thief would not know what the task requires.
            if task and (is_over or not (task.annotations or {})["ifs"]["require"]):
                self._scheduler.set_restrictions({key: set()})
        if task and finish == "waiting":
            self._place_if_ready(task)
        elif task and finish == "memory":
            for dependent in task.waiters or ():
                self._place_if_ready(dependent)

    def _place_if_ready(self, task: TaskState) -> None:
        declared = (task.annotations or {}).get("ifs")
        pinned = task.worker_restrictions or task.host_restrictions or task.resource_restrictions
        if not declared or pinned or task.state != "waiting" or task.waiting_on or not self._scheduler.workers:
            return
        workers = self._workers_by_node(Status.running)
        # A task must rather wait for a paused worker than run without what it requires.
        paused = self._workers_by_node(Status.paused) if declared["require"] else {}
        if not workers and not paused:
            self._advisor.give_up("no running Dask worker has the name or the address of a node")
            return
        average = task.prefix.duration_average
        seconds = declared["seconds"] or (average if average > 0 else None)
        placement = self._advisor.place(
            declared["inputs"], seconds=seconds, require=declared["require"], among=workers or paused, or_among=paused
        )
        if placement:
            self._placed[task.key] = placement
            self._scheduler.set_restrictions({task.key: (paused | workers)[placement.node]})

    def _workers_by_node(self, status: Status) -> dict[str, set[str]]:
        """It is made anew for each task, since a pin to a worker that has just paused or left would strand the task."""
        members = self._advisor.members()
        names = {node.name for node in members}
        by_address = {node.address: node.name for node in members}
        workers: dict[str, set[str]] = {}
        for worker in self._scheduler.workers.values():
            if worker.status == status and (node := _named_after(worker, names) or by_address.get(worker.host)):
                workers.setdefault(node, set()).add(worker.address)
        return workers


def _named_after(worker: WorkerState, nodes: set[str]) -> str | None:
    name = str(worker.name)
    return next((node for node in (name, name.rpartition("-")[0]) if node in nodes), None)
