//! The examples give the right results.

use crate::docs::page;
use crate::harness::script;

#[test]
fn the_readmes_job_counts_the_primes() {
    needs!("fuse");
    let readme = page("../README.md");
    let words = readme.lines().find_map(|line| Some(line.split_once("cargo run --release -- ")?.1)).unwrap();
    let body = r#"
        (cd "$ROOT"; ifs WORDS) >said 2>&1
        grep 'there are 148933 primes' said
        tail -n 1 said | grep -E 'read [1-9].* local, [1-9].* remote'
    "#;
    script(&body.replace("WORDS", words));
}

#[test]
fn montage_ends_in_a_picture() {
    needs!("fuse", "mProjectPP");
    script(
        r#"
        SIDE=3 PIXELS=200 "$ROOT/examples/montage/run" out --local 4 --mount m
        same "$(head -c 4 out/mosaic.png | tail -c 3)" PNG
        # The tiles' glows differ by up to 10; once they are matched, the sky is one plane under noise of 0.3.
        grep -E 'rms=0\.[0-5]' <<<"$(mFitplane out/mosaic.fits)"
        "#,
    );
}

#[test]
fn blast_finds_every_query() {
    needs!("fuse", "blastp");
    script(r#"grep '^40 of 40' <<<"$("$ROOT/examples/blast/run" global --local 4 --mount m)""#);
}

#[test]
fn tail_chop_redoes_no_task() {
    needs!("fuse");
    script(
        r#"
        "$ROOT/examples/tail-chop/run" global --mount m
        same "$(head -n 72 global/ledger | cut -d ' ' -f 2 | sort -u | wc -l)" 8
        same "$(tail -n 8 global/ledger | cut -d ' ' -f 2 | sort -u | xargs)" "n0 n1"
        sort --check --unique global/results/sweep.tsv
        "#,
    );
}
