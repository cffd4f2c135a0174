"""The tests run inside `ifs run --local 4`, each in a folder of its own in the pool."""

import os
import subprocess
import tempfile

import pytest

import ifs

# Large enough that no load on the test machine outweighs a fetch.
SIZE = 32 << 20


@pytest.fixture
def pool(monkeypatch):
    with tempfile.TemporaryDirectory(dir=os.environ["IFS_MOUNT"]) as folder, ifs.Pool() as pool:
        monkeypatch.chdir(folder)
        yield pool
        monkeypatch.undo()


def write(pool, node, path, size=SIZE):
    with open("/dev/urandom", "rb") as noise:
        argv = ["dd", b"of=" + os.fsencode(path), f"bs={size}", "count=1", "iflag=fullblock", "status=none"]
        subprocess.run([*pool.exec_prefix(node), *argv], stdin=noise, check=True)


def holders(pool, path):
    return set(pool.locate([path])[0].nodes)
