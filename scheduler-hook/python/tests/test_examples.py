"""Each example runs as a user would start it, and ends with a table of where its files are."""

import os
import re
import subprocess
from pathlib import Path

import pytest


def holders_after(engine, folder):
    env = {key: value for key, value in os.environ.items() if key != "IFS_MOUNT"}
    script = Path(__file__).parents[3] / "examples" / engine / "run"
    done = subprocess.run([script], cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    rows = {line.split()[0]: set(re.findall(r"(n\d): ", line)) for line in done.stdout.splitlines() if line.strip()}
    return {name: nodes for name, nodes in rows.items() if nodes}


@pytest.mark.parametrize("engine", ["snakemake", "dask", "parsl"])
def test_shards_are_sorted_across_the_pool(engine, tmp_path):
    outputs = [nodes for name, nodes in holders_after(engine, tmp_path).items() if name.endswith(".sorted")]
    assert len(outputs) == 8 and len(set().union(*outputs)) > 1


def test_mpi_ranks_on_the_inputs_nodes_write_one_file(tmp_path):
    assert holders_after("cwl", tmp_path)["joined"] - {"n0"} == {"n2", "n3"}
