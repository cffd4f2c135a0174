#!/usr/bin/env python3
"""Small files on a slow file server, used directly and through a pool of four nodes. Needs bindfs and a C compiler."""

import argparse
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from slow_server import measure, mounted

HERE = Path(__file__).resolve().parent
IFS = os.environ.get("IFS_BIN", str(HERE / "../../target/release/ifs"))
NODES = 4
CONTENT = bytes(2048)


def output(*argv: str | Path) -> str:
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def write_files(top: Path, directories: int, each: int) -> None:
    for directory in range(directories):
        (top / str(directory)).mkdir(parents=True, exist_ok=True)
        for name in range(each):
            (top / f"{directory}/{name}").write_bytes(CONTENT)


def write_at_once(tops: list[Path], directories: int, each: int) -> None:
    with ProcessPoolExecutor(NODES) as tasks:
        folders = [top / f"task{number}" for number, top in enumerate(tops)]
        list(tasks.map(partial(write_files, directories=directories, each=each), folders))


def read_files(top: Path) -> None:
    for directory in sorted(top.iterdir()):
        for file in sorted(directory.iterdir()):
            assert file.read_bytes() == CONTENT


def one_round(work: Path, files: int) -> Iterator[tuple[str, tuple[float, int], tuple[float, int]]]:
    server, mount = work / "server", work / "mount"
    for side in "direct", "pooled":
        write_files(work / f"store/{side}-in", 10, files // 20)
    attached = ["--input", f"{server}/pooled-in:in", "--output", f"{server}/pooled-out:out"]
    output(IFS, "up", "--local", str(NODES), "--mount", mount, *attached)
    try:
        where = [IFS, "exec", "--mount", str(mount), "--node"]
        mounts = [Path(output(*where, f"n{node}", "--", "printenv", "IFS_MOUNT")) for node in range(NODES)]

        def through_pool(name: str, directories: int, each: int) -> None:
            write_at_once([top / "out" / name for top in mounts], directories, each)
            output(IFS, "flush", "--mount", mount)

        for name, each in ("many", 25), ("few", files // NODES):
            directories = files // NODES // each
            direct = partial(write_at_once, [server / "direct-out" / name] * NODES, directories, each)
            pooled = partial(through_pool, name, directories, each)
            label = f"Four tasks write {files:,} files in {NODES * directories} directories"
            yield label, measure(work, direct), measure(work, pooled)
        direct, pooled = partial(read_files, server / "direct-in"), partial(read_files, mounts[1] / "in")
        yield f"One task reads {files // 2:,} files in 10 directories", measure(work, direct), measure(work, pooled)
    finally:
        output(IFS, "down", "--mount", mount)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=4000, help="a multiple of 100")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows: list[tuple[str, list[float]]] = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as work, mounted(Path(work)):
            for label, direct, pooled in one_round(Path(work), args.files):
                rows.append((label, [direct[0], pooled[0], direct[0] / pooled[0], pooled[1] / direct[1]]))
    print("| Files of 2 KiB | Directly, s | Through ifs, s | Speed-up | Calls to the server, against direct |")
    print("|---|--:|--:|--:|--:|")
    for label in dict(rows):
        columns = zip(*(figures for name, figures in rows if name == label), strict=True)
        print(f"| {label} | " + " | ".join(f"{statistics.median(column):.2f}" for column in columns) + " |")


if __name__ == "__main__":
    main()
