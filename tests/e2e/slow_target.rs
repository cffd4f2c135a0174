//! Saving to a target that has stopped answering. The target is the mount of another pool, whose daemon is paused.

use crate::harness::{on_cluster, script};

const SERVER: &str = r#"
    start_daemon server; server=$!; eventually mounted "$T/server"; mkdir server/out
    trap 'kill -CONT $server; kill $server' EXIT
"#;

#[test]
fn what_does_not_fit_before_sigkill_is_named_and_saved_if_that_never_comes() {
    needs!("fuse");
    script(&format!(
        r#"{SERVER}
        ifs run --mount m --local 2 --kill-wait 8s --output server/out --checkpoint saved -- sh -c '
            ls out; touch out/late; ifs flush; touch "$T/ready"
            until [ -e "$T/paused" ]; do sleep 0.1; done; seq 99999 >out/late; touch "$T/ready"; exec sleep 600' 2>log &
        job=$!
        eventually rm ready; kill -STOP $server; touch paused; eventually rm ready
        kill -TERM $job
        eventually grep "not saved yet: $T/server/out/late" log
        eventually test -e saved/manifest.json
        kill -CONT $server; ends_with 143 $job
        cmp server/out/late <(seq 99999)
        "#
    ));
}

#[test]
fn a_cancelled_slurm_job_names_what_did_not_fit_and_the_next_one_saves_it() {
    needs!("root", "ip", "slurmctld", "slurmd", "sbatch", "munged");
    on_cluster(
        "slurm",
        r#"
        on_c1=(nsenter --target "$(cat /run/cluster/c1.server)" --net --uts --mount --wd="$T")
        "${on_c1[@]}" ifs daemon --mount "$T/server" --ram-size 64MiB & server=$!
        eventually "${on_c1[@]}" ifs status --mount "$T/server"
        submit() {
            printf '#!/bin/bash\nexec ifs run --mount m --ram ram --output server/out --checkpoint saved -- sh -c %q\n' "$1" |
                sbatch --parsable --nodelist=c1 --output=job.log "${@:2}"
        }
        trap 'cat job.log >&2' EXIT
        job=$(submit 'ls out; touch out/late; ifs flush; touch "$T/ready"
            until [ -e "$T/paused" ]; do sleep 0.1; done; seq 99999 >out/late; touch "$T/ready"; exec sleep 600')
        eventually rm ready; kill -STOP $server; touch paused; eventually rm ready
        scancel "$job"
        eventually grep '1 path not saved; the checkpoint has' job.log
        grep "not saved: $T/server/out/late" job.log
        eventually rmdir ram
        kill -CONT $server
        submit true --wait
        "${on_c1[@]}" cmp "$T/server/out/late" <(seq 99999)
        "#,
    );
}

#[test]
fn flush_shows_progress_on_a_terminal() {
    needs!("fuse", "script");
    script(&format!(
        r#"{SERVER}
        up --output server/out; touch m/out/file; ifs flush
        kill -STOP $server; head -c 3M /dev/urandom >m/out/file
        TERM=xterm script --quiet --flush --return --command 'stty cols 100; ifs flush' screen >/dev/null &
        eventually grep -a '0 B/3.00 MiB' screen
        kill -CONT $server; wait $!
        cmp m/out/file server/out/file; ifs down
        "#
    ));
}
