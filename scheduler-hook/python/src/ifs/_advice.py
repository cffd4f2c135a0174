"""What the adapters share: placement as advice, which may fail without failing a task."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from ifs._connection import IfsError
from ifs._pool import AnyPath, Node, Placement, Pool

T = TypeVar("T")

_LOG = logging.getLogger("ifs")
_MEMBERS_SECONDS = 10.0
# A pool that is slow to fail gets at most one part in this many of the engine's time.
_REST_FACTOR = 10
_QUICK_FAILURE_SECONDS = 1.0


class Advisor:
    """Answers None where the pool cannot, with one warning in all."""

    def __init__(self, pool: Pool, warn: Callable[[str], object] = _LOG.warning) -> None:
        self.pool = pool
        self._warn = warn
        self._first_failure = threading.Lock()
        self._rest_until = 0.0
        self._members: list[Node] = []
        self._members_until = 0.0

    def place(
        self,
        inputs: Iterable[AnyPath],
        *,
        seconds: float | None = None,
        cores: int = 1,
        require: Iterable[str] = (),
        among: Iterable[str] | None = None,
        or_among: Collection[str] = (),
    ) -> Placement | None:
        """The task counts toward its node's load until `finish`. `or_among` count only if none of `among` fits."""
        place = functools.partial(
            self.pool.place, inputs, seconds=seconds, cores=cores, require=require, until_finished=True
        )

        def query() -> Placement:
            try:
                return place(among=among)
            except IfsError:
                if not or_among:
                    raise
                return place(among=or_among)

        return self.attempt(query)

    def exec_prefix(self, node: str, cores: int, require: Iterable[str]) -> list[str]:
        """As `Pool.exec_prefix`, but a command that is still waiting when its node leaves goes to another."""
        *words, dashes = self.pool.exec_prefix(node, cores=cores)
        words[words.index(f"--node={node}")] = f"--prefer={node}"
        return [*words, *(f"--require={word}" for word in require), dashes]

    def finish(self, placement: Placement | None) -> None:
        if placement:
            self.attempt(lambda: self.pool.finish(placement))

    def members(self) -> list[Node]:
        if time.monotonic() >= self._members_until and (nodes := self.attempt(self.pool.nodes)):
            self._members, self._members_until = nodes, time.monotonic() + _MEMBERS_SECONDS
        return self._members

    def attempt(self, query: Callable[[], T]) -> T | None:
        begun = time.monotonic()
        if begun < self._rest_until:
            return None
        try:
            return query()
        except IfsError as error:
            if (lost := time.monotonic() - begun) > _QUICK_FAILURE_SECONDS:
                self._rest_until = begun + _REST_FACTOR * lost
            self.give_up(str(error))
            return None

    def give_up(self, cause: str) -> None:
        if self._first_failure.acquire(blocking=False):
            self._warn(f"ifs cannot place tasks, so they run where they otherwise would: {cause}")
