"""Does the same random things, as an ordinary user, in a plain folder and in its twin under ifs, and compares them.

Run as root:  twins.py build FOLDER  |  twins.py compare SEED ROUNDS PLAIN TARGET FOLDER-IN-MOUNT...
"""

import errno
import hashlib
import os
import random
import stat
import subprocess
import sys
import traceback
from pathlib import Path

USER, OTHER, PROJECT, GUESTS = 1000, 1001, 2000, 2001
# Times before this were set by hand, and must be kept exactly. Later ones are the clock's, and differ between twins.
RECENT_NS = 1_500_000_000 * 10**9
BLOCK = 4096

PROJECT_FOLDER = f"""
    mkdir -p shared/deep plain/sub frozen sticky by-acl
    chown -R {USER}:{USER} . && chown {OTHER}:{PROJECT} shared shared/deep frozen && chown {OTHER}:{OTHER} sticky by-acl
    chmod 2770 shared shared/deep && chmod 755 frozen && chmod 1777 sticky && chmod 700 by-acl
    setfacl -dm g::rwx,g:{GUESTS}:rx,o::- shared shared/deep && setfacl -m u:{USER}:rwx by-acl
    for dir in shared shared/deep plain plain/sub frozen sticky by-acl; do
        for name in a b c; do seq 3000 >$dir/$name; done
        chown {USER}:{USER} $dir/a && chown {OTHER}:{PROJECT} $dir/b $dir/c && chmod 664 $dir/b && chmod 640 $dir/c
    done
    chmod 600 by-acl/c && setfacl -m u:{USER}:rw by-acl/c && setfattr -n user.kept -v 1 plain/a
    ln plain/a shared/deep/d && ln plain/a frozen/d && ln shared/b plain/d
    truncate -s 3M plain/sub/d && seq 200000 >>plain/sub/d && chown {USER}:{USER} plain/sub/d
    find . -exec touch -d @1000000000.5 {{}} +
"""


def paths(top):
    found = []
    for folder, dirs, files in os.walk(top):
        found += [Path(folder, name).relative_to(top) for name in dirs + files]
    return sorted(found)


def write(path, flags, mode, pieces):
    fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | flags, mode)
    try:
        for offset, data in pieces:
            os.write(fd, data) if flags & os.O_APPEND else os.pwrite(fd, data, offset)
    finally:
        os.close(fd)


def program(*argv):
    return subprocess.run(argv, capture_output=True, check=False).returncode


def choose(rng, plain):
    """A description of one operation, and a function that does it below any top."""
    names = paths(plain)
    dirs = [Path()] + [name for name in names if stat.S_ISDIR((plain / name).lstat().st_mode)]
    files = [name for name in names if stat.S_ISREG((plain / name).lstat().st_mode)] or [Path("none")]
    file, any_name, new = rng.choice(files), rng.choice(names), rng.choice(dirs) / rng.choice("abcdef")
    thing = rng.choice([file, rng.choice(dirs)])
    size = rng.randrange(rng.choice([60, 5000, 5000, 1_500_000]))
    pieces = [(rng.choice([0, rng.randrange(20_000), rng.randrange(2 << 20)]), rng.randbytes(size)) for _ in "ab"]
    mode = rng.choice([0o666, 0o644, 0o600, 0o755, 0o444, 0o2775, 0o660])
    dir_mode = rng.choice([0o777, 0o755, 0o2775, 0o555, 0o700, 0o1777])
    time, group = rng.randrange(10**18), rng.choice([USER, PROJECT, GUESTS])
    rule = rng.choice([f"u:{OTHER}:rw", f"g:{GUESTS}:r", "m::r", "o::-"])
    key, umask = rng.choice(["user.a", "user.kept"]), rng.choice([0o022, 0o077, 0o002])
    operations = [
        (5, f"create {new}", lambda top: write(top / new, os.O_CREAT | os.O_EXCL, mode, pieces[:1])),
        (2, f"log {new}", lambda top: (top / new).exists() or write(top / new, os.O_CREAT | os.O_APPEND, mode, pieces)),
        (3, f"rewrite {file}", lambda top: write(top / file, os.O_TRUNC, 0, pieces[:1])),
        (3, f"append {file}", lambda top: write(top / file, os.O_APPEND, 0, pieces)),
        (3, f"patch {file}", lambda top: write(top / file, 0, 0, pieces)),
        (1, f"truncate {file}", lambda top: os.truncate(top / file, size)),
        (1, f"punch {file}", lambda top: program("fallocate", "-p", "-o", "4096", "-l", "65536", top / file)),
        (3, f"read {file}", lambda top: hashlib.sha256((top / file).read_bytes()).digest()),
        (1, f"list {new.parent}", lambda top: sorted(os.listdir(top / new.parent))),
        (3, f"mkdir {new}", lambda top: os.mkdir(top / new, dir_mode)),
        (1, f"symlink {new}", lambda top: os.symlink("no/where", top / new)),
        (2, f"link {file} {new}", lambda top: os.link(top / file, top / new)),
        (4, f"rename {any_name} {new}", lambda top: os.rename(top / any_name, top / new)),
        (3, f"unlink {any_name}", lambda top: os.unlink(top / any_name)),
        (2, f"rmdir {any_name}", lambda top: os.rmdir(top / any_name)),
        (2, f"chmod {thing}", lambda top: os.chmod(top / thing, mode if thing == file else dir_mode)),
        (1, f"chgrp {thing}", lambda top: os.chown(top / thing, -1, group)),
        (2, f"utime {thing}", lambda top: os.utime(top / thing, ns=(time, time))),
        (1, f"setxattr {thing}", lambda top: os.setxattr(top / thing, key, b"%d" % time)),
        (1, f"removexattr {thing}", lambda top: os.removexattr(top / thing, key)),
        (2, f"setfacl {rule} {thing}", lambda top: program("setfacl", "-m", rule, top / thing)),
        (1, f"setfacl -d {rule} {new.parent}", lambda top: program("setfacl", "-dm", rule, top / new.parent)),
        (1, f"setfacl -b {thing}", lambda top: program("setfacl", "-b", top / thing)),
    ]
    os.umask(umask)
    return rng.choices(operations, [operation[0] for operation in operations])[0][1:]


