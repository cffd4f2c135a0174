# Put before every test's script.
# shellcheck shell=bash
set -Eeuo pipefail
trap 'echo "failed with status $?: $BASH_COMMAND" >&2' ERR

up() {
    ifs up --mount "$M" "$@" >/dev/null || return
    export IFS_MOUNT=$M
}

run() { ifs run --mount "$M" "$@"; }

# on NODE SCRIPT [ARGUMENT...]
on() { ifs exec --node "$1" -- bash -euc "$2" "${@:3}"; }

same() { [[ $1 == "$2" ]] || { printf 'got:  %s\nwant: %s\n' "$1" "$2" >&2 && return 1; }; }

# exits STATUS CMD...: its standard error is left in $said.
exits() {
    local status=0
    said=$("${@:2}" 2>&1 >/dev/null) || status=$?
    same "$status" "$1" || { echo "$said" >&2 && return 1; }
}

says() { grep -qE -- "$1" <<<"$said" || same "$said" "$1"; }

# refuses STATUS PATTERN CMD...: with exactly one line, which matches.
refuses() {
    exits "$1" "${@:3}" && says "$2" || return
    [[ $said != *$'\n'* ]] || same "$said" "one line"
}

# fails PATTERN CMD...: it exits with status 1 or 2, as a program that reports an error does, and the error matches.
fails() {
    local status=0
    said=$("${@:2}" 2>&1 >/dev/null) || status=$?
    ((status == 1 || status == 2)) || { echo "status $status: $said" >&2 && return 1; }
    says "$1"
}

# is_false CMD...: a question such as `grep` is answered no, which is status 1 and no error message.
is_false() { exits 1 "$@" && same "$said" ""; }

# absent PATH: unlike `test ! -e`, this does not take a broken mount for a missing file.
absent() { fails 'No such file or directory' stat -- "$1"; }

eventually() {
    local deadline=$((SECONDS + 60))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "not within 60 s: $*" >&2 && return 1; }
        sleep 0.05
    done
}

mounted() { grep -qF " $1 fuse.ifs " /proc/self/mounts; }

nothing_mounted() { is_false grep -q " $T/[^ ]* fuse.ifs " /proc/self/mounts; }

running() { grep -qsE '^State:\s+[^Z[:space:]]' "/proc/$1/status"; }

ended() { [[ $1 =~ ^[0-9]+$ ]] && ! running "$1"; }

# ends_with STATUS PID
ends_with() {
    local status=0
    wait "$2" || status=$?
    same "$status" "$1"
}

# The mount point of a node under --local.
mount_of() { ifs exec --node "$1" -- printenv IFS_MOUNT; }

# The nodes that hold some of a file.
holders() { ifs locate --json "$1" | grep -oE '"n[0-9]+"' | tr -d '"' | xargs; }

# total KEY: adds up a counter of `ifs status` over the nodes.
total() { ifs status --json | grep -oE "\"$1\": ?[0-9]+" | awk -F: '{ sum += $2 } END { print sum }'; }

# start_daemon NAME [FLAG...]: on loopback, mounted at $T/NAME, in the background. POOL and RAM move its folders.
start_daemon() {
    ifs daemon --pool "${POOL:-$T/pool}" --mount "$T/$1" --name "$1" --listen 127.0.0.1 \
        --ram "${RAM:-$T/ram}" --ram-size 64MiB "${@:2}" &
}

# coherent MOUNT MOUNT MOUNT: the promises that span nodes hold.
coherent() { python3 "$ROOT/tests/e2e/programs/coherence.py" "$@"; }

# The process id of a node's daemon under --local, which it finds by a task.
daemon_of() { on "$1" "ps -o ppid= \$(ps -o ppid= \$PPID)" | tr -d ' '; }

kill_node() { kill -KILL "$(daemon_of "$1")"; }

# lineage PATH: gives `NODE: INPUTS -> OUTPUTS` for each task behind the file, with paths from the current directory.
lineage() {
    ifs why --json "$1" | python3 -c 'import json, os, sys
names = lambda paths: " ".join(sorted(map(os.path.relpath, paths)))
print(*("%s: %s -> %s" % (t["node"], names(t["inputs"]), names(t["outputs"])) for t in json.load(sys.stdin)["tasks"]), sep="; ")'
}
