"""Runs each workload on every system in turn, round after round, and reports the medians."""

import argparse
import shutil
import statistics
import sys
from collections import defaultdict

from systems import SYSTEMS, call
from workloads import GROUPS

PEERS = ("MooseFS", "GlusterFS")
Seconds = dict[str, dict[str, list[float]]]


def measure(group: str, names: list[str], rounds: int, seconds: Seconds) -> None:
    nodes, mbit, workloads = GROUPS[group]
    systems = {name: SYSTEMS[name](nodes, mbit) for name in names}
    for _ in range(rounds):
        for workload in workloads:
            for name, system in systems.items():
                print(f"{workload.__name__} on {name}", file=sys.stderr)
                folders = [mount / "work" for mount in system.mounts]
                folders[0].mkdir()
                for row, took in workload(system, folders):
                    seconds[row][name].append(took)
                shutil.rmtree(folders[0])
    for system in systems.values():
        system.stop()


def report(seconds: Seconds, names: list[str]) -> None:
    print("| | Milliseconds | " + " | ".join(names) + " | Speed-up over the better peer |")
    print("|---|---|" + "--:|" * (len(names) + 1))
    speedups = []
    for number, (row, runs) in enumerate(seconds.items(), 1):
        medians = {name: statistics.median(runs[name]) for name in names}
        peers = [medians[peer] for peer in PEERS if peer in medians]
        speedups += [f"{min(peers) / medians['ifs']:.1f}"] if peers and "ifs" in medians else []
        cells = [f"{1000 * medians[name]:,.0f}" for name in names] + (speedups[-1:] or [""])
        print(f"| {number} | {row} | " + " | ".join(cells) + " |")
    if speedups:
        print('\n```mermaid\nxychart-beta\n    y-axis "Speed-up over the better peer"')
        print(f'    x-axis "Row" {[*range(1, len(speedups) + 1)]}\n    bar [{", ".join(speedups)}]\n```')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--systems", type=lambda text: text.split(","), default=list(SYSTEMS))
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    args = parser.parse_args()
    if unknown := {*args.systems, *args.groups} - {*SYSTEMS, *GROUPS}:
        parser.error(f"no such system or group: {', '.join(sorted(unknown))}")
    call("mount", "-t", "tmpfs", "tmpfs", "/run")
    seconds: Seconds = defaultdict(lambda: defaultdict(list))
    for group in args.groups:
        measure(group, args.systems, args.rounds, seconds)
    report(seconds, args.systems)


if __name__ == "__main__":
    main()
