"""Each example runs as a user would start it, and ends with a table of where its files are."""

import re

import pytest
from conftest import ROOT, shell


def holders_after(engine, folder):
    lines = shell('"$RUN"', folder, RUN=ROOT / "examples" / engine / "run").splitlines()
    rows = {line.split()[0]: set(re.findall(r"(n\d): ", line)) for line in lines if line.strip()}
    return {name: nodes for name, nodes in rows.items() if nodes}


@pytest.mark.parametrize("engine", ["snakemake", "dask", "parsl"])
def test_shards_are_sorted_across_the_pool(engine, tmp_path):
    outputs = [nodes for name, nodes in holders_after(engine, tmp_path).items() if name.endswith(".sorted")]
    assert len(outputs) == 8 and len(set().union(*outputs)) > 1


def test_mpi_ranks_on_the_inputs_nodes_write_one_file(tmp_path):
    assert holders_after("cwl", tmp_path)["joined"] - {"n0"} == {"n2", "n3"}
