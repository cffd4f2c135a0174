#!/usr/bin/env python3
"""Unmodified projects on a slow file server, run directly and under `--overlay`. Both must leave the same files.

Each folder of `projects/` has `prepare`, which makes its inputs, and `run`. Its `work/` is scratch.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import slow_server

HERE = Path(__file__).resolve().parent
IFS = os.environ.get("IFS_BIN", str(HERE / "../../target/release/ifs"))
ADDED_LINE = [IFS, "run", "--local", "4", "--overlay", ".", "--scratch", "work/", "--"]
# Beside scratch, these differ between any two runs.
NOT_COMPARED = {"work", ".git", ".snakemake"}


def call(folder: Path, *argv: str | Path) -> None:
    env = os.environ | {"PWD": str(folder), "EXAMPLES": str(HERE / "../../examples")}
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{argv} failed in {folder}:\n{done.stdout}{done.stderr}")


def results(top: Path) -> dict[Path, tuple[int, bytes]]:
    paths = (path for path in top.rglob("*") if path.relative_to(top).parts[0] not in NOT_COMPARED)
    return {
        path.relative_to(top): (path.lstat().st_mode, path.read_bytes() if path.is_file() else b"") for path in paths
    }


def one_round(work: Path, project: str, size: int) -> list[float]:
    """Both runs have the same path, since a project may write that into its results."""
    prepared, real, shown = work / "prepared", work / "store/project", work / "server/project"
    shutil.copytree(HERE / "projects" / project, prepared)
    call(prepared, "./prepare", str(size))
    figures, left = [], []
    for prefix in [], ADDED_LINE:
        with slow_server.mounted(work):
            shutil.copytree(prepared, real, symlinks=True)
            figures.append(slow_server.measure(work, partial(call, shown, *prefix, "./run")))
        left.append(results(real))
        shutil.rmtree(real)
    if differing := sorted({str(path) for path, _ in left[0].items() ^ left[1].items()}):
        sys.exit(f"{project}: ifs has left other results: {', '.join(differing[:20])}")
    if left[0] == results(prepared):
        sys.exit(f"{project} has left no results")
    (direct, direct_calls), (pooled, pooled_calls) = figures
    return [direct, pooled, direct / pooled, direct_calls, pooled_calls]


def main() -> None:
    known = sorted(os.listdir(HERE / "projects"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=200, help="about how many inputs each project has")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("projects", nargs="*", default=known, help=", ".join(known))
    args = parser.parse_args()
    if unknown := {*args.projects} - {*known}:
        parser.error(f"no such project: {', '.join(sorted(unknown))}")
    print(
        "| Project | Directly, s | With the added line, s | Speed-up | Calls to the server, directly | With the line |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for project in args.projects:
        rounds = []
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory(dir="/dev/shm") as work:
                rounds.append(one_round(Path(work), project, args.size))
        medians = map(statistics.median, zip(*rounds, strict=True))
        print("| {} | {:.1f} | {:.1f} | {:.1f} | {:,.0f} | {:,.0f} |".format(project, *medians), flush=True)


if __name__ == "__main__":
    main()
