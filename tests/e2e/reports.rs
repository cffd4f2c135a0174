//! What the user is told of files that are dropped, and of the pool's dealings with the global file system.

use crate::harness::script;

#[test]
fn files_outside_every_output_are_counted_before_they_are_dropped() {
    needs!("fuse");
    script(
        r#"
        mkdir data; seq 99999 >data/input
        exits 0 run --local 3 --input data --output out -- sh -ec '
            cp data/input out/; mkdir -p results/deep/er logs tiny; echo >tiny/file; truncate -s 2K top
            for node in n0 n1 n2; do
                ifs exec --node $node -- sh -c "truncate -s 1M results/deep/er/$node; seq -f logs/$node-%g 10 | xargs touch"
            done
            truncate -s 1K logs/n1-7; truncate -s 9M out/linked; ln out/linked results/linked; rm tiny/file; echo >tiny/new'
        says 'dropping .*: 35 files, 3.0 MiB; most is in '
        says ' results/ \(3 files, 3.0 MiB\), the top folder \(1 file, 2.0 KiB\), logs/ \(30 files, 1.0 KiB\)$'

        exits 0 run -- sh -c 'mkdir many; seq -f many/%g 1100 | xargs touch'; says 'most is in many/ \(1100 files'
        exits 0 run --output out -- touch out/only; is_false grep dropping <<<"$said"
        exits 0 run --checkpoint saved -- touch kept; is_false grep dropping <<<"$said"
        up --local 2 --restore saved
        seq 99999 >m/also-kept; ifs checkpoint again; mkdir m/$'new\e'; echo 1 >m/$'new\e'/file
        refuses 0 'dropping .*: 1 file, 2 B; most is in new\\u\{1b\}/ ' ifs down
        "#,
    );
}

#[test]
fn status_and_the_last_line_say_what_the_global_file_system_did() {
    needs!("fuse");
    script(
        r#"
        mkdir data; head -c 1M /dev/urandom >data/input
        exits 0 run --local 2 --input data --output out --checkpoint saved -- sh -ec '
            cp data/input scratch; ifs exec --node n1 -- cp data/input out/copy; ifs flush
            ifs status >"$T/table"; ifs status --json >"$T/json"; ifs status --prometheus >"$T/metrics"'
        said=$(tail -n 1 <<<"$said")
        says '^ifs: saved 1 file \(1.0 MiB\) and checkpoint generation 1; wrote 2.0 MiB; .* spared [1-9].* and [0-9]+ calls?$'
        grep -E '^global file system: [1-9][0-9]* calls; .* read, .* of cache hits; 1 file saved \(1.0 MiB\), 0 waiting' table
        for key in requests global_calls global_written_bytes saved_files cache_hit_bytes; do
            grep -E "\"$key\":[1-9]" json; grep -E "^ifs_${key}_total\{.*\} [1-9]" metrics
        done
        "#,
    );
}
