//! `attach`, `flush`, `refresh`, `detach` and `hint`, and what `run` and `down` do with outputs.

use crate::harness::{in_pool, script};

#[test]
fn an_attached_folder_is_read_only_until_refreshed_or_detached() {
    in_pool(
        2,
        r#"
        mkdir -p "$T/source/below"; echo one >"$T/source/below/file"
        ifs attach ../source deep/in
        same "$(on n1 'cat deep/in/below/file')" one
        exits 1 touch deep/in/new; says 'Read-only'
        absent deep/in/later
        echo second >"$T/source/below/file"; echo new >"$T/source/later"
        ifs refresh deep/in/later deep/in/below/file
        same "$(on n1 'cat deep/in/below/file deep/in/later' | xargs)" "second new"
        ifs detach deep/in
        absent deep/in
        test -e "$T/source/later"
        "#,
    );
}

#[test]
fn flush_and_detach_bring_changes_home() {
    in_pool(
        2,
        r#"
        ifs attach --write-back ../target out
        on n1 'mkdir out/d; seq 50000 >out/d/file'
        ifs flush out/d/file
        cmp "$T/target/d/file" <(seq 50000)
        mv out/d out/e
        ifs detach out
        same "$(cd "$T/target"; find . -type f)" ./e/file
        "#,
    );
}

#[test]
fn run_attaches_inputs_and_outputs_by_name() {
    needs!("fuse");
    script(
        r#"
        mkdir data 'odd:name'; echo a >data/file; echo b >odd:name/file
        run --local 2 --input data/ --input odd:name --input data:deep/again --output results:out -- \
            sh -c 'cat data/file odd:name/file deep/again/file >out/all'
        same "$(xargs <results/all)" "a b a"
        "#,
    );
}

#[test]
fn unsaved_output_keeps_the_pool_up_until_it_is_saved() {
    needs!("fuse");
    script(
        r#"
        exits 1 run --local 2 --output out -- sh -c 'ls out; rmdir "$T/out"; touch "$T/out"; echo dear >out/result'
        says 'not saved: .*out/result'; says "ifs down --mount $M"
        exits 1 ifs down --mount m; says '--force'
        same "$(cat m/out/result)" dear
        rm out; mkdir out
        ifs down --mount m
        same "$(cat out/result)" dear
        nothing_mounted
        "#,
    );
}

#[test]
fn force_discards_unsaved_output() {
    needs!("fuse");
    script(
        r#"
        spoil='ls out; rmdir "$T/out"; touch "$T/out"; echo cheap >out/result'
        exits 1 run --force --output out -- sh -c "$spoil"; says 'not saved: .*out/result'
        nothing_mounted
        rm out; up --output out; (cd m; sh -c "$spoil")
        exits 0 ifs down --force; says 'not saved: .*out/result'
        nothing_mounted
        "#,
    );
}

#[test]
fn hints_are_set_inherited_and_cleared() {
    in_pool(
        2,
        r#"
        mkdir dir; ifs hint dir tier=ram pin placement=with:sum
        on n1 'touch dir/file'
        same "$(ifs hint dir/file | xargs)" "pin=true placement=with:sum tier=ram"
        ifs hint dir pin= placement=
        same "$(ifs hint --json dir)" '{"tier":"ram"}'
        "#,
    );
}
