#!/usr/bin/env python3
"""Measures what daemons cost as a pool fills: with many files, with one long file, and at rest. Prints Markdown."""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
IFS = os.environ.get("IFS_BIN", Path(__file__).resolve().parent.parent / "target/release/ifs")
# Each is the other's backup, so there are two copies of every record.
NODES = 2
RAM_MIB_WHILE_STREAMING = 256
IDLE_SECONDS = 30
TURNS = 100


@dataclass
class Pool:
    mounts: list[Path]
    pids: list[int]

    def memory(self, key: str) -> list[int]:
        words = [Path(f"/proc/{pid}/status").read_text().split() for pid in self.pids]
        return [1024 * int(status[status.index(f"{key}:") + 1]) for status in words]

    def cpu_seconds(self) -> list[float]:
        threads = [Path(f"/proc/{pid}/task").glob("*/schedstat") for pid in self.pids]
        return [sum(int(thread.read_text().split()[0]) for thread in daemon) / 1e9 for daemon in threads]

    def print_idle(self, when: str) -> None:
        before = self.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        busiest = max(late - early for early, late in zip(before, self.cpu_seconds(), strict=True))
        print(f"Idle {when}, the busier daemon takes {busiest / IDLE_SECONDS:.2%} of a core.")


@contextmanager
def pool(*flags: str) -> Iterator[Pool]:
    with tempfile.TemporaryDirectory() as folder:
        mounts = [Path(folder, f"n{node}") for node in range(NODES)]
        shared = ["--pool", f"{folder}/pool", "--listen", "127.0.0.1", "--expect", str(NODES), *flags]
        daemons = [subprocess.Popen([IFS, "daemon", *shared, "--name", at.name, "--mount", at]) for at in mounts]
        try:
            while not all(mount.is_mount() for mount in mounts):
                if any(daemon.poll() is not None for daemon in daemons):
                    raise SystemExit("a daemon did not start")
                time.sleep(0.1)
            yield Pool(mounts, [daemon.pid for daemon in daemons])
        finally:
            subprocess.run([IFS, "down", "--force", "--mount", mounts[0]], check=False)
            for daemon in daemons:
                daemon.terminate()
                daemon.wait()


def rates(work: Callable[[str], object], lists: list[list[str]]) -> list[float]:
    """The lists take turns, so that the machine's slow spells strike all alike."""
    seconds = [0.0] * len(lists)
    for turn in range(TURNS):
        for at, paths in enumerate(lists):
            begun = time.perf_counter()
            for path in paths[len(paths) * turn // TURNS : len(paths) * (turn + 1) // TURNS]:
                work(path)
            seconds[at] += time.perf_counter() - begun
    return [len(paths) / taken for paths, taken in zip(lists, seconds, strict=True)]


def create(path: str) -> None:
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    os.write(file, bytes(1024))
    os.close(file)


def read(path: str) -> None:
    file = os.open(path, os.O_RDONLY)
    if len(os.read(file, 4096)) != 1024:
        raise SystemExit(f"{path} has the wrong size")
    os.close(file)


def lay_out(mount: Path, count: int, directories: int) -> list[str]:
    for directory in range(directories):
        (mount / str(directory)).mkdir()
    return [f"{mount}/{number * directories // count}/file{number:07}" for number in range(count)]


def files(args: argparse.Namespace) -> None:
    shapes = (args.files // 10, 1), (args.files, 1), (args.files, 1000)
    with ExitStack() as stack:
        pools = [stack.enter_context(pool("--ram-size", f"{count * 4096 + 64 * MIB}")) for count, _ in shapes]
        lists = [lay_out(nodes.mounts[0], *shape) for nodes, shape in zip(pools, shapes, strict=True)]

        def memory_a_node() -> list[float]:
            time.sleep(args.settle)
            return [sum(nodes.memory("RssAnon")) / NODES for nodes in pools]

        empty = memory_a_node()
        columns = [rates(create, lists), rates(os.stat, lists), rates(read, lists)]
        full = memory_a_node()
        columns.append(rates(os.unlink, lists))
        emptied = memory_a_node()
    print("| Files | Directories | Create/s | Stat/s | Read/s | Remove/s | Bytes a file and copy | MiB kept after |")
    print("|--:" * 8 + "|")
    for at, (count, directories) in enumerate(shapes):
        growth = (full[at] - empty[at]) / count, (emptied[at] - empty[at]) / MIB
        cells = count, directories, *(column[at] for column in columns), *growth
        print("|", " | ".join(f"{cell:,.0f}" for cell in cells), "|")


def stream(args: argparse.Namespace) -> None:
    with (
        tempfile.TemporaryDirectory(dir=args.ssd) as ssd,
        pool("--ram-size", f"{RAM_MIB_WHILE_STREAMING}MiB", "--ssd", ssd, "--ssd-size", f"{args.gib + 1}GiB") as nodes,
    ):
        block = bytearray(os.urandom(MIB))
        with open(nodes.mounts[0] / "stream", "wb", buffering=0) as out:
            for _ in range(1024 * args.gib):
                out.write(block)
        with open(nodes.mounts[1] / "stream", "rb", buffering=0) as file:
            if sum(file.read(MIB) == block for _ in range(1024 * args.gib)) != 1024 * args.gib:
                raise SystemExit("the stream came back wrong")
        writer, reader = (f"{peak / MIB:.0f} MiB" for peak in nodes.memory("VmHWM"))
        print(f"Streaming {args.gib} GiB, the writer's daemon peaks at {writer} and the reader's at {reader}.")


def idle(args: argparse.Namespace) -> None:
    with pool() as nodes:
        time.sleep(args.settle)
        nodes.print_idle("and empty")
        for number in range(args.files // 10):
            create(f"{nodes.mounts[0]}/{number}")
        time.sleep(args.settle)
        nodes.print_idle(f"with {args.files // 10:,} files")


def main() -> None:
    parts = {part.__name__: part for part in (files, stream, idle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000, help="each takes 4 KiB of RAM")
    parser.add_argument("--gib", type=int, default=20, help="the stream's size; it takes twice that of the disk")
    parser.add_argument("--ssd", default="/var/tmp", help="a folder on that disk")
    parser.add_argument("--settle", type=float, default=8, help="seconds for daemons to catch up and trim their heaps")
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    for name in [args.only] if args.only else parts:
        parts[name](args)
        print()


if __name__ == "__main__":
    main()
