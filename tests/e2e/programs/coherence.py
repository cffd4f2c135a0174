"""coherence.py MOUNT MOUNT MOUNT: the promises of docs/semantics.md that span nodes, on three mounts of one pool."""

import errno
import fcntl
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Lock = Callable[[int, int], None]
LOCKS: list[Lock] = [fcntl.flock, fcntl.lockf]
PAGE = mmap.PAGESIZE


def together(work: Callable[[int, Path], T], *paths: Path) -> list[T]:
    with ThreadPoolExecutor(len(paths)) as threads:
        return list(threads.map(work, range(len(paths)), paths))


def succeeds(call: Callable[[], object], refusal: int) -> bool:
    try:
        call()
    except OSError as error:
        if error.errno != refusal:
            raise
        return False
    return True


def names_show_at_once(a: Path, b: Path, c: Path) -> None:
    for _ in range(10):
        assert not b.exists() and not c.exists()
        a.mkdir()
        (b / "old").touch()
        assert os.listdir(c) == ["old"] and not (a / "new").exists()
        (c / "old").rename(c / "new")
        assert (a / "new").exists() and not (b / "old").exists()
        (a / "new").unlink()
        b.rmdir()


def one_exclusive_create_wins(*paths: Path) -> None:
    for _ in range(10):
        won = together(lambda _, path: succeeds(lambda: path.touch(exist_ok=False), errno.EEXIST), *paths)
        assert sum(won) == 1
        paths[0].unlink()


def an_open_sees_the_last_close_whatever_the_size_and_time(*paths: Path) -> None:
    for turn, size in enumerate([10, 10, 5000, 5000, 300_000, 300_000, 7, 0]):
        data = os.urandom(size)
        paths[turn % 3].write_bytes(data)
        os.utime(paths[turn % 3], (1, 1))
        assert all(path.stat().st_size == size and path.read_bytes() == data for path in paths)


def fsync_and_closing_a_duplicate_publish(a: Path, b: Path, c: Path) -> None:
    with a.open("wb", buffering=0) as file:
        file.write(b"one")
        os.fsync(file)
        assert b.read_bytes() == b"one"
        file.write(b"two")
        os.close(os.dup(file.fileno()))
        assert b.read_bytes() == c.read_bytes() == b"onetwo"


def writers_share_a_page(*paths: Path) -> None:
    files = [os.open(path, os.O_RDWR | os.O_CREAT) for path in paths]
    for at in range(300):
        os.pwrite(files[at % 3], bytes([at % 3 + 1]) * 17, at * 17)
    together(lambda node, _: os.close(files[node]), *paths)
    assert all(path.read_bytes() == (b"\1" * 17 + b"\2" * 17 + b"\3" * 17) * 100 for path in paths)


def mapped_pages_of_all_nodes_survive(*paths: Path) -> None:
    def store(node: int, path: Path) -> None:
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
            for page in range(node, 30, 3):
                pages[page * PAGE : (page + 1) * PAGE] = bytes([page + 1]) * PAGE

    paths[0].write_bytes(bytes(30 * PAGE))
    together(store, *paths)
    for path in paths:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
            assert pages[:] == b"".join(bytes([page + 1]) * PAGE for page in range(30))


def appended_records_stay_whole_and_in_order(*paths: Path) -> None:
    def records(node: int) -> list[bytes]:
        return [f"{node} {turn} ".encode().ljust([20, 5000, 124 << 10][turn % 3] - 1, b".") for turn in range(30)]

    def append(node: int, path: Path) -> None:
        with path.open("ab", buffering=0) as file:
            for turn, record in enumerate(records(node)):
                file.write(record + b"\n")
                if turn % 7 == 0:
                    os.fsync(file)

    together(append, *paths)
    for path in paths:
        assert sorted(path.read_bytes().splitlines(), key=lambda line: line[0]) == records(0) + records(1) + records(2)


def records_through_readable_descriptors_stay_whole(*paths: Path) -> None:
    def records(writer: int) -> list[bytes]:
        return [f"{writer} {turn} ".encode().ljust(1000 + 37 * turn, b".") for turn in range(60)]

    def append(writer: int, path: Path) -> None:
        for record in records(writer):
            with path.open("a+b", buffering=0) as file:
                file.write(record + b"\n")

    together(append, *paths, *paths)
    assert sorted(paths[0].read_bytes().splitlines()) == sorted(sum(map(records, range(6)), []))


