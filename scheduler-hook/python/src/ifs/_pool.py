"""The questions that a pool answers, and the types of the answers."""

import os
import shutil
import sysconfig
import uuid
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ifs._connection import Connection

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


@dataclass(frozen=True, kw_only=True)
class Location:
    """`size` is None for a missing file. `nodes` gives the bytes on each node that has any, copies included."""

    path: str
    size: int | None
    nodes: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """`seconds` is what the task would lose on this node, to fetching and to waiting for a core."""

    name: str
    local_bytes: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a task was sent."""

    node: str
    _key: str | None = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Node:
    """`address` is the IP address of its daemon, and `here` says whether it is the caller's own node."""

    name: str
    state: str
    address: str
    hostname: str
    cores: int
    here: bool


def absolute(paths: Iterable[AnyPath]) -> list[str]:
    if isinstance(paths, str | bytes):
        raise TypeError("expected a list of paths, not one path")
    # Not abspath, which would resolve `link/..` without looking at the link.
    return [path if os.path.isabs(path) else os.path.join(os.getcwd(), path) for path in map(os.fsdecode, paths)]


def _known(kind: type[Candidate | Node], answer: dict[str, Any]) -> dict[str, Any]:
    """A later `ifs` may answer with more keys."""
    return {known.name: answer[known.name] for known in fields(kind)}


def words(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def program(name: str = "ifs") -> str:
    """The wheel puts `ifs` among its environment's scripts, which are on PATH only if that is activated."""
    return name if shutil.which(name) else shutil.which(name, path=sysconfig.get_path("scripts")) or name


class Pool:
    """One lasting connection to a pool, which threads may share. Any question can raise `IfsError`.

    Without `mount`, the pool is that of `IFS_MOUNT`, then of the current directory, then `/ifs`.
    `command` is the `ifs` binary, which is looked for on PATH and then among this interpreter's scripts.
    `timeout` is the seconds to wait for an answer.
    """

    def __init__(self, mount: AnyPath | None = None, *, command: str = "ifs", timeout: float = 30.0) -> None:
        self._command = program(command)
        self._flags = [] if mount is None else ["--mount", *absolute([mount])]
        self._connection = Connection([self._command, "queries", *self._flags], timeout)
        weakref.finalize(self, self._connection.close)

    def locate(self, paths: Iterable[AnyPath]) -> list[Location]:
        """Where these files are, in the order asked."""
        asked = absolute(paths)
        found = self._connection.ask({"locate": asked})
        return [Location(path=path, size=at["size"], nodes=at["nodes"]) for path, at in zip(asked, found, strict=True)]

    def place(
        self,
        inputs: Iterable[AnyPath],
        *,
        seconds: float | None = None,
        cores: int = 1,
        require: Iterable[str] = (),
        among: Iterable[str] | None = None,
        until_finished: bool = False,
    ) -> Placement:
        """Picks the node where a task would finish first, and counts the task toward that node's load.

        Inputs may be directories, symlinks or not yet there. `require` takes the words of `ifs place --require`, and
        `among` limits the choice to these nodes. The task counts for its `seconds` or, with `until_finished`, until
        it is given to `finish`.
        """
        task = {**_task(inputs, seconds, require, among), "cores": cores}
        key = uuid.uuid4().hex if until_finished else None
        return Placement(node=self._connection.ask({"place": {"task": task, "key": key}}), _key=key)

    def finish(self, placement: Placement) -> None:
        """Frees the cores of a task that was placed with `until_finished`."""
        if key := placement._key:  # noqa: SLF001 - The field is hidden from callers, and is the pool's own.
            self._connection.ask({"finish": key})

    def rank(
        self,
        inputs: Iterable[AnyPath],
        *,
        seconds: float | None = None,
        require: Iterable[str] = (),
        among: Iterable[str] | None = None,
    ) -> list[Candidate]:
        """Every node that could take the task, best first. Adds nothing to their load."""
        nodes = self._connection.ask({"rank": _task(inputs, seconds, require, among)})
        return [Candidate(**_known(Candidate, node)) for node in nodes]

    def nodes(self) -> list[Node]:
        """The pool's members, in the order of joining."""
        return [Node(**_known(Node, node)) for node in self._connection.ask({"nodes": None})]

    def exec_prefix(self, node: str, *, cores: int = 0) -> list[str]:
        """The words to put before a command so that it runs on `node`, once it can hold `cores` of the node's."""
        held = [f"--cores={cores}"] if cores else []
        return [self._command, "exec", *self._flags, f"--node={node}", *held, "--"]

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> "Pool":  # noqa: PYI034 - typing.Self needs Python 3.11
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _task(
    inputs: Iterable[AnyPath], seconds: float | None, require: Iterable[str], among: Iterable[str] | None
) -> dict[str, Any]:
    return {
        "inputs": absolute(inputs),
        "seconds": seconds,
        "require": words(require),
        "among": None if among is None else words(among),
    }
