import os

import parsl
from conftest import holders, write
from parsl import Config, File, ThreadPoolExecutor, bash_app, python_app

import ifs
import ifs.parsl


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


def test_without_a_pool_apps_run_with_one_warning(tmp_path, caplog):
    placed = ifs.parsl.placed(double, pool=ifs.Pool(tmp_path))
    with parsl.load(Config(executors=[ThreadPoolExecutor()], run_dir=str(tmp_path))):
        assert placed(placed(placed(1))).result() == 8
    assert caplog.text.count("ifs cannot place tasks") == 1
