#!/bin/bash
# The workflow: works on the sweep until PERCENT of its POINTS are done. It knows nothing of checkpoints; like any
# restartable workflow it skips a point whose result exists. Each task that runs adds a line to LEDGER.
set -euo pipefail
percent=${1:?usage: $0 PERCENT}
cd "$IFS_MOUNT"

# One point: the Lyapunov exponent of the logistic map at one growth rate, with the orbit as its bulky by-product.
if [[ $percent == --point ]]; then
    echo "$2 $IFS_NODE" >>"$LEDGER"
    awk -v point="$2" -v points="$POINTS" 'BEGIN {
        rate = 3.5 + 0.499 * point / points
        for (x = 0.3; step++ < 20000; x = rate * x * (1 - x)) {
            print x >("orbits/" point)
            sum += log((rate * (1 - 2 * x)) ^ 2 + 1e-300) / 2
        }
        printf "%.5f\t%.4f\n", rate, sum / step
    }' >"running/$2"
    mv "running/$2" "done/$2"
    exit
fi

mkdir -p orbits running "done"
mapfile -t nodes < <(ifs status --names)
dealt=0
for point in $(seq -f %04g $((POINTS * percent / 100))); do
    [[ -e done/$point ]] || printf '%s\0' --node "${nodes[dealt++ % ${#nodes[@]}]}" -- "$0" --point "$point"
done | xargs -0 -r -n 6 -P "${#nodes[@]}" ifs exec

finished=(done/*)
echo "${#finished[@]} of $POINTS points are done, on ${#nodes[@]} nodes"
if [[ $percent -eq 100 ]]; then
    ifs reduce --output results/sweep.tsv "${finished[@]}" -- cat '{inputs}'
fi
