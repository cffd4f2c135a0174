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
    done = snakemake('rule fail:\n    output: "never"\n    shell: "echo own words >&2; false | cat; touch never"\n')
    assert done.returncode == 1 and "own words" in done.stderr and "non-zero exit code" in done.stderr
    done = snakemake('rule fail:\n    output: "never"\n    run: raise ValueError("own words")\n')
    assert done.returncode == 1 and "own words" in done.stderr and "ended with status 1" in done.stderr


KINDS = """
rule all:
    input: "shell.out", "script.out", "run.out"
rule by_shell:
    input: "n1.in"
    output: "shell.out"
    params: tmp=lambda wildcards, resources: resources.tmpdir
    resources: ifs_seconds=0.01
    shell: "test -d {params.tmp}; echo $IFS_NODE $(ps -o comm= $PPID) >{output}"
rule by_script:
    input: "n2.in"
    output: "script.out"
    resources: ifs_seconds=0.01
    script: "script.py"
rule by_run:
    input: "n3.in"
    output: "run.out"
    resources: ifs_seconds=0.01
    run: shell("echo $IFS_NODE >{output}")
"""


def test_every_kind_of_job_runs_on_its_data_and_a_shell_job_needs_no_snakemake_of_its_own(pool):
    prepare(pool)
    Path("script.py").write_text("import os\nprint(os.environ['IFS_NODE'], file=open(snakemake.output[0], 'w'))\n")
    done = snakemake(KINDS)
    assert done.returncode == 0, done.stderr
    assert [Path(f"{kind}.out").read_text() for kind in ("shell", "script", "run")] == ["n1 ifs-task\n", "n2\n", "n3\n"]
