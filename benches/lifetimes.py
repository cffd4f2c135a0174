#!/usr/bin/env python3
"""Runs a command in the current directory, and prints how long its temporary files lived there after their last close.

    benches/lifetimes.py CMD...

A file is temporary if it is removed or renamed before the command ends. TMPDIR is set to `tmp` in that directory.
"""

import ctypes
import os
import select
import struct
import subprocess
import sys
import time
from pathlib import Path

CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x8, 0x40, 0x80, 0x100, 0x200
OVERFLOW, IS_DIR = 0x4000, 0x40000000
DELAYS = (0.1, 1, 2, 5, 10, 30)
HEADER = struct.Struct("iIII")


class Watcher:
    def __init__(self) -> None:
        self.libc = ctypes.CDLL(None, use_errno=True)
        self.fd = self.libc.inotify_init()
        self.folders: dict[int, str] = {}
        self.closed: dict[str, float] = {}
        self.lives: list[float] = []

    def watch(self, top: str, is_new: bool) -> None:
        for folder, _, files in os.walk(top):
            events = CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE
            self.folders[self.libc.inotify_add_watch(self.fd, os.fsencode(folder), events)] = folder
            if is_new:
                self.closed.update((os.path.join(folder, name), time.monotonic()) for name in files)

    def take_events(self) -> None:
        data, now = os.read(self.fd, 1 << 20), time.monotonic()
        while data:
            watch, mask, _, size = HEADER.unpack_from(data)
            if mask & OVERFLOW:
                sys.exit("inotify has dropped events")
            name, data = data[HEADER.size : HEADER.size + size].rstrip(b"\0"), data[HEADER.size + size :]
            path = os.path.join(self.folders[watch], os.fsdecode(name))
            if mask & IS_DIR:
                if mask & (CREATE | MOVED_TO):
                    self.watch(path, is_new=True)
            elif mask & (CREATE | CLOSE_WRITE | MOVED_TO):
                self.closed[path] = now
            elif mask & (DELETE | MOVED_FROM) and path in self.closed:
                self.lives.append(now - self.closed.pop(path))


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    temporary, watcher = Path("tmp").absolute(), Watcher()
    temporary.mkdir(exist_ok=True)
    watcher.watch(".", is_new=False)
    begun = time.monotonic()
    command = subprocess.Popen(sys.argv[1:], env={**os.environ, "TMPDIR": str(temporary)}, stdout=sys.stderr)
    while (is_ready := select.select([watcher.fd], [], [], 0.1)[0]) or command.poll() is None:
        if is_ready:
            watcher.take_events()
    lives = sorted(watcher.lives)
    print(f"{time.monotonic() - begun:.0f} s, {len(watcher.closed)} files kept, {len(lives)} temporary")
    if lives:
        shares = (f"{delay} s: {sum(life <= delay for life in lives) / len(lives):.0%}" for delay in DELAYS)
        print(f"median {lives[len(lives) // 2]:.3f} s, longest {lives[-1]:.3f} s; gone within", ", ".join(shares))
    sys.exit(command.returncode)


if __name__ == "__main__":
    main()
