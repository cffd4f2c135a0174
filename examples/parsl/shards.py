"""Starts a Parsl executor on each node of the pool, writes shards on them, and sorts each where it is."""

import subprocess

import parsl
from parsl import Config, File, bash_app

import ifs.parsl


@ifs.parsl.placed
@bash_app
def shuffle(outputs: list[File]) -> str:
    return f"shuf --input-range 1-1000000 > {outputs[0]}"


@ifs.parsl.placed
@bash_app
def sort(inputs: list[File], outputs: list[File]) -> str:
    return f"sort --numeric-sort {inputs[0]} > {outputs[0]}"


def main() -> None:
    with parsl.load(Config(executors=ifs.parsl.executors())):
        shards = [shuffle(outputs=[File(f"shard{n}")]).outputs[0] for n in range(8)]
        results = [sort(inputs=[shard], outputs=[File(f"{shard.filename}.sorted")]).outputs[0] for shard in shards]
        paths = sorted(file.result().filepath for file in shards + results)
    subprocess.run(["ifs", "locate", *paths], check=True)


if __name__ == "__main__":
    main()
