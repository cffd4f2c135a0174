"""What `ifs-mpirun` tells MPI. The CWL example, in test_examples.py, runs it under cwltool and Open MPI."""

import dataclasses
import os
import subprocess

from conftest import write

from ifs._mpirun import _layout


def mpirun(*words, **env):
    argv = ["ifs-mpirun", "--mpirun=printf '%s '", *words]
    return subprocess.run(argv, env={**os.environ, **env}, capture_output=True, text=True, check=True)


def test_ranks_go_to_staged_and_named_inputs(pool, monkeypatch):
    write(pool, "n1", "staged")
    write(pool, "n3", "named", 48 << 20)
    os.mkdir("step")
    monkeypatch.chdir("step")
    os.symlink("../staged", "link")
    assert mpirun("-n", "3", "--nodes=2", "--", "tool", "--in=../named").stdout == (
        "-n 2 ifs exec --node=n3 -- tool --in=../named : -n 1 ifs exec --node=n1 -- tool --in=../named "
    )


def test_separate_machines_are_given_as_hosts(pool):
    nodes = [dataclasses.replace(pool.nodes()[0], name=name, hostname=f"{name}.site") for name in "abc"]
    assert _layout(pool, nodes, {"c": 2, "a": 1}, ["tool"]) == ["-host", "c.site:2,a.site:1", "-n", "3", "tool"]


def test_without_a_pool_mpi_chooses_with_one_warning(pool):
    done = mpirun("-n", "2", "tool", "-n", IFS_MOUNT="/nowhere")
    assert (done.stdout, done.stderr.count("ifs cannot place tasks")) == ("-n 2 tool -n ", 1)
