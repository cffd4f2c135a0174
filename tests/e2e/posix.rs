//! Outside suites on a real mount: `cargo install pjdfstest fsx`.

use crate::harness::{in_pool, script};

#[test]
fn pjdfstest_passes_in_a_folder_that_another_node_made() {
    needs!("root", "fuse", "pjdfstest");
    script(
        r#"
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
        "#,
    );
}

#[test]
fn fsx_passes_on_each_node_and_the_others_agree() {
    needs!("fsx");
    in_pool(
        3,
        r#"
        printf '[weights]\nclose_open = 2\nfsync = 1\npunch_hole = 1\nposix_fallocate = 1\ncopy_file_range = 1\n' >"$T/mix.toml"
        for node in 0 1 2; do
            on n$node 'fsx -f "$T/mix.toml" -N 3000 -S "1$0" -P "$T" "file$0"' $node
            cmp "$(mount_of n$node)/file$node" "$(mount_of n$(((node + 1) % 3)))/file$node"
        done
        "#,
    );
}
