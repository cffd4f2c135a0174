"""Parsl: one executor per node, and a join app that picks among them once a task's inputs exist.

parsl.load(Config(executors=ifs.parsl.executors()))

@ifs.parsl.placed
@bash_app
def project(inputs, outputs): ...
"""

import contextlib
import functools
import inspect
import math
import os
import shlex
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import parsl
from parsl.app.app import AppBase, join_app
from parsl.data_provider.files import File
from parsl.dataflow.futures import AppFuture
from parsl.executors import HighThroughputExecutor
from parsl.launchers import WrappedLauncher
from parsl.providers import LocalProvider

from ifs._advice import Advisor
from ifs._pool import Pool, words

__all__ = ["executors", "placed"]


@functools.cache
def _advisor(pool: Pool | None) -> Advisor:
    return Advisor(pool or Pool())


def executors(pool: Pool | None = None, **options: Any) -> list[HighThroughputExecutor]:
    """One executor for each live node, labelled with its name. `options` go to every `HighThroughputExecutor`.

    Each has as many workers as fit the job's cores there, at `cores_per_worker` each, and at most
    `max_workers_per_node`. Without a pool there is one executor, on this machine.
    """
    advisor = _advisor(pool)
    nodes = [node for node in advisor.members() if node.state in ("up", "slow")]
    options.setdefault("address", next((node.address for node in advisor.members() if node.here), "127.0.0.1"))
    return [
        HighThroughputExecutor(
            label=node.name,
            provider=LocalProvider(launcher=WrappedLauncher(shlex.join(advisor.pool.exec_prefix(node.name)))),
            **_sized(options, node.cores),
        )
        for node in nodes
    ] or [HighThroughputExecutor(**_sized(options, len(os.sched_getaffinity(0))))]


def _sized(options: dict[str, Any], cores: int) -> dict[str, Any]:
    """Parsl alone would count all cores of the machine, also those of other jobs."""
    workers = max(1, math.floor(cores / options.get("cores_per_worker", 1)))
    return options | {"max_workers_per_node": min(workers, options.get("max_workers_per_node") or workers)}


def placed(
    app: AppBase, *, seconds: float | None = None, require: Iterable[str] = (), pool: Pool | None = None
) -> Callable[..., AppFuture]:
    """Makes a Python or Bash app run where its files are: all in `inputs=`, and every other `File` argument."""
    require = words(require)

    @functools.cache
    def pinned(label: str) -> AppBase:
        # An app's executors are fixed when it is made, so each node gets an app of its own.
        return type(app)(
            app.func,
            data_flow_kernel=app.data_flow_kernel,
            executors=[label],
            cache=app.cache,
            ignore_for_cache=app.ignore_for_cache,
        )

    def choose(*args: Any, **kwargs: Any) -> Future[Any]:
        advisor = _advisor(pool)
        labels = list((app.data_flow_kernel or parsl.dfk()).executors) if app.executors == "all" else app.executors
        placement = advisor.place(_paths(args, kwargs), seconds=seconds, require=require, among=labels)
        future = (pinned(placement.node) if placement else app)(*args, **kwargs)
        future.add_done_callback(lambda _: advisor.finish(placement))
        return future

    choose.__name__ = f"place_{app.func.__name__}"
    # The join app must see `inputs` and `outputs` also where they are defaults, to wait for and to offer those files.
    defaults = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(app.func).parameters.items()
        if name in ("inputs", "outputs") and parameter.default is not parameter.empty
    ]
    vars(choose)["__signature__"] = inspect.Signature(defaults)
    joined: Callable[..., AppFuture] = join_app(choose, data_flow_kernel=app.data_flow_kernel)
    return joined


def _paths(args: Iterable[Any], kwargs: dict[str, Any]) -> list[str]:
    files: list[File | str] = [value for value in (*args, *kwargs.values()) if isinstance(value, File)]
    files += [value for value in kwargs.get("inputs", ()) if isinstance(value, File | str)]
    paths = []
    for file in files:
        # A remote file has no path until it is staged.
        with contextlib.suppress(ValueError):
            paths.append(os.fspath(file))
    return paths
