#!/usr/bin/env python3
"""Runs mdtest and IOR with the IO500's flags on four local nodes, one MPI rank each, and prints the medians.

`ior`, `mdtest` and Open MPI's `mpirun` must be on PATH. IFS_BIN names the binary. Each phase is done by another node
than the one before, and all that is read is checked.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NODES = 4
IFS = os.environ.get("IFS_BIN", Path(__file__).resolve().parents[1] / "target/release/ifs")
PHASES = {
    "create/s": "File creation",
    "stat/s": "File stat",
    "read/s": "File read",
    "remove/s": "File removal",
    "write, MiB/s": "write",
    "read, MiB/s": "read",
}
# Idle ranks yield in a loop, which would take the cores from the daemons.
NAP = "#include <unistd.h>\nint sched_yield(void) { return usleep(200); }\n"
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca pml ob1"
ONE_MACHINE = "--mca btl self,vader --mca btl_vader_single_copy_mechanism none --mca oob_tcp_if_include lo"


def commands(files: int, mib: int) -> dict[str, str]:
    ior = "ior -w -r -R -G 27 -l offset -C -Q 1 -g -e"
    return {
        "mdtest easy": f"mdtest -n {files} -F -u -L -N 1 -C -T -r -d easy",
        "mdtest hard": f"mdtest -n {files} -F -t -w 3901 -e 3901 -X -N 1 -d hard",
        "IOR easy": f"{ior} -F -t 1m -b {mib}m -o own",
        "IOR hard": f"{ior} -t 47008 -b 47008 -s {files} -o shared",
    }


@contextmanager
def pool(work: Path) -> Iterator[list[str]]:
    mount = ["--mount", str(work / "mount")]
    subprocess.run([IFS, "up", "--local", str(NODES), "--ram-size", "1GiB", *mount], check=True, capture_output=True)
    try:
        ask = [[IFS, "exec", *mount, "--node", f"n{node}", "--", "printenv", "IFS_MOUNT"] for node in range(NODES)]
        yield [subprocess.check_output(words, text=True).strip() for words in ask]
    finally:
        subprocess.run([IFS, "down", *mount], check=True, capture_output=True)


def measure(command: str, folders: list[str], work: Path) -> dict[str, float]:
    argv = f"{MPIRUN} {ONE_MACHINE}".split()
    for folder in folders:
        argv += ["-np", "1", "-wdir", folder, "-x", f"LD_PRELOAD={work}/nap.so", *command.split(), ":"]
    apart = {"IOR_FAKE_NODES": str(NODES), "IOR_FAKE_TASK_PER_NODES": "1"}
    done = subprocess.run(argv[:-1], env=os.environ | apart, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode or re.search(r"(?i)incorrect data|verif\w+ (error|fail)", done.stdout + done.stderr):
        raise SystemExit(f"{command} failed:\n{done.stdout}{done.stderr}")
    found = {phase: re.search(rf"(?m)^\s*{label}\s+([\d.]+)", done.stdout) for phase, label in PHASES.items()}
    return {phase: float(rate[1]) for phase, rate in found.items() if rate and float(rate[1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--files", type=int, default=1000, help="files, and records of the shared file, for each rank")
    parser.add_argument("--mib", type=int, default=128, help="the size of each rank's own file")
    parser.add_argument(
        "--beside",
        nargs=1 + NODES,
        action="append",
        default=[],
        metavar=("NAME", *["FOLDER"] * NODES),
        help="another file system that is running, with each node's mount of it",
    )
    args = parser.parse_args()
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as made, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        work, others = Path(made), {name: folders for name, *folders in args.beside} | {"tmpfs": [memory] * NODES}
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", work / "nap.so"], input=NAP, text=True, check=True)
        for _ in range(args.rounds):
            with pool(work) as mounts:
                for test, command in commands(args.files, args.mib).items():
                    for system, folders in ({"ifs": mounts} | others).items():
                        for phase, rate in measure(command, folders, work).items():
                            rates[f"{test}: {phase}"][system].append(rate)
    systems = ["ifs", *others]
    print("| | " + " | ".join(systems) + " |\n|---|" + "--:|" * len(systems))
    for row, runs in rates.items():
        print(f"| {row} | " + " | ".join(f"{statistics.median(runs[system]):,.0f}" for system in systems) + " |")


if __name__ == "__main__":
    main()