def outcome(operation, top):
    try:
        return operation(top)
    except OSError as error:
        # Which of several faults a call reports is not the same on all file systems.
        return errno.errorcode[error.errno] if error.errno in (errno.EIO, errno.ESTALE) else "refused"


def work(seed, plain, twins):
    rng = random.Random(seed)
    for _ in range(rng.randrange(5, 60)):
        what, operation = choose(rng, plain)
        wanted, got = outcome(operation, plain), outcome(operation, rng.choice(twins))
        print(what, "refused" if wanted == "refused" else "", flush=True)
        assert got == wanted, f"{what}: {got}, not {wanted}"
    flushed = subprocess.run(["ifs", "flush", twins[0]], capture_output=True, text=True, check=False)
    assert (flushed.returncode, flushed.stderr) == (0, ""), flushed.stderr


def as_user(function, *arguments):
    if (child := os.fork()) == 0:
        try:
            os.setgroups([PROJECT])
            os.setgid(USER)
            os.setuid(USER)
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "the user's part failed"


def data_blocks(path):
    blocks, at = set(), 0
    with open(path, "rb") as file:
        try:
            while True:
                start = os.lseek(file.fileno(), at, os.SEEK_DATA)
                at = os.lseek(file.fileno(), start, os.SEEK_HOLE)
                blocks.update(range(start // BLOCK, -(-at // BLOCK)))
        except OSError as error:
            assert error.errno == errno.ENXIO
    return blocks


def describe(top):
    tree, first_names = {}, {}
    for name in [Path(), *paths(top)]:
        path = top / name
        info = path.lstat()
        tree[name] = {
            "mode": oct(info.st_mode),
            "owner": (info.st_uid, info.st_gid),
            "same file as": first_names.setdefault(info.st_ino, name),
            "mtime": min(info.st_mtime_ns, RECENT_NS),
        }
        if stat.S_ISLNK(info.st_mode):
            tree[name]["text"] = os.readlink(path)
        else:
            tree[name]["xattrs"] = {key: os.getxattr(path, key).hex() for key in os.listxattr(path)}
        if stat.S_ISREG(info.st_mode):
            tree[name] |= {"size": info.st_size, "sum": hashlib.sha256(path.read_bytes()).hexdigest()}
    return tree


def compare(plain, target):
    wanted, got = describe(plain), describe(target)
    for name in sorted(wanted.keys() | got.keys()):
        # Only a directory's owner can set its time, and a file that never left the pool does not move it.
        is_dir = name in got and (plain / name).is_dir()
        if is_dir and (wanted[name]["owner"][0] != USER or wanted[name]["mtime"] == RECENT_NS):
            got[name]["mtime"] = wanted[name]["mtime"]
        assert got.get(name) == wanted.get(name), f"{name}:\n got {got.get(name)}\n not {wanted.get(name)}"
        if "sum" in got[name]:
            assert data_blocks(target / name) <= data_blocks(plain / name), f"{name} has lost holes"


def main(verb, *arguments):
    if verb == "build":
        os.mkdir(arguments[0])
        return subprocess.run(["sh", "-euc", PROJECT_FOLDER], cwd=arguments[0], check=True)
    seed, rounds, (plain, target, *twins) = arguments[0], int(arguments[1]), map(Path, arguments[2:])
    for number in range(rounds):
        print(f"seed {seed}, round {number}", flush=True)
        as_user(work, f"{seed} {number}", plain, twins)
        compare(plain, target)


main(*sys.argv[1:])
