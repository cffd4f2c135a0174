import logging
import os
import shutil

import dask
import pytest
from conftest import documented, write
from distributed import Client, SpecCluster, Worker, get_worker
from distributed import Scheduler as DaskScheduler

import ifs
import ifs.dask


@pytest.fixture
def client(pool):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    workers = {f"n{n}-0": {"cls": Worker, "options": {**local, "nthreads": 2}} for n in range(4)}
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False, "temporary-directory": "/tmp"}),
        SpecCluster(workers, {"cls": DaskScheduler, "options": local}) as cluster,
        Client(cluster) as client,
    ):
        yield client


def where(*_):
    return get_worker().name


def produce(node, path):
    with ifs.Pool() as pool:
        write(pool, node, path)


def test_tasks_go_to_files_that_did_not_exist_when_they_were_submitted(client):
    client.register_plugin(ifs.dask.Placer())
    tasks = []
    for node in ("n3", "n1", "n2"):
        written = client.submit(produce, node, node, workers="n0-0")
        with ifs.dask.reads(node, seconds=0.001):
            tasks.append(client.submit(where, written))
    assert client.gather(tasks) == ["n3-0", "n1-0", "n2-0"]
    assert not client.cluster.scheduler.plugins["ifs"]._placed


def test_delayed_tasks_are_placed_and_own_pins_are_kept(client, pool):
    client.register_plugin(ifs.dask.Placer())
    write(pool, "n2", "big")
    with ifs.dask.reads("big", seconds=0.001):
        delayed = dask.delayed(where)(1)
        pinned = client.submit(where, 2, workers="n1-0")
    assert (delayed.compute(), pinned.result()) == ("n2-0", "n1-0")


def test_without_a_pool_tasks_run_with_one_warning(client, caplog):
    client.register_plugin(ifs.dask.Placer(os.path.dirname(shutil.which("sh"))))
    with caplog.at_level(logging.WARNING, "ifs"), ifs.dask.reads("big"):
        assert len(client.gather(client.map(where, range(5)))) == 5
    assert caplog.text.count("ifs cannot place tasks") == 1


def test_the_manuals_lines(client, pool):
    write(pool, "n1", "reads.fastq")
    names = {"client": client, "align": where, "written": None}
    exec(documented("ifs.dask"), names)
    assert names["aligned"].result() == "n1-0"