def fsync_refreshes_the_pages_of_an_open_file(a: Path, b: Path, _: Path) -> None:
    a.write_bytes(b"old")
    with a.open("r+b", buffering=0) as writer, b.open("r+b", buffering=0) as reader:
        assert os.pread(reader.fileno(), 3, 0) == b"old"
        writer.write(b"new")
        os.fsync(writer)
        os.fsync(reader)
        assert os.pread(reader.fileno(), 3, 0) == b"new"


def a_file_that_stays_open_can_be_followed(a: Path, b: Path, _: Path) -> None:
    with a.open("wb", buffering=0) as writer:
        writer.write(b"line")
        deadline = time.monotonic() + 30
        while b.read_bytes() != b"line":
            assert time.monotonic() < deadline
            time.sleep(0.1)


def locks_carry_a_count_through_open_files(*paths: Path) -> None:
    def count(node: int, path: Path) -> None:
        with path.open("r+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as page:
            for _ in range(15):
                lock(file.fileno(), fcntl.LOCK_EX)
                if node == 0:
                    page[0] += 1
                else:
                    os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, 0)[0] + 1]), 0)
                lock(file.fileno(), fcntl.LOCK_UN)

    for lock in LOCKS:
        paths[0].write_bytes(b"\0")
        together(count, *paths)
        assert paths[1].read_bytes() == bytes([45]), lock


def taking_a_lock_refreshes_the_pages_of_an_open_file(a: Path, b: Path, _: Path) -> None:
    for lock in LOCKS:
        a.write_bytes(b"old")
        with a.open("r+b", buffering=0) as writer, b.open("rb", buffering=0) as reader:
            assert os.pread(reader.fileno(), 3, 0) == b"old"
            lock(writer.fileno(), fcntl.LOCK_EX)
            writer.write(b"new")
            lock(writer.fileno(), fcntl.LOCK_UN)
            lock(reader.fileno(), fcntl.LOCK_SH)
            assert os.pread(reader.fileno(), 3, 0) == b"new", lock


def only_overlapping_ranges_with_a_writer_conflict(a: Path, b: Path, _: Path) -> None:
    with a.open("w+b") as holder, b.open("r+b") as rival:

        def gets(kind: int, start: int) -> bool:
            return succeeds(lambda: fcntl.lockf(rival, kind | fcntl.LOCK_NB, 1, start), errno.EAGAIN)

        fcntl.lockf(holder, fcntl.LOCK_EX, 10, 0)
        fcntl.lockf(holder, fcntl.LOCK_SH, 10, 10)
        assert not gets(fcntl.LOCK_SH, 9) and not gets(fcntl.LOCK_EX, 10)
        assert gets(fcntl.LOCK_SH, 10) and gets(fcntl.LOCK_EX, 20)


def a_lock_wait_can_be_interrupted_and_a_killed_holder_lets_go(a: Path, b: Path, _: Path) -> None:
    def interrupt(*_: object) -> None:
        raise InterruptedError(errno.EINTR, "the alarm")

    signal.signal(signal.SIGALRM, interrupt)
    for lock in LOCKS:
        hold = f"import fcntl; file = open({str(a)!r}, 'w'); fcntl.{lock.__name__}(file, fcntl.LOCK_EX); input('\\n')"
        with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout and holder.stdout.readline()
            with b.open("r+b") as file:
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                assert not succeeds(partial(lock, file.fileno(), fcntl.LOCK_EX), errno.EINTR)
                holder.kill()
                lock(file.fileno(), fcntl.LOCK_EX)


def closing_one_open_does_not_free_the_next_ones_flock(a: Path, b: Path, c: Path) -> None:
    c.touch()
    with b.open("rb") as rival:
        for _ in range(40):
            first = os.open(a, os.O_RDWR)
            fcntl.flock(first, fcntl.LOCK_EX)
            os.close(first)
            with a.open("r+b") as second:
                fcntl.flock(second, fcntl.LOCK_EX)
                assert not succeeds(partial(fcntl.flock, rival, fcntl.LOCK_EX | fcntl.LOCK_NB), errno.EAGAIN)


def two_flocks_that_are_upgraded_do_not_wait_for_each_other(a: Path, b: Path, _: Path) -> None:
    a.touch()
    with a.open("rb") as first, b.open("rb") as second:
        for file in first, second:
            fcntl.flock(file, fcntl.LOCK_SH)
        # As on Linux, an upgrade gives up the shared lock even if it then fails.
        assert not succeeds(partial(fcntl.flock, first, fcntl.LOCK_EX | fcntl.LOCK_NB), errno.EAGAIN)
        fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)


