import os
import subprocess
from pathlib import Path

from conftest import holders, write

COPY = """
rule all:
    input: expand("{node}.out", node=["n1", "n2", "n3"])
rule copy:
    input: "{node}.in", expand("small/{n}", n=range(120))
    output: "{node}.out"
    resources: ifs_seconds=0.01
    shell: "cp {input[0]} {output}"
"""


def snakemake(rules, **env):
    Path("Snakefile").write_text(rules)
    argv = ["snakemake", "--executor", "ifs", "--jobs", "4"]
    return subprocess.run(argv, env={**os.environ, **env}, capture_output=True, text=True, check=False)


def prepare(pool):
    os.mkdir("small")
    for n in range(120):
        Path(f"small/{n}").touch()
    for node in ("n1", "n2", "n3"):
        write(pool, node, f"{node}.in")


def test_jobs_with_long_input_lists_run_on_their_data(pool):
    prepare(pool)
    done = snakemake(COPY)
    assert done.returncode == 0, done.stderr
    for node in ("n1", "n2", "n3"):
        assert holders(pool, f"{node}.out") == holders(pool, f"{node}.in") == {node}


def test_without_a_pool_jobs_run_here_with_one_warning(pool):
    prepare(pool)
    done = snakemake(COPY, IFS_MOUNT="/nowhere")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("ifs cannot place tasks") == 1
    assert holders(pool, "n3.out") == {"n0"}


def test_a_failing_job_fails_the_workflow(pool):
    done = snakemake('rule fail:\n    output: "never"\n    shell: "echo own words >&2; exit 3"\n')
    assert done.returncode == 1 and "own words" in done.stderr and "ended with status 1" in done.stderr
