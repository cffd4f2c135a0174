#!/bin/bash
# The workflow. `data` is attached read-only and `results` is written back, so the database leaves the global file
# system once however many nodes search it, and only the merged hits return there.
set -euo pipefail
mapfile -t nodes < <(ifs status --names)
cd "$IFS_MOUNT"
mkdir -p queries hits

ifs broadcast data/proteins.p*
awk -v parts="${#nodes[@]}" '/^>/ { part = count++ % parts } { print >("queries/" part) }' data/queries.fa

tasks=()
for file in queries/*; do
    part=${file#queries/}
    # shellcheck disable=SC2016 # The task's shell expands these.
    ifs exec --node "${nodes[part]}" -- bash -o pipefail -c '
        blastp -db data/proteins -query "queries/$1" -evalue 1e-10 -outfmt 6 | LC_ALL=C sort >"hits/$1"
    ' task "$part" &
    tasks+=($!)
done
for task in "${tasks[@]}"; do wait "$task"; done

LC_ALL=C ifs reduce --commutative --output results/hits.tsv hits/* -- sort --merge -o '{output}' '{inputs}'
