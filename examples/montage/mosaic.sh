#!/bin/bash
# The workflow. Montage's programs are unmodified, and each stage's tasks are dealt round the nodes.
# SIDE is the number of tiles along one edge, and PIXELS that of pixels along a tile's.
set -euo pipefail
side=${SIDE:-4} pixels=${PIXELS:-500}
here=$(cd "$(dirname "$0")" && pwd)
mapfile -t nodes < <(ifs status --names)
cd "$IFS_MOUNT"
mkdir -p results work/{headers,raw,projected,differences,corrected}
cd work

# Runs each line of standard input as a task. A tile has the same line in every stage, so it stays on its node.
deal() {
    local task number=0
    while read -r task; do
        echo "--node ${nodes[number++ % ${#nodes[@]}]} -- $task"
    done | xargs -r -L 1 -P "${#nodes[@]}" ifs exec
}

# Montage reports on standard output, errors too.
quietly() {
    local said
    said=$("$@") || { echo "$said" >&2; return 1; }
}

echo "observing: $side x $side tiles that overlap, each turned a little and with a sky glow of its own"
awk -v side="$side" -v pixels="$pixels" -f "$here/sky.awk" >observe.tasks
quietly deal <observe.tasks

echo "projecting every tile onto one grid"
quietly mImgtbl raw raw.tbl
quietly mMakeHdr raw.tbl grid.hdr
for tile in raw/*; do echo "mProjectPP $tile projected/${tile#raw/} grid.hdr"; done | quietly deal

echo "measuring the glow where tiles overlap"
quietly mImgtbl projected projected.tbl
quietly mOverlaps projected.tbl overlaps.tbl
awk '!/^[|\\]/ { print "mDiff projected/" $3, "projected/" $4, "differences/" $5, "grid.hdr" }' overlaps.tbl >differ.tasks
# Tiles whose boxes touch may share no pixel, which mDiff calls an error; the fit below skips those pairs.
deal <differ.tasks >differ.log || ! grep -v -e 'stat="OK"' -e 'overlap' -e 'All pixels are blank' differ.log
quietly mFitExec overlaps.tbl fits.tbl differences
quietly mBgModel projected.tbl fits.tbl corrections.tbl

echo "taking the glow out"
awk '/^[|\\]/ { next }
    NR == FNR { tile[$1] = $NF; next }
    { print "mBackground projected/" tile[$1], "corrected/" tile[$1], $2, $3, $4 }
' projected.tbl corrections.tbl | sort | quietly deal

echo "adding the tiles up"
quietly mImgtbl corrected corrected.tbl
quietly mAdd -p corrected corrected.tbl grid.hdr mosaic.fits
quietly mViewer -ct 0 -gray mosaic.fits -1s max gaussian-log -out ../results/mosaic.png
cp mosaic.fits ../results/
