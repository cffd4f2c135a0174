"""Parsl: one executor per node, and a join app that picks among them once a task's inputs exist.

parsl.load(Config(executors=ifs.parsl.executors()))

@ifs.parsl.placed
@bash_app
def project(inputs, outputs): ...
"""

import copy
import functools
import shlex
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import parsl
from parsl.app.app import AppBase
from parsl.app.python import PythonApp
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

    Without a pool there is one executor, on this machine.
    """
    advisor = _advisor(pool)
    nodes = [node for node in advisor.members() if node.state in ("up", "slow")]
    options.setdefault("address", next((node.address for node in advisor.members() if node.here), "127.0.0.1"))
    launchers = {node.name: WrappedLauncher(shlex.join(advisor.pool.exec_prefix(node.name))) for node in nodes}
    return [
        HighThroughputExecutor(label=name, provider=LocalProvider(launcher=launcher), **options)
        for name, launcher in launchers.items()
    ] or [HighThroughputExecutor(**options)]


def placed(
    app: AppBase, *, seconds: float | None = None, require: Iterable[str] = (), pool: Pool | None = None
) -> Callable[..., AppFuture]:
    """Makes a Python or Bash app run where its files are: all in `inputs=`, and every other `File` argument."""
    require = words(require)

    def choose(*args: Any, **kwargs: Any) -> Future[Any]:
        advisor = _advisor(pool)
        files: list[File | str] = [value for value in (*args, *kwargs.values()) if isinstance(value, File)]
        files += [value for value in kwargs.get("inputs", ()) if isinstance(value, File | str)]
        paths = [file if isinstance(file, str) else file.path for file in files]
        labels = (app.data_flow_kernel or parsl.dfk()).executors if app.executors == "all" else app.executors
        placement = advisor.place(paths, seconds=seconds, require=require, among=list(labels))
        pinned = copy.copy(app)
        if placement:
            pinned.executors = [placement.node]
        future: AppFuture = pinned(*args, **kwargs)
        future.add_done_callback(lambda _: advisor.finish(placement))
        return future

    choose.__name__ = f"place_{app.func.__name__}"
    join = PythonApp(choose, data_flow_kernel=app.data_flow_kernel, executors=["_parsl_internal"], join=True)
    # So that `inputs` and `outputs` given as defaults count too.
    join.kwargs = {name: app.kwargs[name] for name in ("inputs", "outputs") if name in app.kwargs}
    return join
