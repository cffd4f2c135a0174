"""One node appends as fast as it can. Each open on another must read at least what had been closed by then.

usage: growing.py NEW-FILE THE-SAME-ON-ANOTHER-NODE
"""

import mmap
import os
import sys
from pathlib import Path

APPENDS = 3000
closed = memoryview(mmap.mmap(-1, 8)).cast("Q")
Path(sys.argv[1]).touch()
if (child := os.fork()) == 0:
    for count in range(1, APPENDS + 1):
        with open(sys.argv[1], "ab", buffering=0) as log:
            log.write(b"x")
        closed[0] = count
    os._exit(0)
while os.waitpid(child, os.WNOHANG)[0] == 0:
    known, fd = closed[0], os.open(sys.argv[2], os.O_RDONLY)
    read = os.read(fd, APPENDS)
    os.close(fd)
    assert len(read) >= known and not read.strip(b"x"), f"{len(read)} of {known} bytes, ending in {read[-9:]!r}"
assert closed[0] == APPENDS
