"""The blocks of docs/scheduling.md, as they stand. The first is run by tests/e2e, and Dask's by test_dask.py."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, documented, shell, write

STEP = """
cwlVersion: v1.2
class: CommandLineTool
requirements:
  http://commonwl.org/cwltool#MPIRequirement: {processes: 2}
baseCommand: [echo, rank]
inputs: []
stdout: said
outputs: {said: stdout}
"""


def test_the_wheel_answers_in_a_clean_environment_that_is_not_activated(pool, tmp_path):
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    subprocess.run(["uv", "pip", "install", "--quiet", "--python", python, ROOT / "scheduler-hook/python"], check=True)
    assert list(tmp_path.glob("venv/lib/*/site-packages/ifs/py.typed"))
    # This is where the wheel of a release puts it.
    (tmp_path / "venv/bin/ifs").symlink_to(shutil.which("ifs"))
    write(pool, "n2", "reads.fastq", 1 << 20)
    said = shell('PATH=/nowhere "$PYTHON" -c "$BLOCK"', ".", PYTHON=python, BLOCK=documented("ifs.Pool"))
    assert said.splitlines() == ["{'n2': 1048576}", "n2"]


def test_the_version_ranges_are_those_that_the_package_declares():
    manual = (ROOT / "docs/scheduling.md").read_text()
    stated = re.findall(r"^\| `(\w+)` \| \D*([\d.]+) and later(?:, below (\d+))? \|$", manual, re.MULTILINE)
    project = (ROOT / "scheduler-hook/python/pyproject.toml").read_text()
    declared = re.findall(r'^(\w+) = \["\S+>=([\d.]+)(?:,<(\d+))?"\]$', project, re.MULTILINE)
    assert sorted(stated) == sorted(declared) and len(declared) == 4


def test_snakemake(tmp_path):
    (tmp_path / "Snakefile").write_text(
        'rule one:\n    output: "results/node"\n    shell: "echo $IFS_NODE >{output}"\n'
    )
    shell(documented("--executor ifs"), tmp_path)
    assert (tmp_path / "results/node").read_text() == "n0\n"


def test_parsl(tmp_path):
    (tmp_path / "block.py").write_text(documented("ifs.parsl"))
    script = """ifs run -- sh -c 'echo ACGT >reads.fastq; python "$IFS_START_DIR/block.py" && cat reads.count'"""
    assert shell(script, tmp_path) == "1 reads.fastq\n"


@pytest.mark.engine
def test_cwl(tmp_path):
    shutil.copy(ROOT / "examples/cwl/mpi.yml", tmp_path)
    (tmp_path / "step.cwl").write_text(STEP)
    shell(documented("cwltool"), tmp_path)
    assert (tmp_path / "results/said").read_text() == "rank\nrank\n"


def test_the_benchmark_builds_a_mosaic_on_slurm():
    if os.geteuid() or not all(map(shutil.which, ["sbatch", "mProjectPP"])):
        assert "IFS_TEST_NO_SKIP" not in os.environ
        pytest.skip("it needs root, Slurm and Montage")
    assert shell(documented("benches/placement/run"), ROOT, SIDE="2", PIXELS="100").startswith("placed ")