def an_open_file_outlives_its_name(a: Path, b: Path, c: Path) -> None:
    data = os.urandom(300_000)
    a.mkdir()
    for name in ["removed", "replaced", "new"]:
        (a / name).write_bytes(data if name != "new" else b"new")
    with (b / "removed").open("r+b", buffering=0) as removed, (b / "replaced").open("rb") as replaced:
        (c / "removed").unlink()
        (c / "new").rename(c / "replaced")
        assert os.listdir(a) == ["replaced"] and (b / "replaced").read_bytes() == b"new"
        os.pwrite(removed.fileno(), b"more", len(data))
        os.fsync(removed)
        assert removed.read() == data + b"more" and replaced.read() == data
        assert os.fstat(removed.fileno()).st_nlink == 0


def appends_through_readable_descriptors_go_to_the_true_end(*paths: Path) -> None:
    logs = [os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT) for path in paths]
    wanted = b""
    for turn in range(12):
        log, record = logs[turn % 3], bytes([65 + turn]) * (1 + 700 * turn)
        fcntl.flock(log, fcntl.LOCK_EX)
        os.write(log, record)
        fcntl.flock(log, fcntl.LOCK_UN)
        wanted += record
    assert [path.read_bytes() for path in paths] == [wanted] * 3
    for log in logs:
        os.close(log)


def racing_creators_count_under_a_lock(*folders: Path) -> None:
    def count(_: int, path: Path) -> None:
        file = os.open(path, os.O_RDWR | os.O_CREAT)
        for _ in range(4):
            fcntl.flock(file, fcntl.LOCK_EX)
            os.pwrite(file, b"%4d" % (int(os.pread(file, 4, 0) or 0) + 1), 0)
            fcntl.flock(file, fcntl.LOCK_UN)
        os.close(file)

    folders[0].mkdir()
    for name in map(str, range(20)):
        together(count, *(folder / name for folder in folders))
        assert [int((folder / name).read_bytes()) for folder in folders] == [12] * 3


def a_lock_can_be_given_up_though_the_file_was_closed_during_the_wait(a: Path, b: Path, c: Path) -> None:
    with a.open("wb") as first, b.open("wb") as second, ThreadPoolExecutor(1) as thread:
        fcntl.lockf(first, fcntl.LOCK_EX)
        waiting = thread.submit(fcntl.lockf, second, fcntl.LOCK_EX)
        for _ in range(100):
            b.read_bytes()
        fcntl.lockf(first, fcntl.LOCK_UN)
        waiting.result()
        fcntl.lockf(second, fcntl.LOCK_UN)
        fcntl.lockf(first, fcntl.LOCK_EX | fcntl.LOCK_NB)


def an_output_is_not_older_than_its_input(*paths: Path) -> None:
    paths[0].mkdir()
    (paths[0] / "0").write_bytes(b"data")
    for step, node in enumerate([1, 2, 0, 2, 1, 0]):
        source, output = paths[node] / str(step), paths[node] / str(step + 1)
        output.write_bytes(source.read_bytes())
        assert output.stat().st_mtime_ns >= source.stat().st_mtime_ns


def a_stream_reaches_all_nodes_at_once(*paths: Path) -> None:
    data = os.urandom(20 << 20)
    paths[0].write_bytes(data)
    assert all(together(lambda _, path: path.read_bytes() == data, *paths))
    paths[1].unlink()


CASES: list[Callable[[Path, Path, Path], None]] = [
    names_show_at_once,
    one_exclusive_create_wins,
    an_open_sees_the_last_close_whatever_the_size_and_time,
    fsync_and_closing_a_duplicate_publish,
    writers_share_a_page,
    mapped_pages_of_all_nodes_survive,
    appended_records_stay_whole_and_in_order,
    records_through_readable_descriptors_stay_whole,
    fsync_refreshes_the_pages_of_an_open_file,
    a_file_that_stays_open_can_be_followed,
    locks_carry_a_count_through_open_files,
    taking_a_lock_refreshes_the_pages_of_an_open_file,
    only_overlapping_ranges_with_a_writer_conflict,
    a_lock_wait_can_be_interrupted_and_a_killed_holder_lets_go,
    closing_one_open_does_not_free_the_next_ones_flock,
    two_flocks_that_are_upgraded_do_not_wait_for_each_other,
    an_open_file_outlives_its_name,
    appends_through_readable_descriptors_go_to_the_true_end,
    racing_creators_count_under_a_lock,
    a_lock_can_be_given_up_though_the_file_was_closed_during_the_wait,
    an_output_is_not_older_than_its_input,
    a_stream_reaches_all_nodes_at_once,
]

if __name__ == "__main__":
    folder = Path(tempfile.mkdtemp(dir=sys.argv[1])).name
    for case in CASES:
        print(case.__name__, flush=True)
        case(*(Path(mount, folder, case.__name__) for mount in sys.argv[1:]))
