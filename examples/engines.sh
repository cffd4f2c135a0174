# shellcheck shell=bash
# What the workflow engines' examples share. Sourced by examples/ENGINE/run.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# On a cluster every node must see this folder.
tools=${IFS_TOOLS:-$root/target/tools}

# Puts the ifs package, with the extra $1, in a virtual environment, and that on PATH.
install_engine() {
    [ -x "$tools/venv/bin/pip" ] || python3 -m venv "$tools/venv"
    "$tools/venv/bin/pip" install --quiet --disable-pip-version-check "$root/scheduler-hook/python[$1]"
    PATH=$tools/venv/bin:$PATH
}

# Sets IFS_BIN, unless it is set, to the ifs on PATH or else to one built here.
find_ifs() {
    if [ -z "${IFS_BIN:-}" ] && ! IFS_BIN=$(command -v ifs); then
        cargo build --release --manifest-path "$root/Cargo.toml"
        IFS_BIN=${CARGO_TARGET_DIR:-$root/target}/release/ifs
    fi
    IFS_BIN=$(realpath "$IFS_BIN")
    export IFS_BIN
}

# Runs a command in a new pool: on the nodes of the Slurm allocation, else on four nodes of this machine.
in_pool() {
    local nodes=(--local 4)
    [ -z "${SLURM_JOB_ID:-}" ] || nodes=()
    find_ifs
    "$IFS_BIN" run "${nodes[@]}" -- "$@"
}
