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
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from ifs._advice import Advisor
from ifs._pool import AnyPath, Node, Placement, Pool, absolute, words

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
        self._members: list[Node] | None = None
        self._workers: dict[str, set[str]] = {}

    async def close(self) -> None:
        self._advisor.pool.close()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._members = None

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._members = None

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        # Plugins hear of a transition before the scheduler acts on what follows from it.
        task = self._scheduler.tasks.get(key)
        if finish not in ("processing", "queued", "no-worker") and key in self._placed:
            self._advisor.finish(self._placed.pop(key))
            if task:
                task.worker_restrictions, task.loose_restrictions = None, False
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
        workers = self._workers_by_node()
        if not workers:
            self._advisor.give_up("no Dask worker has the name or the address of a node")
            return
        average = task.prefix.duration_average
        seconds = declared["seconds"] or (average if average > 0 else None)
        placement = self._advisor.place(declared["inputs"], seconds=seconds, require=declared["require"], among=workers)
        if placement:
            self._placed[task.key] = placement
            self._scheduler.set_restrictions({task.key: workers[placement.node]})
            # A thief would not know what the task requires.
            task.loose_restrictions = not declared["require"]

    def _workers_by_node(self) -> dict[str, set[str]]:
        members = self._advisor.members()
        if members is not self._members:
            self._members, self._workers = members, {}
            names = {node.name for node in members}
            by_address = {node.address: node.name for node in members}
            for worker in self._scheduler.workers.values():
                if node := _named_after(worker, names) or by_address.get(worker.host):
                    self._workers.setdefault(node, set()).add(worker.address)
        return self._workers


def _named_after(worker: WorkerState, nodes: set[str]) -> str | None:
    name = str(worker.name)
    return next((node for node in (name, name.rpartition("-")[0]) if node in nodes), None)
