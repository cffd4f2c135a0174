//! Who may reach a pool, ordinary users, and names that must stay text.

use crate::harness::{in_pool, script, with_other_users};

#[test]
fn an_ordinary_user_runs_a_pool_that_others_cannot_reach() {
    needs!("root", "fusermount3", "setpriv");
    with_other_users(
        r#"
        as_user 65534 ifs up --local 2 --mount m
        export IFS_MOUNT=$M
        same "$(as_user 65534 ifs exec --node n1 -- sh -c 'echo mine >"$IFS_MOUNT/file"; cat "$M/file"')" mine
        exits 1 as_user 1 cat m/file
        for command in status down lost flush 'drain n1' 'checkpoint saved' 'exec --node n0 -- true'; do
            exits 1 as_user 1 ifs $command
        done
        as_user 65534 ifs down
        nothing_mounted
        "#,
    );
}

#[test]
fn without_fusermount_run_mounts_in_a_user_namespace() {
    needs!("root", "userns", "fusermount3", "setpriv");
    with_other_users(
        r#"
        mount --bind /dev/null "$(realpath "$(command -v fusermount3)")"
        same "$(as_user 65534 ifs run --local 2 --mount m --output out -- sh -ec '
            ifs exec --node n1 -- sh -c "id -u >file"
            ifs reduce --output out/caps file -- sh -c "grep CapEff /proc/self/status" "{inputs}"
            cat file; grep -h CapEff /proc/self/status out/caps' | xargs)" \
            "65534 CapEff: 0000000000000000 CapEff: 0000000000000000"
        test -s out/caps
        refuses 1 'only `ifs run`' as_user 65534 ifs up --mount m
        grep 'warn .*user namespace' <<<"$(as_user 65534 ifs doctor)"
        chmod 600 dev/fuse
        exits 1 as_user 65534 ifs doctor
        refuses 1 '/dev/fuse.*doctor' as_user 65534 ifs run --mount m -- true
        "#,
    );
}

#[test]
fn allow_other_gives_files_and_queries_but_none_of_the_daemons_rights() {
    needs!("root", "setpriv");
    with_other_users(
        r#"
        mkdir -m 700 secret; echo hidden >secret/file
        mkdir -m 777 target; mkdir source; echo hidden >source/private; chmod 600 source/private
        up --local 2 --allow-other --input source --output target
        cd m; echo open >public; mkdir -m 777 common
        same "$(as_user 1 cat public)" open
        as_user 1 ifs status; as_user 1 ifs locate public
        same "$(as_user 1 ifs place --count 2 public | sort | xargs)" "n0 n1"
        exits 1 as_user 1 cat source/private
        exits 1 as_user 1 ifs gather --output common/loot.tar source
        exits 1 as_user 1 ifs hint public pin
        for command in down 'down --force' 'drain n1' "checkpoint $T/saved" "attach $T/target common/in" \
            "attach --write-back $T/target common/out" 'detach source' 'refresh source' 'broadcast public'; do
            exits 1 as_user 1 ifs $command
        done
        chmod 777 .
        refuses 1 "is another user's" as_user 1 ifs reduce --output common/id public -- sh -c id '{inputs}'
        same "$(as_user 1 ifs exec --node n1 -- id -u)" 1

        # A link that the other user plants in the target must not lead write-back out of it.
        as_user 1 mkdir target/trap; ifs flush
        rmdir "$T/target/trap"; as_user 1 ln -s "$T/secret" "$T/target/trap"
        as_user 1 sh -c 'echo planted >target/trap/file'
        ifs flush || true
        same "$(cat "$T/secret/file") $(ls -A common)" "hidden "
        absent "$T/saved"
        "#,
    );
}

#[test]
fn a_peer_with_another_key_and_a_readable_key_are_refused() {
    needs!("fuse");
    script(
        r#"
        run --pool stranger -- true
        up --pool pool
        join() { ifs daemon --pool "$1" --mount other --name late --listen 127.0.0.1 --ram ram --join-timeout 10s; }
        cp -p pool/contacts stranger/
        refuses 1 'key' join stranger
        chmod 644 pool/key
        refuses 1 'others can read' join pool
        same "$(ifs status --names)" n0
        ifs down
        "#,
    );
}

#[test]
fn a_default_folder_that_others_can_change_is_refused() {
    script(
        r#"
        mkdir elsewhere; ln -s elsewhere "ifs-user-$(id -u)"
        refuses 1 'only you can change' run -- true
        rmdir elsewhere
        "#,
    );
}

#[test]
fn odd_names_stay_text() {
    needs!("fuse");
    script(
        r#"
        M=$T/$'odd \'"$(touch made), \\ \xff'
        up --local 2; cd "$M"
        absent "$T/made"
        ifs down
        "#,
    );
    in_pool(
        2,
        r#"
        names=($'two\nlines' $'\e[2Jclear' '-rf' '$(touch made)' "it's \"so\"" $'\xff\xfe')
        for name in "${names[@]}"; do on n1 'seq 99 >"./$0"' "$name"; done
        table=$(ifs locate -- "${names[@]}")
        same "$(wc -l <<<"$table")" 7
        is_false grep -a $'\e\\|\xff' <<<"$table"
        printf '%s\0' "${names[@]}" | ifs reduce -0 --from - --output "$T/all" -- cat '{inputs}'
        same "$(wc -l <"$T/all")" 594
        refuses 1 'No such file' ifs broadcast -- $'no\n\e[2Jfile'
        is_false grep -a $'\e' <<<"$said"
        absent made
        "#,
    );
}
