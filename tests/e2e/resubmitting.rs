//! A job that is submitted again follows its command line and today's sources, not what its checkpoint remembers.

use crate::harness::{script, with_other_users};

#[test]
fn the_command_line_wins_over_the_checkpoint() {
    needs!("fuse");
    script(
        r#"
        mkdir data other; echo old >data/step; echo gone >data/removed; echo other >other/step
        run --local 3 --checkpoint saved --input data --output first:out -- sh -ec 'cat data/* >out/result; echo 1 >state'

        echo 'mended now' >data/step; echo new >data/added; rm data/removed
        exits 0 run --local 2 --checkpoint saved --input data --output second:out -- sh -ec 'cat data/* state >out/result'
        is_false grep -v -e '^ifs: resumed' -e 'mounted at' -e '^ifs: saved' <<<"$said"
        same "$(xargs <first/result)" "gone old"
        same "$(xargs <second/result)" "new mended now 1"

        run --checkpoint saved --input other:data --output second:out --output third -- sh -ec 'cat data/* >>out/result; cp state third/'
        same "$(cat second/result third/state | xargs)" "new mended now 1 other 1"
        "#,
    );
}

#[test]
fn a_result_that_is_newer_than_the_checkpoint_stays_and_the_user_is_told() {
    needs!("fuse");
    script(
        r#"
        up --local 2 --output out
        exec 3>m/out/result; echo begun >&3; sync m/out/result
        ifs checkpoint saved; ifs down --discard; exec 3>&-
        printf 'begun\nand finished\n' >out/result
        exits 0 run --checkpoint saved --output out -- true; says "$T/out/result"
        same "$(xargs <out/result)" "begun and finished"
        "#,
    );
}

#[test]
fn folders_need_not_be_listable_and_may_be_writable_by_acl_alone() {
    needs!("root", "fuse", "setfacl");
    with_other_users(
        r#"
        mkdir -m 711 data; echo input >data/file; mkdir -m 700 out closed; setfacl -m u:65534:wx out
        for submission in 1 2; do
            as_user 65534 ifs run --mount m --checkpoint saved --input data --output out -- cp data/file out/$submission
        done
        same "$(cat out/1 out/2 | xargs)" "input input"
        refuses 1 'input "closed": Permission denied' as_user 65534 ifs run --mount m --input closed -- true
        refuses 1 'output "data": cannot write there' as_user 65534 ifs run --mount m --output data -- true
        "#,
    );
}
