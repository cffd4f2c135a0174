//! A job that is told to end cleans up on a live mount on every node, and is then saved in the time that is left.

use crate::harness::{ROOT, Sandbox, on_cluster, script};

/// `./task NAME` leaves `out/NAME.partial` until a signal comes, and then takes a while to replace it.
const TASK: &str = r#"
    cat >task <<'END'
#!/bin/bash
cd /
trap 'echo signal >>"$T/$1.signals"; signalled=1' HUP INT TERM
echo half >"$IFS_MOUNT/out/$1.partial"; touch "$T/$1.ready"
until [[ $signalled ]]; do sleep 0.1; done
sleep 3 && rm "$IFS_MOUNT/out/$1.partial" && echo state >"$IFS_MOUNT/out/$1"
END
    chmod +x task
    ready() { for name; do eventually rm "$name.ready"; done; }
    cleaned_up() {
        same "$(ls out | xargs)" "$*"
        for name; do same "$(cat "$name.signals")" signal; rm "$name.signals" "out/$name"; done
    }
"#;

#[test]
fn a_signal_reaches_every_descendant_once() {
    needs!("fuse", "setsid");
    script(&format!(
        r#"{TASK}
        set -m
        for target in '' -; do
            ifs run --mount m --local 2 --output out -- sh -c '
                (setsid "$T/task" orphan &); env -u IFS_RUN_ID "$T/task" plain & ifs exec --node n1 -- "$T/task" remote' &
            ready orphan plain remote
            kill -TERM -- $target$!; ends_with 143 $!
            cleaned_up orphan plain remote
        done
        "#
    ));
}

#[test]
fn what_ignores_the_signal_is_killed_in_time_to_save() {
    needs!("fuse");
    script(
        r#"
        for then in wait 'trap - TERM; wait'; do
            ifs run --mount m --kill-wait 4s --output out -- sh -c '
                trap "" TERM; sleep 600 & echo $! >out/pid; cp out/pid "$T/ready"; '"$then" &
            eventually rm ready
            kill -TERM $!
            if [[ $then == wait ]]; then ends_with 137 $!; else ends_with 143 $!; fi
            ended "$(cat out/pid)"; rm out/pid
        done
        "#,
    );
}

#[test]
fn a_signal_reaches_tasks_over_ssh() {
    needs!("root", "ip", "sshd", "ssh");
    on_cluster(
        "ssh",
        &format!(
            r#"{TASK}
            printf 'c1\nc2\n' >nodes
            ifs run --mount m --hostfile nodes --output out -- sh -c '
                exec >/dev/null 2>&1; setsid "$T/task" first & ifs exec --node c2 -- sh -c "setsid $T/task second; true"' &
            ready first second
            kill -TERM $!; ends_with 143 $!
            cleaned_up first second
            "#
        ),
    );
}

#[test]
fn scancel_lets_tasks_on_every_node_clean_up() {
    needs!("root", "ip", "slurmctld", "slurmd", "sbatch", "munged");
    on_cluster(
        "slurm",
        &format!(
            r#"{TASK}
            trap 'cat job.log >&2' EXIT
            left_the_queue() {{ [[ -z $(squeue --noheader) ]]; }}
            for start in 'exec ifs run --output out --' 'IFS_MOUNT=$(ifs up --output out)'; do
                job=$(printf '#!/bin/bash\n%s "$T/task" first\n' "$start" | sbatch --parsable --nodes=3 --output=job.log)
                ready first
                scancel "$job"; eventually left_the_queue
                cleaned_up first
                is_false grep ' fuse.ifs ' $(sed 's|.*|/proc/&/mounts|' /run/cluster/*.server)
            done
            "#
        ),
    );
}

/// The job that ifs is for. GNU make removes the file that it was making when the signal came.
const MONTAGE: &str = r#"
    mkdir -p bin data/raw data/headers plain/results; cp "$(command -v ifs)" bin/; chmod 1777 "$T"
    (cd data; awk -v side=2 -v pixels=150 -f "$ROOT/examples/montage/sky.awk" | sh -e; mImgtbl raw raw.tbl; mMakeHdr raw.tbl grid.hdr)
    cat >Makefile <<'END'
.RECIPEPREFIX = >
results/mosaic.fits: $(foreach tile,0 1 2 3,results/tiles/$(tile).fits)
> mImgtbl results/tiles tiles.tbl
> mAdd -p results/tiles tiles.tbl data/grid.hdr $@
results/tiles/%.fits: data/raw/000%.fits
> mkdir -p results/tiles; echo $* >>$(LEDGER)
> if [ $* = 2 ] && [ -e $(T)/pause ]; then head -c 5000 $< >$@; ifs flush; touch $(T)/halfway; sleep 600; fi
> $(if $(IFS_MOUNT),ifs exec --node c$$(($* + 1)) --) mProjectPP $< $@ data/grid.hdr
END
    (cd plain; ln -s ../data data; make -f ../Makefile LEDGER=/dev/null)

    cat >job.sh <<'END'
#!/bin/bash
exec "$T/bin/ifs" run --input data --output results --checkpoint saved -- make -f "$T/Makefile" LEDGER="$T/ledger"
END
    submit() { setpriv --reuid=65534 --regid=65534 --clear-groups sbatch --parsable --nodes=4 --output=job.log "$@" job.sh; }
    trap 'cat job.log >&2' EXIT
    touch pause; job=$(submit); eventually test -e halfway
    scancel "$job"
    left_the_queue() { [[ -z $(squeue --noheader) ]]; }
    eventually left_the_queue
    same "$(cd results/tiles; echo ?.fits)" "0.fits 1.fits"
    tail -n 1 job.log | grep 'saved .* and checkpoint generation'
    rm pause; submit --wait
    grep 'resumed from the checkpoint.*, saved .*s ago' job.log
    same "$(xargs <ledger)" "0 1 2 2 3"
    same "$(stat -c %u results/mosaic.fits)" 65534
    diff -r plain/results results
"#;

#[test]
fn an_ordinary_user_cancels_montage_halfway_and_submits_it_again() {
    needs!("root", "ip", "slurmctld", "slurmd", "sbatch", "munged", "make", "mProjectPP");
    // Every node inherits a FUSE device that all users can open.
    let open_device = r#"mkdir dev; mount -t tmpfs tmpfs dev; mknod -m 666 dev/fuse c 10 229
        mount --bind dev/fuse /dev/fuse; NODES=4 exec "$@""#;
    let cluster = format!("{ROOT}/tests/e2e/cluster.sh");
    Sandbox::new().run(&["unshare", "--mount", "sh", "-ec", open_device, "sh", &cluster, "slurm"], MONTAGE);
}
