"""Holds files in every state in each folder that is named, until it is told to end. Then it cleans up and exits.

Usage: states.py TARGET FOLDER...; TARGET is where the first FOLDER is written back to, as another job sees it.
It makes $T/held when the files are ready, and ends at a signal or when $T/go exists. $FLUSH saves what is pending.
"""

import mmap
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

HALF = bytes(range(256)) * 2048


def append(path, line):
    with open(path, "ab") as file:
        file.write(line)


def flush():
    subprocess.run(os.environ["FLUSH"], shell=True, check=True)


class Files:
    """One folder's files. Each is named after its state."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "saved").write_bytes(HALF)
        append(folder / "appended", b"from this job\n")
        self.half_saved = os.open(folder / "half-saved", os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(self.half_saved, HALF)
        os.fsync(self.half_saved)

    def change_after_flush(self):
        os.write(self.half_saved, HALF[::-1])
        append(self.folder / "appended", b"from this job again\n")
        append(self.folder / "restored", b"and changed\n")
        (self.folder / "unfinished").write_bytes(HALF)
        self.open = os.open(self.folder / "open", os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(self.open, HALF)
        with open(self.folder / "mapped", "w+b") as file:
            file.truncate(len(HALF))
            self.mapped = mmap.mmap(file.fileno(), 0)
        self.mapped[:] = HALF

    def clean_up(self):
        """Leaves the descriptors and the mapping for the exit to close."""
        os.write(self.open, b"last words\n")
        os.write(self.half_saved, b"last words\n")
        self.mapped[:10] = b"last words"
        (self.folder / "unfinished").unlink()
        (self.folder / "cleaned").mkdir()


def main():
    signals, test = [], Path(os.environ["T"])
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    folders = [Files(Path(name).absolute()) for name in sys.argv[2:]]
    flush()
    append(Path(sys.argv[1]) / "appended", b"from another job\n")
    for files in folders:
        files.change_after_flush()
    (test / "held").touch()
    while not signals and not (test / "go").exists():
        time.sleep(0.05)
    # A clean-up that takes a while shows whether the mount outlives the signal.
    time.sleep(1)
    for files in folders:
        files.clean_up()
    (test / "signals").write_text(f"{len(signals)}\n")


main()
