"""`ifs-mpirun`: the `runner` of cwltool's `--mpi-config-file`. It starts the ranks where the step's inputs are.

cwltool does not tell its runner the inputs. They are the files that the command line names, and those staged in the
working directory or given as standard input. Either way they are symlinks, which ifs follows.
"""

import argparse
import collections
import itertools
import os
import re
import shlex
import sys
from typing import NoReturn

from ifs._advice import Advisor
from ifs._pool import Node, Pool, program


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks")
    return int(text)


def _inputs(command: list[str]) -> list[str]:
    words = {part for word in command[1:] for part in (word, *re.split(r"[=,\s'\"]", word), word[2:])}
    # A bare `/` or `..` is an argument far more often than an input.
    named = sorted(word for word in words if word.strip("/.") and os.path.exists(word))
    redirected = [os.path.realpath("/dev/stdin")] if os.path.isfile("/dev/stdin") else []
    return [*named, *redirected, "."]


def _layout(pool: Pool, nodes: list[Node], ranks: dict[str, int], command: list[str]) -> list[str]:
    """mpirun's words for that many ranks on each of those nodes."""
    hostnames = {node.name: node.hostname for node in nodes}
    if len(set(hostnames.values())) == 1 < len(hostnames):
        # The nodes share one machine, as under `--local`, so only ifs can tell them apart.
        parts = ([":", "-n", str(count), *pool.exec_prefix(node), *command] for node, count in ranks.items())
        return list(itertools.chain.from_iterable(parts))[1:]
    hosts = ",".join(f"{hostnames[node]}:{count}" for node, count in ranks.items())
    return ["-host", hosts, "-n", str(sum(ranks.values())), *command]


def main() -> NoReturn:
    parser = argparse.ArgumentParser(prog="ifs-mpirun", description=__doc__, allow_abbrev=False)
    parser.add_argument("-n", dest="ranks", type=_positive, required=True, help="the number of ranks")
    parser.add_argument("--nodes", type=_positive, help="use at most this many nodes (default: one for each rank)")
    parser.add_argument("--require", action="append", default=[], help="as for `ifs place`")
    parser.add_argument("--mpirun", type=shlex.split, default=["mpirun"], help="the real launcher, with its flags")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("no command is given")

    prefix, words = [], ["-n", str(args.ranks), *command]
    with Pool() as pool:
        advisor = Advisor(pool)
        best = advisor.attempt(lambda: pool.rank(_inputs(command), require=args.require))
        if best and (nodes := advisor.members()):
            chosen = itertools.cycle(node.name for node in best[: args.nodes])
            words = _layout(pool, nodes, collections.Counter(itertools.islice(chosen, args.ranks)), command)
            # MPI then starts its helpers as tasks of the pool, with no step or login.
            prefix = [program(), "internal", "mpi", "--"]
    argv = [*prefix, *args.mpirun, *words]
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        sys.exit(f"ifs-mpirun: cannot run {argv[0]}: {error.strerror}")
