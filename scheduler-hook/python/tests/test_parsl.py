import dataclasses
import os
import threading

import parsl
import pytest
from conftest import holders, shell, write
from parsl import Config, File, ThreadPoolExecutor, bash_app, python_app
from parsl.app.app import AppBase

import ifs
import ifs.parsl

pytestmark = pytest.mark.engine


@bash_app
def copy(inputs=(), outputs=()):
    return f"cp {inputs[0]} {outputs[0]}"


@python_app
def double(number):
    return 2 * number


def test_chains_of_apps_follow_their_files(pool, tmp_path, monkeypatch):
    # The workers import the apps from this module.
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__))
    placed = ifs.parsl.placed(copy, seconds=0.001, pool=pool)
    nodes = ("n1", "n3")
    for node in nodes:
        write(pool, node, node)
    with parsl.load(Config(executors=ifs.parsl.executors(pool, max_workers_per_node=1), run_dir=str(tmp_path))):
        files = [File(node) for node in nodes]
        for stage in ("a", "b"):
            files = [placed(inputs=[file], outputs=[File(file.filename + stage)]).outputs[0] for file in files]
        assert [holders(pool, file.result().filepath) for file in files] == [{node} for node in nodes]
        assert ifs.parsl.placed(double, pool=pool)(2).result() == 4


def test_without_a_pool_apps_run_with_one_warning(tmp_path, caplog):
    placed = ifs.parsl.placed(double, pool=ifs.Pool(tmp_path))
    with parsl.load(Config(executors=[ThreadPoolExecutor()], run_dir=str(tmp_path))):
        assert placed(placed(placed(1))).result() == 8
    assert caplog.text.count("ifs cannot place tasks") == 1


def test_a_placed_app_keeps_its_defaults_its_cache_and_its_executors(pool, tmp_path):
    write(pool, "n2", "big")
    calls, big, made = [], [File("big")], [File("made")]

    @python_app
    def make(inputs=big, outputs=made):
        open(outputs[0], "w").close()
        return threading.current_thread().name.partition("_")[0]

    @python_app(cache=True, ignore_for_cache=["inputs"], executors=["n1"])
    def note(inputs):
        calls.append(threading.current_thread().name.partition("_")[0])

    make, note = (ifs.parsl.placed(app, seconds=0.001, pool=pool) for app in (make, note))
    threads = [ThreadPoolExecutor(label=f"n{n}", thread_name_prefix=f"n{n}") for n in range(4)]
    assert isinstance(make, AppBase)
    with parsl.load(Config(executors=threads[:2], run_dir=str(tmp_path))) as kernel:
        kernel.add_executors(threads[2:])
        future = make()
        assert (future.outputs[0].result().filepath, future.result()) == ("made", "n2")
        for name in ("big", "made"):
            note(inputs=[File(name)]).result()
    assert calls == ["n1"]


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({}, [1, 2, 8, 48]),
        ({"cores_per_worker": 4}, [1, 1, 2, 12]),
        ({"cores_per_worker": 0.5, "max_workers_per_node": None}, [2, 4, 16, 96]),
        ({"max_workers_per_node": 4}, [1, 2, 4, 4]),
    ],
)
def test_each_executor_is_sized_for_its_own_node(pool, monkeypatch, options, workers):
    nodes = [dataclasses.replace(node, cores=cores) for node, cores in zip(pool.nodes(), (1, 2, 8, 48), strict=True)]
    monkeypatch.setattr(pool, "nodes", lambda: nodes)
    assert [executor.max_workers_per_node for executor in ifs.parsl.executors(pool, **options)] == workers


COUNT_WORKERS = """
import parsl, ifs.parsl

@parsl.python_app
def workers():
    import os
    return os.environ["PARSL_WORKER_COUNT"]

with parsl.load(parsl.Config(executors=ifs.parsl.executors(address="127.0.0.1"))):
    print(ifs.parsl.placed(workers)().result())
"""


def test_a_job_with_one_of_the_machines_cores_gets_one_worker(tmp_path):
    script = 'taskset --cpu-list "$CORE" ifs run --local 1 -- python -c "$CODE"'
    assert shell(script, tmp_path, CORE=str(min(os.sched_getaffinity(0))), CODE=COUNT_WORKERS) == "1\n"
