//! `--overlay` and `--cache`: an ordinary user's project runs where it is.

use crate::harness::with_other_users;

/// `job FLAG... <SCRIPT` runs a script in `project`, as a user whose access to that comes from a second group.
fn in_project(script: &str) {
    needs!("root", "userns", "setpriv", "fusermount3");
    with_other_users(&format!(
        r#"
        install -d -g 500 -m 2770 project; install -d -m 1777 tmp; export TMPDIR=$T/tmp; cd project
        user() {{ setpriv --reuid=1000 --regid=1000 --groups=500 "$@"; }}
        job() {{ cat "$ROOT/tests/e2e/prelude.sh" - >"$T/job"; user ifs run --local 2 --ram-size 256MiB "$@" -- bash "$T/job"; }}
        {script}
        nothing_mounted
        "#
    ));
}

#[test]
fn the_job_sees_the_pool_at_the_projects_path_and_others_see_the_folder() {
    in_project(
        r#"
        user sh -c 'mkdir work; echo held >work/held; echo old >old; echo gone >gone'
        (eventually test -e "$T/paused"; ls work >"$T/outside"; touch "$T/go") &
        job --overlay . --scratch work/ 2>"$T/said" <<'END'
same "$PWD $(id -u) $(stat -f -c %t .)" "$T/project 1000 65735546"
same "$(grep CapEff /proc/self/status) $(on n1 'grep CapEff /proc/self/status')" "$(printf 'CapEff:\t%016d' 0) $(printf 'CapEff:\t%016d' 0)"
on n1 "cat $T/project/work/held >work/copy; head -c 1M /dev/zero >work/large"
same "$(cat work/copy) $(holders work/large) $(ifs exec -- sh -c 'echo $IFS_NODE' work/large)" "held n1 n1"
mv work/copy result; mv old new; rm gone work/held; ln -s "$PWD/result" link
touch "$T/paused"; eventually test -e "$T/go"
END
        same "$(cat "$T/outside") $(find . -mindepth 1 | sort | xargs)" "held ./link ./new ./result ./work ./work/held"
        same "$(stat -c %u:%g result) $(readlink link)" "1000:500 $T/project/result"
        grep 'dropping scratch: 1 file, 1.0 MiB' "$T/said"
        "#,
    );
}

#[test]
fn ordinary_layouts_work() {
    in_project(
        r#"
        user sh -c 'mkdir -p env sub/tmp tmp work/kept other; echo lib >env/lib'
        mount -t tmpfs tmpfs other; user sh -c 'echo below >other/file'
        ln -s project "$T/link"; cd "$T/link"
        flags=(--overlay "$T/link" --overlay sub --overlay work/kept --cache env --checkpoint saved --scratch work/ --scratch /tmp/)
        TMPDIR=$T/project/tmp job "${flags[@]}" >log 2>&1 <<'END' || { cat log; false; }
same "$PWD $(on n1 pwd)" "$T/link $T/link"
echo first; same "$(tail -n 1 log)" first; echo second >>other/file
fails Read-only touch env/new; same "$(on n1 'cat env/lib')" lib
echo a >a; python3 -c 'import os; os.rename("a", "sub/a")'
echo b >sub/tmp/b; echo c >work/kept/c; echo d >work/d
ifs checkpoint --quiet saved; test -s saved/manifest.json
END
        same "$(cat sub/a work/kept/c other/file | xargs) $(grep -c '^first' log)" "a c below second 1"
        absent sub/tmp/b; absent work/d
        job "${flags[@]}" <<<'same "$(cat work/d sub/tmp/b | xargs)" "d b"'
        "#,
    );
}

#[test]
fn a_build_leaves_the_same_as_without_ifs() {
    needs!("git", "make", "cc");
    in_project(
        r#"
        export HOME=$T/tmp
        user bash -e <<'END'
printf 'tool: main.o part.o\n\t$(CC) -o $@ $^\n' >Makefile; echo '*.o' >.gitignore
echo 'int part(void); int main(void) { return part(); }' >main.c; echo 'int part(void) { return 0; }' >part.c
git config --global --add safe.directory '*'; git init -q .; git add .; git -c user.name=a -c user.email=a@b commit -qm first
cp -a . "$T/tmp/plain"; make -s -C "$T/tmp/plain"
END
        job --overlay . <<<"make -s -j2 SHELL='ifs exec -- sh'; ./tool; git status --short"
        same "$(user git status --short --ignored)" "$(user git -C "$T/tmp/plain" status --short --ignored)"
        cmp tool "$T/tmp/plain/tool"; user make -q; user git fsck
        "#,
    );
}

#[test]
fn without_fusermount_the_view_is_a_second_user_namespace() {
    in_project(
        r#"
        mount --bind /dev/null "$(realpath "$(command -v fusermount3)")"
        job --overlay . --scratch note <<<'echo hello >note; on n1 "cp note result"; sed -i s/h/j/ result'
        same "$(ls) $(cat result) $(stat -c %g result)" "result jello 500"
        "#,
    );
}

#[test]
fn what_cannot_work_is_refused_with_the_cure() {
    in_project(
        r#"
        refused() { refuses "$1" "$2" user ifs run "${@:3}" -- touch "$T/ran"; }
        refused 2 'would cover the system' --overlay /
        refused 2 'RAM tier.*--ram' --cache /dev
        refused 2 'SSD tier.*--ssd' --overlay . --ssd store
        refused 2 'mount point.*--mount' --overlay . --mount m
        refused 2 "checkpoint's folder too" --overlay . --checkpoint .
        refused 2 'both --overlay and --cache' --overlay . --cache ../project
        refused 1 '--cache "absent": No such file' --cache absent
        # The kernel refuses user namespaces to a process whose root is not that of its mount namespace.
        mkdir "$T/root"; mount --rbind / "$T/root"
        exits 1 chroot "$T/root" env -C "$PWD" setpriv --reuid=1000 --regid=1000 --groups=500 ifs run --overlay . -- touch "$T/ran"
        says '--overlay and --cache need a user namespace.*--input and --output.*refused.*ask '
        umount --lazy "$T/root"; absent "$T/ran"
        "#,
    );
}
