"""Starts a Dask worker on each node of the pool, writes shards on them, and sorts each where it is."""

import subprocess
import sys

from distributed import Client, LocalCluster

import ifs
import ifs.dask


def shuffle(path: str) -> str:
    subprocess.run(["shuf", "--input-range=1-1000000", "--output", path], check=True)
    return path


def sort(path: str) -> str:
    subprocess.run(["sort", "--numeric-sort", "--output", f"{path}.sorted", path], check=True)
    return f"{path}.sorted"


def start_worker(pool: ifs.Pool, node: ifs.Node, scheduler: str) -> subprocess.Popen[bytes]:
    worker = [sys.executable, "-m", "dask", "worker", scheduler, "--no-nanny", "--no-dashboard"]
    place = ["--name", node.name, "--host", node.address, "--dashboard-address", f"{node.address}:0"]
    size = ["--nthreads", str(node.cores)]
    return subprocess.Popen([*pool.exec_prefix(node.name), *worker, *place, *size], stderr=subprocess.DEVNULL)


def main() -> None:
    pool = ifs.Pool()
    nodes = pool.nodes()
    address = next(node.address for node in nodes if node.here)
    cluster = LocalCluster(n_workers=0, host=address, dashboard_address=f"{address}:0", silence_logs=40)
    with cluster, Client(cluster) as client:
        workers = [start_worker(pool, node, cluster.scheduler_address) for node in nodes]
        client.wait_for_workers(len(nodes), timeout=120)
        client.register_plugin(ifs.dask.Placer())

        shards = [f"shard{n}" for n in range(8)]
        results = []
        for shard in shards:
            with ifs.dask.reads():
                written = client.submit(shuffle, shard)
            with ifs.dask.reads(shard):
                results.append(client.submit(sort, written))
        outputs = client.gather(results)
    for worker in workers:
        worker.wait(60)
    subprocess.run(["ifs", "locate", *sorted(shards + outputs)], check=True)


if __name__ == "__main__":
    main()
