"""The tests run inside `ifs run --local 4`, each in a folder of its own in the pool."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

import ifs

# Large enough that no load on the test machine outweighs a fetch.
SIZE = 32 << 20
ROOT = Path(__file__).parents[3]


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


def documented(word):
    """The one block of docs/scheduling.md that holds this word."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs/scheduling.md").read_text(), re.MULTILINE | re.DOTALL)
    (block,) = (block for block in blocks if word in block)
    return block


def shell(script, folder, **env):
    """Runs outside the tests' pool, as a user would, and gives what it printed."""
    env = {key: value for key, value in os.environ.items() if key not in ("IFS_MOUNT", "IFS_NODE")} | env
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
