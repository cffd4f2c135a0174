#!/bin/sh
# Scatter, compute and gather: how many prime factors do the numbers up to LIMIT have?
#
#   ifs run --local 4 -- examples/pipeline.sh [LIMIT]
set -eu
limit=${1:-2000000}
cd "${IFS_MOUNT:?start this script with: ifs run --local 4 -- $0}"
nodes=$(ifs status --names)
count=$(echo "$nodes" | wc -l)

echo "scatter: cutting the numbers from 2 to $limit into $count shards"
mkdir -p primes/shards primes/factors primes/tallies
cd primes
seq 2 "$limit" >numbers
split --number="l/$count" --numeric-suffixes --suffix-length=4 numbers shards/

echo "compute: each node fetches one shard, factors it and tallies its own output"
set -- shards/*
tasks=
for node in $nodes; do
    # shellcheck disable=SC2016 # The task's shell expands these.
    ifs exec --node "$node" -- sh -ec '
        factor <"shards/$1" >"factors/$1"
        tr -cd " \n" <"factors/$1" | tr " " "*" | LC_ALL=C sort | uniq -c >"tallies/$1"
    ' task "${1#shards/}" &
    tasks="$tasks $!"
    shift
done
for task in $tasks; do wait "$task"; done
ifs locate factors/*

echo "gather: adding the tallies up a tree, and packing the factors"
# shellcheck disable=SC2016
ifs reduce --commutative --fan-in 2 --output tally tallies/* -- sh -ec '
    LC_ALL=C sort -b -k 2 "$@" | {
        sum=0 last=
        while read -r number stars; do
            if [ -n "$last" ] && [ "$stars" != "$last" ]; then echo "$sum $last"; sum=0; fi
            sum=$((sum + number)) last=$stars
        done
        echo "$sum $last"
    }
' add '{inputs}'
ifs gather --output factors.tar factors

total=0
while read -r number stars; do
    printf '%9d with %2d %s\n' "$number" "${#stars}" "$stars"
    total=$((total + number))
done <tally
[ "$total" -eq $((limit - 1)) ] || { echo "the tally holds $total numbers, not $((limit - 1))" >&2; exit 1; }
read -r primes _ <tally
echo "there are $primes primes up to $limit"
