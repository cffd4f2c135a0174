#!/usr/bin/env bash
# Runs inside the pool.
set -euo pipefail
here=$(dirname "$0")

parts=()
for node in $(python -c 'import ifs; print(*sorted(node.name for node in ifs.Pool().nodes())[-2:])'); do
    ifs exec --node "$node" -- shuf --input-range 1-1000000 --output "part.$node"
    parts+=("part.$node")
done

# The folders where cwltool stages and runs a step must be in the pool, for every rank to see them.
cwltool --quiet --enable-ext --mpi-config-file "$here/mpi.yml" --tmpdir-prefix "$PWD/cwl/" \
    "$here/join.cwl" "${parts[@]/#/--parts=}" >/dev/null
ifs locate "${parts[@]}" joined
cat "${parts[@]}" | cmp - joined
