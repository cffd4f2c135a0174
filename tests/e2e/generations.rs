//! A checkpoint's folder keeps its last whole generation for as long as the newest one has lost files.

use crate::harness::script;

#[test]
fn the_last_whole_generation_is_kept_until_a_newer_one_is_whole() {
    needs!("fuse");
    script(
        r#"
        held() { ifs checkpoint --verify "$1" 2>/dev/null | sed -nE 's/^holds generation ([0-9]+), .*Z, /\1 /p' | xargs; }
        for name in n0 n1 n2; do start_daemon $name --expect 3; done; victim=$!
        for name in n0 n1 n2; do eventually mounted "$T/$name"; done
        export IFS_MOUNT=$T/n0
        seq 99999 >n2/state; ifs checkpoint saved
        seq 5 99999 >n2/next; sync n2/next; mv n2/next n2/state; echo later >n0/note; stat n0/state
        kill -KILL $victim; fusermount3 -uz n2
        for turn in 2 3; do exits 0 ifs checkpoint saved; says 'of 1 file.*generation 1, which is whole, is kept'; done
        ifs down; wait

        same "$(held saved)" "3 with 1 lost file 1 whole"
        ifs checkpoint --verify --json saved | grep -E '"generations":\[\{"generation":3,"lost_files":1,.*"generation":1,'
        ifs checkpoint --verify --generation 1 saved | grep '^generation 1: 1 file'
        ifs checkpoint --extract --generation 1 saved plain; cmp plain/state <(seq 99999)
        refuses 1 'does not hold generation 2; it holds 3 and 1' ifs checkpoint --verify --generation 2 saved
        exits 1 run --local 2 --restore saved --generation 2 -- true; says 'it holds 3 and 1'
        refuses 2 'required.*--restore' run --generation 1 -- true
        refuses 2 'required.*--verify' ifs checkpoint --generation 1 saved
        refuses 1 'holds no checkpoint yet' run --checkpoint new --generation 1 -- true

        run --local 2 --restore saved --generation 1 -- cmp state "$T/plain/state"
        exits 0 run --restore saved -- grep later note; says 'generation 3 has 1 lost file; --generation 1 takes'

        # A job may choose the newer one, and mend it.
        cp -r saved mended
        run --checkpoint mended --generation 3 -- grep later note; same "$(held mended)" "4 with 1 lost file 1 whole"
        run --checkpoint mended --generation 4 -- rm state; same "$(held mended)" "5 whole"
        exits 0 run --checkpoint mended --generation 4 -- grep later note; says 'generation 4 has been replaced'
        is_false compgen -G 'mended/ifs-000001-*'

        # Left to itself, it goes on from the whole one.
        exits 0 run --local 2 --checkpoint saved -- cmp state "$T/plain/state"; says 'going on from generation 1'
        same "$(held saved)" "4 whole"
        run --checkpoint saved -- cmp state "$T/plain/state"
        "#,
    );
}
