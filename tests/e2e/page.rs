//! `ifs report`, and its page in a browser.

use crate::harness::{isolated, script};

#[test]
fn the_figures_count_nodes_that_have_left_and_tasks_that_died_with_theirs() {
    needs!("fuse", "python3");
    script(
        r#"
        mkdir results; up --local 4 --output results; cd "$M"
        figure() { ifs report --json | python3 -c 'import json, sys; print(json.load(sys.stdin)[sys.argv[1]])' "$1"; }
        on n1 'head -c 9000000 /dev/urandom >big'; on n2 'cat big >/dev/null'; exits 127 ifs exec -- absent
        for _ in 1 2; do ifs exec --once -- true; done
        on n3 "touch $T/begun; sleep 300" & eventually test -e "$T/begun"; daemon=$(daemon_of n3)
        ifs why "$M/big"; kill -KILL "$daemon"; ends_with 125 $!
        eventually eval '(($(figure failed_tasks) == 2))'
        same "$(figure tasks) $(figure skipped_tasks) $(figure remote_read_bytes) $(figure dead_nodes)" "6 1 9000000 1"
        rm big; ifs drain n1
        same "$(figure written_bytes) $(($(figure peak_used_bytes) / 1000000))" "9000000 9"
        mkdir results/work; (cd results/work; seq 120 | xargs touch); ifs flush; rm results/work/*; ifs flush
        grep 'saved 120 files .* add --scratch work/\.$' <<<"$(ifs report)"
        cd /; ifs down --force
        "#,
    );
}

#[test]
fn a_run_leaves_its_page_however_it_ends() {
    needs!("fuse");
    script(
        r#"
        refuses 1 'cannot write --report' run --local 1 --report absent/page.html -- true
        exits 3 run --local 2 --report failed.html -- ifs exec -- sh -c 'exit 3'
        grep -F 'exit 3' failed.html
        ifs run --mount "$M" --local 2 --report ended.html -- sh -c "ifs exec -- echo done; touch $T/begun; sleep 300" &
        eventually test -e begun; kill $!; ends_with 143 $!
        grep -F 'echo done' ended.html
        "#,
    );
}

#[test]
fn a_browser_shows_the_page_in_the_light_and_in_the_dark() {
    needs!("root", "fuse", "python3", "chromium", "chromedriver");
    isolated(
        r#"
        name='</code><script>document.title = 1</script><img src=x>'
        run --local 2 --report page.html -- sh -c 'ifs exec --node n1 -- sh -c "seq 99999 >out"; ifs exec --node n0 -- cat out "$0"; true' "$name" >/dev/null
        python3 "$ROOT/tests/e2e/programs/browser.py" page.html "$name"
        "#,
    );
}
