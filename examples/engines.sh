# shellcheck shell=bash
# What the workflow engines' examples share. Sourced by examples/ENGINE/run.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# On a cluster every node must see this folder.
tools=${IFS_TOOLS:-$root/target/tools}

# Puts a virtual environment on PATH.
use_venv() {
    [ -x "$tools/venv/bin/pip" ] || python3 -m venv "$tools/venv"
    PATH=$tools/venv/bin:$PATH
}

# Installs the ifs package there, with the extra $1. uv is quicker, if you have it.
install_engine() {
    use_venv
    local install=(pip install --disable-pip-version-check)
    if command -v uv >/dev/null; then
        install=(uv pip install --python "$tools/venv" --reinstall-package ifs-scheduler-hook)
        # uv leaves compiling to the first use. Without the result, every task would spend seconds on it.
        unset PYTHONDONTWRITEBYTECODE
    fi
    "${install[@]}" --quiet "$root/scheduler-hook/python[$1]"
}

# Puts mpicc and mpirun on PATH: this machine's, else Open MPI from conda-forge.
install_mpi() {
    # Open MPI wants to be told twice before it runs as root.
    [ "$(id -u)" != 0 ] || export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    ! command -v mpicc >/dev/null || return 0
    if [ ! -x "$tools/mpi/bin/mpicc" ]; then
        local conda
        conda=$(command -v micromamba mamba conda | head -n 1) || true
        [ -n "$conda" ] || { echo "this needs mpicc and mpirun, or conda to install them" >&2; exit 1; }
        "$conda" create --quiet --yes --prefix "$tools/mpi" --override-channels --channel conda-forge openmpi
    fi
    PATH=$tools/mpi/bin:$PATH
    export OMPI_CC=cc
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
