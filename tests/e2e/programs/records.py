"""Writes or checks every STEPth record of a file, from FIRST on, and prints the count of bytes.

usage: records.py write|read FILE FIRST STEP
"""

import os
import random
import sys

RECORD_BYTES, RECORDS = 47_008, 1200
verb, path, first, step = sys.argv[1:]
fd = os.open(path, os.O_RDONLY if verb == "read" else os.O_WRONLY | os.O_CREAT)
numbers = range(int(first), RECORDS, int(step))
for number in numbers:
    record = random.Random(number).randbytes(RECORD_BYTES)
    if verb == "read":
        assert os.pread(fd, RECORD_BYTES, number * RECORD_BYTES) == record, number
    else:
        os.pwrite(fd, record, number * RECORD_BYTES)
os.close(fd)
print(len(numbers) * RECORD_BYTES)
