//! What a first use of ifs is likely to get wrong is named, with its cure.

use crate::harness::script;

#[test]
fn an_array_is_told_what_its_tasks_do_not_share() {
    needs!("fuse");
    script(
        r#"
        mkdir out
        SLURM_ARRAY_TASK_ID=4711 exits 0 run --output out --checkpoint saved-147110 -- true
        says 'each task of this array has a pool'; says 'put \$SLURM_ARRAY_TASK_ID in'
        SLURM_ARRAY_TASK_ID=4711 exits 0 run --checkpoint saved-04711 -- true
        is_false grep array <<<"$said"
        LSB_JOBINDEX=0 SGE_TASK_ID=undefined exits 0 run --output out -- true
        is_false grep array <<<"$said"
        "#,
    );
}

#[test]
fn scratch_that_is_old_or_is_dropped_half_way_is_named() {
    needs!("fuse");
    script(
        r#"
        mkdir -p out/work
        exits 0 run --output out --scratch work/ -- touch out/work/a
        is_false grep -E 'exists already|not finished' <<<"$said"
        exits 1 run --output out --scratch work/ -- false; says 'will lack its scratch'
        touch out/work/old
        exits 1 run --output out --scratch work/ --checkpoint saved -- false; says 'out/work is scratch but exists already'
        is_false grep 'not finished' <<<"$said"
        "#,
    );
}

#[test]
fn a_word_that_is_no_program_is_explained() {
    needs!("fuse");
    script(
        r#"
        mkdir out
        exits 127 run --output out --scratch work/ tmp/ -- true; says 'repeat the flag'
        exits 127 run -- absent -- true; is_false grep 'repeat the flag' <<<"$said"
        step() { true; }; export -f step
        exits 127 run -- ifs exec -- step; says 'start it with `bash -c`'
        run -- ifs exec -- bash -c step
        "#,
    );
}

#[test]
fn a_script_cannot_put_pool_upon_pool() {
    needs!("fuse", "userns");
    script(
        r#"
        mkdir project; cd project
        exits 2 run --overlay . -- ifs run --mount "$T/inner" --overlay . -- true; says 'is in a pool already'
        "#,
    );
}
