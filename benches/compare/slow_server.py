"""A model of the global file system: a folder in memory, on which each call on metadata takes a millisecond."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent


def prepare(work: Path) -> list[str | Path]:
    """Gives the command that shows `work/store` at `work/server`."""
    for name in "store", "server":
        (work / name).mkdir(exist_ok=True)
    (work / "calls").touch()
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", work / "latency.so", HERE / "latency.c"], check=True)
    preload = ["env", f"LD_PRELOAD={work}/latency.so", f"CALL_LOG={work}/calls"]
    return [*preload, "bindfs", "--multithreaded", "--no-allow-other", work / "store", work / "server"]


@contextmanager
def mounted(work: Path) -> Iterator[None]:
    subprocess.run(prepare(work), check=True)
    try:
        yield
    finally:
        subprocess.run(["fusermount3", "-uz", work / "server"], check=True)


def measure(work: Path, job: Callable[[], object]) -> tuple[float, int]:
    """The seconds that `job` takes, and the calls that reach the server."""
    calls, begun = (work / "calls").stat().st_size, time.monotonic()
    job()
    return time.monotonic() - begun, (work / "calls").stat().st_size - calls
