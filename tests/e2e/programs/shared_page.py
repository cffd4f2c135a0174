"""One process stores into a page through a mapping while another writes to the same page. Neither loses a change.

usage: shared_page.py NEW-FILE THE-SAME-ON-ANOTHER-NODE
"""

import mmap
import os
import sys
from pathlib import Path

WRITES = 1500
fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT | os.O_EXCL)
os.ftruncate(fd, 4096)
page, stop = mmap.mmap(fd, 4096), mmap.mmap(-1, 1)
if (child := os.fork()) == 0:
    count = 0
    while not stop[0]:
        if page[2048] != count % 256:
            os._exit(1)
        count += 1
        page[2048] = count % 256
    os._exit(0)
try:
    for at in range(WRITES):
        os.pwrite(fd, b"w", at)
        assert page[at] == ord("w"), f"the mapping lacks write {at}"
finally:
    stop[0] = 1
assert os.waitpid(child, 0)[1] == 0, "a store was lost"
page.flush()
os.fsync(fd)
assert Path(sys.argv[2]).read_bytes()[:WRITES] == b"w" * WRITES, "a write was lost"
