#!/bin/bash
# The workflow: works on the sweep until PERCENT of its POINTS are done. It knows nothing of checkpoints, and
# starts every point each time; `--once` skips those that are done. Each task that runs adds a line to LEDGER.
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
    }' >"done/$2"
    exit
fi

mkdir -p orbits "done"
nodes=$(ifs status --names | wc -l)
seq -f %04g $((POINTS * percent / 100)) | xargs -n 1 -P "$nodes" ifs exec --once --env POINTS --cores 1 -- "$0" --point

finished=(done/*)
echo "${#finished[@]} of $POINTS points are done, on $nodes nodes"
if [[ $percent -eq 100 ]]; then
    ifs reduce --output results/sweep.tsv "${finished[@]}" -- cat '{inputs}'
fi
