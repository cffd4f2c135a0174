"""What is measured. Each workload gets a fresh folder as every node sees it, and yields rows of seconds."""

import os
import random
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from systems import Ifs, System, call

HERE = Path(__file__).resolve().parent
MIB = 1 << 20
Rows = Iterator[tuple[str, float]]
T = TypeVar("T")


def timed(row: str, work: Callable[[], object]) -> tuple[str, float]:
    begun = time.perf_counter()
    work()
    return row, time.perf_counter() - begun


def together(work: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(work, items))


def write(path: Path, piece: bytes, count: int = 1) -> None:
    with open(path, "wb", buffering=0) as file:
        for _ in range(count):
            file.write(piece)


def read(path: Path, size: int) -> None:
    buffer = bytearray(min(size, MIB))
    with open(path, "rb", buffering=0) as file:
        if sum(iter(lambda: file.readinto(buffer), 0)) != size:
            raise RuntimeError(f"{path} has the wrong size")


def small_files(_: System, at: list[Path]) -> Rows:
    data = os.urandom(4096)

    def each(row: str, folder: Path, work: Callable[[Path], object]) -> tuple[str, float]:
        paths = [folder / str(number) for number in range(1000)]
        return timed(f"{row} 1,000 files of 4 KiB", lambda: [work(path) for path in paths])

    (at[0] / "own").mkdir()
    yield each("Create", at[0] / "own", lambda path: write(path, data))
    yield each("Read", at[0] / "own", lambda path: read(path, len(data)))
    yield each("Remove", at[0] / "own", Path.unlink)
    (at[2] / "shared").mkdir()
    write(at[2] / "shared/first", data)
    yield each("In another node's directory, create", at[0] / "shared", lambda path: write(path, data))
    yield each("From a third node, read", at[1] / "shared", lambda path: read(path, len(data)))
    yield each("In another node's directory, remove", at[0] / "shared", Path.unlink)


def streams(_: System, at: list[Path]) -> Rows:
    data = os.urandom(MIB)
    yield timed("Write 256 MiB", lambda: write(at[0] / "stream", data, 256))
    yield timed("Read 256 MiB", lambda: read(at[0] / "stream", 256 * MIB))
    yield timed("Read 256 MiB from another node", lambda: read(at[1] / "stream", 256 * MIB))
    yield timed("Write 16 MiB in 4 KiB calls", lambda: write(at[0] / "pages", data[:4096], 4096))


def montage(system: System, at: list[Path]) -> Rows:
    settings = [f"PATH={HERE}/bin:{os.environ['PATH']}", f"MOUNTS={system.mounts[0].parent}", f"IFS_MOUNT={at[0]}"]
    yield timed("Montage, 16 tiles", lambda: call("env", *settings, HERE / "../../examples/montage/mosaic.sh"))


def blast(_: System, at: list[Path]) -> Rows:
    letters = random.Random(1)
    proteins = [f">p{number}\n{''.join(letters.choices('ACDEFGHIKLMNPQRSTVWY', k=300))}\n" for number in range(40_000)]
    (at[0] / "proteins.fa").write_text("".join(proteins))
    (at[0] / "query.fa").write_text(proteins[7])

    def search() -> None:
        quiet = ["env", "BLAST_USAGE_REPORT=false", "env", "-C"]
        call(*quiet, at[0], "makeblastdb", "-dbtype", "prot", "-in", "proteins.fa", "-out", "db")
        query = ["blastp", "-db", "db", "-query", "query.fa", "-outfmt", "6", "-out"]
        together(lambda node: call(*quiet, at[node], *query, f"hits{node}"), range(len(at)))

    yield timed("BLAST: build a database, search on 4 nodes", search)


def scatter(_: System, at: list[Path]) -> Rows:
    write(at[0] / "database", os.urandom(MIB), 8)
    yield timed("16 nodes read one 8 MiB file", lambda: together(lambda folder: read(folder / "database", 8 * MIB), at))


def reduce(system: System, at: list[Path]) -> Rows:
    keys = [f"{os.urandom(24).hex()}\n" for _ in range(12_000)]
    for number in range(4 * len(at)):
        (at[number % len(at)] / f"part{number}").write_text("".join(random.sample(keys, 10_000)))
    parts, union = sorted(at[0].glob("part*")), at[0] / "union"
    tree = [os.environ["IFS_BIN"], "reduce", "--commutative", "--output", union, *parts, "--"]
    words = (
        [*tree, "sort", "-u", "-o", "{output}", "{inputs}"]
        if isinstance(system, Ifs)
        else ["sort", "-u", "-o", union, *parts]
    )
    yield timed("Union of 64 files from 16 nodes", lambda: call("env", "LC_ALL=C", *words))  # type: ignore[arg-type]


def python_import(_: System, at: list[Path]) -> Rows:
    packages = ["asyncio", "concurrent", "email", "http", "json", "logging", "unittest", "xml"]
    for package in packages:
        shutil.copytree(Path(os.__file__).parent / package, at[0] / package)
    script = "import asyncio, email.mime.text, http.client, json, logging.handlers, unittest, xml.dom.minidom"
    yield timed(
        "Python import on 16 nodes",
        lambda: together(lambda folder: call("env", f"PYTHONPATH={folder}", sys.executable, "-B", "-c", script), at),
    )


Workload = Callable[[System, list[Path]], Rows]
# Each group's nodes, the speed of their links in Mbit/s, and its workloads.
GROUPS: dict[str, tuple[int, int | None, list[Workload]]] = {
    "files": (4, None, [small_files, streams]),
    "programs": (4, None, [montage, blast]),
    "collectives": (16, 100, [scatter, reduce, python_import]),
}
