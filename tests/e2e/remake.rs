//! What a node's death costs under `--remake` and `--replicas auto`.

use crate::harness::{script, with_other_users};

/// `step NODE NAME SCRIPT` runs a task that notes its name each time that it runs.
const PRELUDE: &str = r#"
    step() { on "$1" "echo $2 >>$T/ran; $3"; }
    ran() { sort "$T/ran" | xargs; : >"$T/ran"; }
"#;

#[test]
fn readers_wait_while_the_least_set_of_tasks_runs_and_leaves_no_trace() {
    needs!("fuse", "python3");
    script(&format!(
        r#"{PRELUDE}
        mkdir ref; seq 500 >ref/table
        up --local 4 --remake --input ref; cd "$M"; mkdir -p lib d/parts; seq 9999 >raw; ln -s raw link
        echo 'FACTOR = 3' >lib/settings.py; echo 'import settings; print(settings.FACTOR, *range(999))' >lib/tool.py
        step n1 kept 'sort link >d/parts/kept'
        step n3 root 'cat d/parts/* ref/table >root; echo side >side; rm -f bystander; seq 999 >replaced'
        mkdir temporary; step n3 left 'ln root temporary/stage; gzip -c temporary/stage >t; rm temporary/stage; mv t left'
        export WORD=secret; step n3 right 'mkdir r; echo $WORD | cat - root >r/right'; unset WORD
        step n3 grow 'seq 99 >>r/right'
        ifs exec --node n3 -- sh -c "echo top >>$T/ran; cat left $M/raw - r/right; python3 -B lib/tool.py" <raw >top
        step n3 unread 'seq 9999 >unread'
        want=$(on n3 'cksum <top'); rm -r root temporary; echo mine | tee side bystander replaced d/parts/later
        look() {{ find . -printf '%p %i %s %T@ %C@ %n\n' | sort; }}
        ls ref; before=$(look); ran; kill_node n3
        for node in n0 n1 n2; do on $node 'cksum <top' >"$T/got-$node" & done; wait
        same "$(sort -u "$T"/got-*)" "$want"
        same "$(ran)" "grow left right root top"
        same "$(look) $(sort -u side bystander replaced)" "$before mine"
        same "$(ifs lost)" "$M/unread"
        cd /; exits 0 ifs down; says '1[0-9] files'
        "#
    ));
}

#[test]
fn bytes_that_differ_or_that_no_task_made_stay_lost() {
    needs!("fuse");
    script(&format!(
        r#"{PRELUDE}
        up --local 3 --remake; cd "$M"; seq 999 >raw; seq 999 >gone
        step n2 random 'head -c 9999 /dev/urandom >random; seq 999 >steady'
        step n2 after 'cat random >after'; step n2 changed 'cat raw >changed'; step n2 orphan 'cat gone >orphan'
        step n2 nested 'ifs exec -- true; seq 999 >nested'
        step n2 edited 'seq 999 >edited'; (cd "$(mount_of n2)"; seq 999 >>edited; seq 999 >by-hand)
        seq 998 >raw; rm gone; ls; ran; kill_node n2
        for name in random random after changed orphan nested edited by-hand; do fails 'Input/output error' cat $name; done
        same "$(wc -l <steady) $(ran)" "999 random"
        cd /; ifs down --force
        "#
    ));
}

#[test]
fn an_ordinary_users_results_are_made_again_before_they_are_saved() {
    needs!("root", "fuse", "userns");
    with_other_users(&format!(
        r#"
        mkdir project; seq 9999 >project/in; chown -R 65534 project; cd project
        cat >job <<'END'
{PRELUDE}
step n2 first 'mkdir work; sort -r in >work/a'; step n2 second "cat $PWD/work/a in >result"
rm -r work; ran; kill_node n2
END
        export -f on daemon_of kill_node
        as_user 65534 ifs run --local 3 --remake --overlay . --scratch work/ --write-back-delay 1h -- bash -e job
        cmp result <(sort -r in; cat in)
        same "$(xargs <"$T/ran") $(ls | xargs)" "first second in job result"
        "#
    ));
}

#[test]
fn a_file_that_a_checkpoint_has_as_lost_is_made_again_in_the_next_job() {
    needs!("fuse");
    script(
        r#"
        up --local 3 --remake; cd "$M"; on n2 'seq 9999 >"$0"' "$M/a"; on n2 'tac a >b'; ls; kill_node n2
        eventually eval 'ifs lost | grep b'; cat a >/dev/null
        ifs checkpoint "$T/saved" || true; cd /; ifs down --force
        M=$T/next; up --local 1 --remake --restore "$T/saved"
        cmp "$M/b" <(seq 9999 | tac); ifs down
        "#,
    );
}

#[test]
fn auto_copies_what_costs_more_to_lose_than_to_copy() {
    needs!("fuse");
    script(
        r#"
        refuses 2 'or auto' up --local 1 --replicas 5
        up --local 3 --replicas auto --mtbf 10m; cd "$M"
        on n1 'sleep 3; head -c 100M /dev/zero >large; seq 9999 >dear'
        on n1 'head -c 9M large >next'; on n1 'seq 9999 >late; : <large'
        has_copy() { [[ $(holders "$1") == *' '* ]]; }
        eventually has_copy dear; eventually has_copy late
        same "$(holders large) $(holders next)" "n1 n1"
        cd /; ifs down
        "#,
    );
}
