//! File system semantics on real mounts, with and without the newer FUSE features.
//! The outside suites come from `cargo install pjdfstest fsx`.

use crate::harness::script;

const PJDFSTEST: &str = r#"
    cat >settings.toml <<'END'
features = { posix_fallocate = {}, rename_ctime = {}, utime_now = {}, utimensat = {} }
settings = { naptime = 0.02, allow_remount = false }
dummy_auth = { entries = [["daemon", "daemon"], ["bin", "bin"]] }
END
    up --local 3 --allow-other; mkdir other
    on n1 'mkdir "$IFS_MOUNT/t"'
    NO_COLOR=1 pjdfstest -c settings.toml -p "$M/t" -s other >report || true
    grep -A 2 FAILED report >&2 || true
    tail -n 1 report >&2
    tail -n 1 report | grep -E ' 0 failed, .* (38[4-9]|39[0-9]|4[0-9][0-9]) passed'
    ifs down
"#;

const FSX: &str = r#"
    up --local 3; cd "$M"
    printf '[weights]\nclose_open = 2\nfsync = 1\npunch_hole = 1\nposix_fallocate = 1\ncopy_file_range = 1\n' >"$T/mix.toml"
    for node in 0 1 2; do
        on n$node 'fsx -f "$T/mix.toml" -N 3000 -S "1$0" -P "$T" "file$0"' $node
        cmp "$(mount_of n$node)/file$node" "$(mount_of n$(((node + 1) % 3)))/file$node"
    done
    cd /; ifs down
"#;

const COHERENCE: &str = r#"up --local 3; coherent "$M" "$(mount_of n1)" "$(mount_of n2)"; ifs down"#;

fn on_new_and_old_kernels(body: &str) {
    script(body);
    println!("Again, with IFS_OLD_KERNEL=1");
    script(&format!("export IFS_OLD_KERNEL=1\n{body}"));
}

#[test]
fn pjdfstest_passes_in_a_folder_that_another_node_made() {
    needs!("root", "fuse", "pjdfstest");
    on_new_and_old_kernels(PJDFSTEST);
}

#[test]
fn fsx_passes_on_each_node_and_the_others_agree() {
    needs!("fuse", "fsx");
    on_new_and_old_kernels(FSX);
}

#[test]
fn names_bytes_maps_locks_and_appends_are_coherent_across_nodes() {
    needs!("fuse", "python3");
    on_new_and_old_kernels(COHERENCE);
}

#[test]
fn a_running_program_is_not_emptied_by_an_open_that_fails() {
    crate::harness::in_pool(
        1,
        r#"
        truncate_by_reading() { python3 -c 'import os; os.open("nap", os.O_RDONLY | os.O_TRUNC)'; }
        cp "$(command -v sleep)" nap; ./nap 300 &
        eventually test "/proc/$!/exe" -ef nap
        fails 'Text file busy' truncate_by_reading
        cmp nap "$(command -v sleep)"
        kill $!; ends_with 143 $!
        truncate_by_reading; is_false test -s nap
        "#,
    );
}
