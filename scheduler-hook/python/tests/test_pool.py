import collections
import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import SIZE, write

import ifs
from ifs._advice import Advisor


def test_locate_answers_in_order_for_any_name(pool):
    name = b'-a\n"\xff'
    write(pool, "n2", name)
    found, missing = pool.locate([name, Path("missing")])
    assert (found.size, found.nodes, os.fsencode(found.path)) == (SIZE, {"n2": SIZE}, os.path.abspath(name))
    assert (missing.size, missing.nodes) == (None, {})


def test_place_and_rank_find_the_holder(pool):
    write(pool, "n3", "big")
    assert pool.place(["big", "missing"], seconds=0).node == "n3"
    ranked = pool.rank(["big"], among=["n1", "n3"])
    assert [(node.name, node.local_bytes) for node in ranked] == [("n3", SIZE), ("n1", 0)]


def test_a_task_counts_until_it_is_finished(pool):
    write(pool, "n1", "big")
    first = pool.place(["big"], seconds=600, cores=10_000, until_finished=True)
    assert first.node == "n1" and pool.rank(["big"])[-1].name == "n1"
    pool.finish(first)
    assert pool.rank(["big"])[0].name == "n1"


def test_threads_share_the_connection_and_its_load(pool):
    tasks = 8 * pool.nodes()[0].cores
    with ThreadPoolExecutor(8) as threads:
        counts = collections.Counter(threads.map(lambda _: pool.place([], seconds=600).node, range(tasks)))
    assert len(counts) == 4 and max(counts.values()) < tasks / 2


def test_a_refusal_leaves_the_connection_usable(pool):
    with pytest.raises(ifs.IfsError, match="4 without a required label"):
        pool.place([], require=["gpu"])
    with pytest.raises(ifs.IfsError, match="seconds must be"):
        pool.place([], seconds=-1)
    with pytest.raises(TypeError):
        pool.locate("one path")
    assert [node.name for node in pool.nodes() if node.here] == ["n0"]


def test_a_forked_child_gets_its_own_connection(pool):
    pool.nodes()
    if (child := os.fork()) == 0:
        os._exit(len(pool.nodes()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(pool.nodes()) == 4


def test_failures_name_their_cause_and_an_adapter_warns_once(tmp_path):
    silent = tmp_path / "silent"
    silent.write_text("#!/bin/sh\nexec sleep 60\n")
    silent.chmod(0o755)
    cancelled = tmp_path / "cancelled"
    cancelled.write_text("#!/bin/sh\nkill -TERM $$\n")
    cancelled.chmod(0o755)
    for broken, cause in [
        (ifs.Pool(tmp_path), "no pool is mounted"),
        (ifs.Pool(command=str(tmp_path / "absent")), "cannot run"),
        (ifs.Pool(command=str(silent), timeout=0.1), "no answer in 0.1 s"),
        (ifs.Pool(command=str(cancelled)), "as when a job is cancelled"),
    ]:
        warnings = []
        advisor = Advisor(broken, warnings.append)
        assert [advisor.place([]), advisor.place([])] == [None, None]
        assert len(warnings) == 1 and cause in warnings[0]


def test_the_binary_is_the_one_given_or_on_path_or_among_the_interpreters_scripts(tmp_path, monkeypatch):
    (tmp_path / "ifs").symlink_to("/bin/true")
    monkeypatch.setattr(sysconfig, "get_path", {"scripts": str(tmp_path)}.get)
    assert ifs.Pool().exec_prefix("n0")[0] == "ifs"
    monkeypatch.setenv("PATH", "/nowhere")
    assert ifs.Pool().exec_prefix("n0")[0] == str(tmp_path / "ifs")
    assert ifs.Pool(command="./ifs").exec_prefix("n0")[0] == "./ifs"
