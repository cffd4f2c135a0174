import dataclasses
import logging
import os
import runpy
import shutil
import time

import dask
import pytest
from conftest import ROOT, documented, write
from distributed import Client, Event, SpecCluster, Status, Worker, get_worker
from distributed import Scheduler as DaskScheduler

import ifs
import ifs.dask

pytestmark = pytest.mark.engine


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


def test_only_a_requirement_or_its_own_pin_keeps_a_running_task_from_thieves(client, pool):
    client.register_plugin(ifs.dask.Placer())
    write(pool, "n2", "big")
    go = Event()
    with ifs.dask.reads("big", seconds=0.001):
        soft = client.submit(go.wait, 60, key="soft")
        own = client.submit(go.wait, 60, key="own", workers="n1-0")
    with ifs.dask.reads("big", seconds=0.001, require="cores=1"):
        hard = client.submit(go.wait, 60, key="hard")
    deadline = time.monotonic() + 30
    while sum(map(len, client.processing().values())) < 3:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    tasks = client.cluster.scheduler.tasks
    bound = {key for key, task in tasks.items() if task.worker_restrictions and not task.loose_restrictions}
    assert (tasks["soft"].processing_on.name, bound) == ("n2-0", {"own", "hard"})
    go.set()
    assert all(client.gather([soft, own, hard]))


def test_a_task_passes_over_a_paused_worker(client, pool):
    client.register_plugin(ifs.dask.Placer())
    write(pool, "n2", "big")
    scheduler = client.cluster.scheduler
    (holder,) = (worker for worker in scheduler.workers.values() if worker.name == "n2-0")
    client.run_on_scheduler(
        lambda dask_scheduler, worker: dask_scheduler.handle_worker_status_change("paused", worker, "test"),
        worker=holder.address,
    )
    assert holder.status == Status.paused
    with ifs.dask.reads("big", seconds=0.001):
        assert client.submit(where).result(30) != "n2-0"


def test_a_task_with_a_requirement_waits_for_the_paused_worker_that_meets_it(client, monkeypatch):
    place = ifs.Pool.place

    def only_n2_fits(self, inputs, *, among, **task):
        if "n2" not in among:
            raise ifs.IfsError("no node fits")
        return place(self, inputs, among=["n2"], **task)

    monkeypatch.setattr(ifs.Pool, "place", only_n2_fits)
    client.register_plugin(ifs.dask.Placer())
    scheduler = client.cluster.scheduler
    (fit,) = (worker.address for worker in scheduler.workers.values() if worker.name == "n2-0")
    client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.handle_worker_status_change("paused", fit, "test"))
    with ifs.dask.reads(require="cores=1"):
        task = client.submit(where, key="required")
    deadline = time.monotonic() + 30
    while "required" not in scheduler.tasks or scheduler.tasks["required"].state in ("released", "waiting"):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.handle_worker_status_change("running", fit, "test"))
    assert task.result(30) == "n2-0"


def test_the_examples_worker_has_a_thread_for_each_core_of_its_node(client, pool):
    start_worker = runpy.run_path(ROOT / "examples/dask/shards.py")["start_worker"]
    node = dataclasses.replace(pool.nodes()[1], cores=os.cpu_count() + 1)
    with start_worker(pool, node, client.scheduler.address) as process:
        try:
            client.wait_for_workers(5, timeout=60)
            threads = {worker.name: worker.nthreads for worker in client.cluster.scheduler.workers.values()}
        finally:
            process.terminate()
    assert threads[node.name] == node.cores
