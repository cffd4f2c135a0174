import os
import signal
import subprocess
import time
from importlib.metadata import version
from pathlib import Path

import pytest
from conftest import holders, shell, write

pytestmark = pytest.mark.engine

COPY = """
rule all:
    input: expand("{node}.out", node=["n1", "n2", "n3"])
rule copy:
    input: "{node}.in", expand("small/{n}", n=range(120))
    output: "{node}.out"
    resources: ifs_seconds="0.01"
    shell: "cp {input[0]} {output}"
"""


COMMAND = ["snakemake", "--executor", "ifs", "--jobs", "64"]


def snakemake(rules, *flags, **env):
    Path("Snakefile").write_text(rules)
    return subprocess.run([*COMMAND, *flags], env={**os.environ, **env}, capture_output=True, text=True, check=False)


def succeed(rules, *flags, **env):
    done = snakemake(rules, *flags, **env)
    assert done.returncode == 0, done.stderr


def words(path):
    return Path(path).read_text().split()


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


def test_seconds_that_are_no_number_cost_only_the_placement(pool):
    done = snakemake('rule one:\n    output: "out"\n    resources: ifs_seconds="soon"\n    shell: "touch out"\n')
    assert done.returncode == 0 and "ifs_seconds of one is not a number" in done.stderr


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
    resources: ifs_seconds="0.01"
    shell: "echo $IFS_NODE $(ps -o comm= $PPID) >{output}"
rule by_script:
    input: "n2.in"
    output: "script.out"
    resources: ifs_seconds="0.01"
    script: "script.py"
rule by_run:
    input: "n3.in"
    output: "run.out"
    resources: ifs_seconds="0.01"
    run: shell("echo $IFS_NODE >{output}")
"""


def test_every_kind_of_job_runs_on_its_data_and_a_shell_job_needs_no_snakemake_of_its_own(pool):
    prepare(pool)
    Path("script.py").write_text("import os\nprint(os.environ['IFS_NODE'], file=open(snakemake.output[0], 'w'))\n")
    done = snakemake(KINDS)
    assert done.returncode == 0, done.stderr
    assert [Path(f"{kind}.out").read_text() for kind in ("shell", "script", "run")] == ["n1 ifs-task\n", "n2\n", "n3\n"]


SETTINGS = """
shell.prefix("export FIRST=prefix; ")
shell.suffix("; echo suffix >>deep/out")
rule all:
    input: "deep/out", "other", "here"
rule settings:
    output: "deep/out"
    log: "logs/said"
    params: text="it's $HOME"
    threads: workflow.cores
    resources: own=7
    envmodules: "tool/1"
    shell:
        "echo $(ps -o comm= $PPID) $FIRST $LOADED {resources.own} {threads} $OMP_NUM_THREADS >{output}; "
        "echo {resources.tmpdir} $TMP >>{output}; echo {params.text:q} >{log}"
rule other_shell:
    output: "other"
    resources: shell_exec="sh"
    shell: "echo $(ps -o comm= $PPID $$ | sort) >{output}; exit"
rule here:
    output: "here"
    localrule: True
    shell: "echo $IFS_NODE >{output}; exit"
"""


def test_a_quick_shell_job_has_its_settings(pool, tmp_path):
    cores = str(min(2, pool.nodes()[0].cores))
    module = {"BASH_FUNC_module%%": '() { LOADED="$2"; }'}
    succeed(SETTINGS, "--cores", cores, "--use-envmodules", TMPDIR=str(tmp_path), **module)
    assert words("deep/out") == ["ifs-task", "prefix", "tool/1", "7", cores, cores, *[str(tmp_path)] * 2, "suffix"]
    assert Path("logs/said").read_text() == "it's $HOME\n"
    assert (words("other"), words("here")) == (["ifs-task", "sh"], ["n0"])


CONDA = """#!/bin/sh
case $1 in
--version) echo conda 25.1.1 ;;
info) printf '{"platform": "linux-64", "conda_prefix": "%s"}' "$(dirname "$0")/.." ;;
config) echo '{"get": {"channel_priority": "strict"}}' ;;
esac
"""


def test_a_quick_shell_job_has_its_conda_environment_and_the_workflows_shell(pool, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/activate").write_text("ACTIVE=$1\n")
    (tmp_path / "bin/conda").write_text(CONDA)
    (tmp_path / "bin/own-shell").write_text('#!/bin/bash\nexport OWN=own-shell\nexec bash "$@"\n')
    for program in ("conda", "own-shell"):
        (tmp_path / "bin" / program).chmod(0o755)
    rules = """
shell.executable("own-shell")
rule one:
    output: "out"
    conda: "named"
    shell: "echo $(ps -o comm= $PPID) $ACTIVE $OWN >{output}"
"""
    succeed(rules, "--use-conda", PATH=f"{tmp_path}/bin:{os.environ['PATH']}")
    assert words("out") == ["ifs-task", "named", "own-shell"]


FALLBACKS = """
rule all:
    input: "param", "own", "shadowed"
