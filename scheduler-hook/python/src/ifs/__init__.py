"""Ask an ifs pool where files are, and where a task should run.

    with ifs.Pool() as pool:
        print(pool.locate(["tile.fits"])[0].nodes)
        print(pool.place(["tile.fits"], seconds=30).node)

The adapters are `ifs.dask`, `ifs.parsl`, `snakemake --executor ifs` and, for cwltool, the command `ifs-mpirun`.
The names in each module's `__all__` keep working in later releases. The answers' classes may gain fields, so only
read them.
"""

from ifs._connection import IfsError
from ifs._pool import Candidate, Location, Node, Placement, Pool

__all__ = ["Candidate", "IfsError", "Location", "Node", "Placement", "Pool"]
