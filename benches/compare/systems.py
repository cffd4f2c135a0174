"""Test hosts on one machine, and the file systems that run on them. Each system gets hosts and a tmpfs of its own."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import slow_server

Word = str | Path | int


def call(*words: Word, feed: str = "") -> str:
    done = subprocess.run(
        [str(word) for word in words], input=feed, capture_output=True, text=True, timeout=300, check=False
    )
    if done.returncode:
        raise RuntimeError(f"{words}: {done.stdout}{done.stderr}")
    return done.stdout


def eventually(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while True:
        try:
            if holds():
                return
        except (RuntimeError, OSError):
            pass
        if time.monotonic() > deadline:
            raise TimeoutError(what)
        time.sleep(0.1)


class System:
    """One folder that all nodes share, with no network: the floor."""

    def __init__(self, nodes: int, mbit: int | None) -> None:
        self.root = Path(tempfile.mkdtemp(dir="/run"))
        self.mounts = [self.root / "mounts" / str(node) for node in range(nodes)]
        self.servers: list[subprocess.Popen[bytes]] = []
        for mount in self.mounts:
            mount.mkdir(parents=True)
        self.wire(mbit)
        self.start()
        for mount in self.mounts:
            eventually(f"{mount} is writable", lambda at=mount: at.is_mount() and self.probe(at))  # type: ignore[misc]

    @staticmethod
    def probe(mount: Path) -> bool:
        with open(mount / "probe", "wb", buffering=0) as file:
            file.write(b"x")
            os.fsync(file.fileno())
        (mount / "probe").unlink()
        return True

    def wire(self, mbit: int | None) -> None:
        """A bridge with jumbo frames, whose links carry `mbit` each way."""
        bridge = self.root.name[3:]
        call("ip", "link", "add", f"b{bridge}", "up", "type", "bridge")
        for node in range(len(self.mounts)):
            port, space = f"p{bridge}{node}", f"{self.root.name}-{node}"
            call("ip", "netns", "add", space)
            cable = f"link add {port} up mtu 9000 master b{bridge} type veth peer eth0 netns {space}\n"
            call("ip", "-batch", "-", feed=cable)
            steps = f"link set lo up\nlink set eth0 up mtu 9000\naddress add {self.ip(node)}/24 dev eth0\n"
            call(*self.on(node), "ip", "-batch", "-", feed=steps)
            for enter, link in [([], port), (self.on(node), "eth0")] if mbit else []:
                limit = f"qdisc add dev {link} root tbf rate {mbit}mbit burst 128kb latency 50ms\n"
                call(*enter, "tc", "-batch", "-", feed=limit)

    @staticmethod
    def ip(node: int) -> str:
        return f"10.98.0.{node + 1}"

    def on(self, node: int) -> list[str]:
        return ["nsenter", f"--net=/run/netns/{self.root.name}-{node}"]

    def folder(self, name: str) -> Path:
        (self.root / name).mkdir(parents=True, exist_ok=True)
        return self.root / name

    def serve(self, node: int, *words: Word) -> None:
        with open(self.root / "log", "ab") as log:
            self.servers.append(subprocess.Popen([*self.on(node), *map(str, words)], stdout=log, stderr=log))

    def listening(self, node: int, port: int) -> None:
        eventually(f"port {port} is open", lambda: call(*self.on(node), "ss", "-Hltn", f"sport = :{port}"))

    def share(self, folder: Path) -> None:
        for mount in self.mounts:
            call("mount", "--bind", folder, mount)

    def start(self) -> None:
        call("mount", "-t", "tmpfs", "tmpfs", self.folder("store"))
        self.share(self.folder("store"))

    def stop(self) -> None:
        for mount in self.mounts:
            call("umount", "--lazy", mount)
        for server in self.servers:
            server.kill()
        # Servers that detached are known by their network.
        for node in range(len(self.mounts)):
            for pid in call("ip", "netns", "pids", f"{self.root.name}-{node}").split():
                subprocess.run(["kill", "-KILL", pid], capture_output=True, check=False)


class Bindfs(System):
    """The same behind a stock FUSE loop."""

    def start(self) -> None:
        self.serve(0, "bindfs", "-f", "-o", "big_writes", self.folder("store"), self.folder("loop"))
        eventually("bindfs is mounted", self.folder("loop").is_mount)
        self.share(self.folder("loop"))


class SlowServer(System):
    """The same with a millisecond for each call on metadata: the global file system, used directly."""

    def start(self) -> None:
        self.serve(0, *slow_server.prepare(self.root), "-f", "-o", "big_writes")
        eventually("the server is mounted", self.folder("server").is_mount)
        self.share(self.folder("server"))


class Ifs(System):
    def start(self) -> None:
        for node, mount in enumerate(self.mounts):
            place: list[Word] = ["--pool", self.root / "pool", "--mount", mount, "--ram", self.folder(f"ram{node}")]
            who: list[Word] = ["--name", f"n{node}", "--listen", self.ip(node), "--expect", len(self.mounts)]
            self.serve(node, os.environ["IFS_BIN"], "daemon", *place, *who, "--ram-size", "2GiB")


class MooseFS(System):
    """One copy of each chunk, written locally. Directory entries are not cached, or renames would show late."""

    def configure(self, name: str, **settings: Word) -> Path:
        settings |= {"DATA_PATH": self.folder(name), "WORKING_USER": "root", "WORKING_GROUP": "root", "NICE_LEVEL": 0}
        (self.root / f"{name}.cfg").write_text("".join(f"{key} = {value}\n" for key, value in settings.items()))
        return self.root / f"{name}.cfg"

    def start(self) -> None:
        exports, master = self.root / "exports", self.ip(0)
        exports.write_text("* / rw,alldirs,admin,maproot=0:0\n")
        call("cp", "/var/lib/mfs/metadata.mfs.empty", self.folder("master") / "metadata.mfs")
        config = self.configure("master", EXPORTS_FILENAME=exports, CREATIONS_RESPECT_TOPOLOGY=1, ATIME_MODE=4)
        self.serve(0, "mfsmaster", "-f", "-c", config)
        self.listening(0, 9421)
        for node, mount in enumerate(self.mounts):
            disks = self.root / f"disks{node}"
            disks.write_text(f"{self.folder(f'chunks{node}')}\n")
            config = self.configure(
                f"server{node}", HDD_CONF_FILENAME=disks, MASTER_HOST=master, BIND_HOST=self.ip(node), HDD_TEST_SPEED=0
            )
            self.serve(node, "mfschunkserver", "-f", "-c", config)
            self.serve(
                node, "mfsmount", "-f", "-H", master, "-B", self.ip(node), "-o", "mfsnice=0,mfsdirentrycacheto=0", mount
            )
            self.listening(node, 9422)
        eventually("MooseFS is mounted", self.mounts[0].is_mount)
        call(*self.on(0), "mfssetgoal", 1, self.mounts[0])
        call(*self.on(0), "mfssettrashtime", 0, self.mounts[0])


class GlusterFS(System):
    """One distributed volume, without the caches that serve stale names, sizes or data."""

    def gluster(self, *words: Word) -> str:
        return call(
            *self.on(0),
            "gluster",
            "--mode=script",
            f"--glusterd-sock={self.root}/0.sock",
            "--log-file=/dev/null",
            *words,
        )

    def start(self) -> None:
        nodes = range(len(self.mounts))
        for node in nodes:
            options: dict[str, Word] = {
                f"{kind}-directory": self.folder(f"{kind}{node}") for kind in ("working", "run", "logging")
            }
            options |= {"glusterd-sockfile": self.root / f"{node}.sock", "transport.socket.bind-address": self.ip(node)}
            flags = [f"--xlator-option=management.{key}={value}" for key, value in options.items()]
            self.serve(node, "glusterd", "-N", "-p", self.root / f"{node}.pid", "-l", "/dev/null", *flags)
        for node in nodes:
            self.listening(node, 24007)
            eventually("a peer answers", lambda at=node: self.gluster("peer", "probe", self.ip(at)))  # type: ignore[misc]
        bricks = [f"{self.ip(node)}:{self.root}/brick{node}" for node in nodes]
        eventually("the volume exists", lambda: self.gluster("volume", "create", "bench", *bricks, "force"))
        for cache in ("flush-behind", "stat-prefetch", "quick-read"):
            self.gluster("volume", "set", "bench", f"performance.{cache}", "off")
        self.gluster("volume", "start", "bench")
        eventually(
            "the bricks are up", lambda: self.gluster("volume", "status", "--xml").count("<status>1<") == len(nodes)
        )
        for node, mount in enumerate(self.mounts):
            coherent = ["--entry-timeout=0", "--fopen-keep-cache=off"]
            self.serve(
                node, "glusterfs", "-N", "-l", "/dev/null", "-s", self.ip(node), "--volfile-id=bench", *coherent, mount
            )


SYSTEMS: dict[str, type[System]] = {
    "ifs": Ifs,
    "MooseFS": MooseFS,
    "GlusterFS": GlusterFS,
    "server": SlowServer,
    "bindfs": Bindfs,
    "tmpfs": System,
}