rule tmpdir_in_params:
    output: "param"
    params: tmp=lambda wildcards, resources: f"{resources.tmpdir}/sub"
    shell: "echo {params.tmp:q} >{output}"
rule own_tmpdir:
    output: "own"
    resources: tmpdir=lambda wildcards: os.environ["TMPDIR"] + "/new"
    shell: "test -d $TMPDIR; echo $TMPDIR >{output}"
rule shadowed:
    output: "shadowed"
    shadow: "minimal"
    shell: "touch litter {output}"
"""


def test_shell_jobs_that_need_a_job_script_get_one(pool, tmp_path):
    succeed(FALLBACKS, TMPDIR=str(tmp_path))
    assert words("param") + words("own") == [f"{tmp_path}/sub", f"{tmp_path}/new"]
    assert not os.path.exists("litter")


def test_a_shell_job_is_retried_and_then_cached(pool, tmp_path):
    rules = """
rule one:
    output: "out"
    cache: True
    resources: attempt=lambda wildcards, attempt: attempt
    shell: "echo {resources.attempt} $(ps -o comm= $PPID) | tee -a runs >{output}; grep -q 2 runs"
"""
    for _ in range(2):
        succeed(rules, "--retries=1", "--cache", SNAKEMAKE_OUTPUT_CACHE=str(tmp_path))
        assert (words("runs"), words("out")) == (["1", "ifs-task", "2", "ifs-task"], ["2", "ifs-task"])
        os.remove("out")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def whole_node_jobs(pool, count, command):
    return f"""
rule all:
    input: expand("{{n}}.out", n=range({count}))
rule whole_node:
    output: "{{n}}.out"
    threads: {pool.nodes()[0].cores}
    shell: "{command}"
"""


def test_an_interrupt_ends_running_and_waiting_jobs_also_if_one_ignores_it(pool):
    command = "if mkdir first; then trap '' TERM; fi; echo $$ >{wildcards.n}.pid; exec sleep 100"
    Path("Snakefile").write_text(whole_node_jobs(pool, 6, command))
    with subprocess.Popen(COMMAND, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: len(list(Path().glob("*.pid"))) >= 2)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) != 0
    pids = [pid for file in Path().glob("*.pid") for pid in words(file)]
    wait_for(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in pids))
    wait_for(lambda: subprocess.check_output(["ifs", "ps", "--json"]).count(b"sleep") == 0)


def test_more_jobs_than_cores_take_turns_on_every_node(pool):
    command = "mkdir busy.$IFS_NODE; sleep 0.5; rmdir busy.$IFS_NODE; echo $IFS_NODE >{output}"
    succeed(whole_node_jobs(pool, 12, command))
    assert len({node for n in range(12) for node in words(f"{n}.out")}) == 4


def test_waiting_jobs_leave_a_node_that_is_drained(pool, tmp_path):
    (tmp_path / "Snakefile").write_text(
        whole_node_jobs(pool, 6, "until test -e go; do sleep 0.05; done; touch {output}")
    )
    script = f"""
        {" ".join(COMMAND)} & workflow=$!
        until [ "$(ifs ps | grep -c n1)" -ge 2 ]; do ((SECONDS < 60)); sleep 0.1; done
        ifs drain n1 &
        until ifs status | grep -q draining; do ((SECONDS < 60)); sleep 0.1; done
        touch go; wait $workflow; wait $!
    """
    shell('ifs run --local 2 --overlay . -- bash -ec "$SCRIPT"', tmp_path, SCRIPT=script)
    assert len(list(tmp_path.glob("*.out"))) == 6


def test_a_pipe_runs_on_a_node_with_fewer_cores_than_its_rules_ask_for(pool):
    rules = f"""
rule read:
    input: "stream"
    output: "out"
    threads: {pool.nodes()[0].cores}
    shell: "cat {{input}} >{{output}}"
rule write:
    output: pipe("stream")
    threads: {pool.nodes()[0].cores}
    shell: "echo through >{{output}}"
"""
    # The oldest Snakemake would refuse the group itself, by the cores of its own machine.
    succeed(rules, *(["--cores=9999"] if version("snakemake").startswith("9.0.") else []))
    assert words("out") == ["through"]


def test_jobs_without_threads_all_run_at_once(pool):
    succeed("""
rule all:
    input: expand("{n}.out", n=range(12))
rule meet:
    output: "{n}.out"
    threads: 0
    shell: "touch {output}; for _ in $(seq 100); do set -- *.out; [ $# != 12 ] || exit 0; sleep 0.2; done; false"
""")
    assert len(list(Path().glob("*.out"))) == 12


@pytest.mark.parametrize("launcher", ["daemon", "ssh"])
def test_a_job_too_large_for_its_node_gets_the_nodes_cores(pool, launcher):
    # Under `--local`, the launcher `ssh` starts its tasks directly.
    rules = """
rule large:
    output: "out"
    threads: 9999
    shell: "echo {threads} $OMP_NUM_THREADS >{output}"
"""
    succeed(rules, "--cores=9999", IFS_LAUNCHER=launcher)
    assert words("out") == [str(pool.nodes()[0].cores)] * 2
