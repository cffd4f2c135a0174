//! A job's own `srun` and `mpirun` see the pool, and its tasks need no steps.

use crate::clusters::{on_edited_slurm, on_slurm, on_ssh};

/// `work` runs its standard input under `ifs run`, as an ordinary user's job in the folder `project`.
const WORK: &str = r#"
    mkdir -m 777 project bin; cp "$(command -v ifs)" bin/; PATH=$T/bin:$PATH; chmod 777 .
    for node in c1 c2 c3; do inside $node sh -c 'mkdir -p /run/cluster/fuse-$0; mount -t tmpfs tmpfs /run/cluster/fuse-$0
        mknod -m 666 /run/cluster/fuse-$0/fuse c 10 229; mount --bind /run/cluster/fuse-$0/fuse /dev/fuse' $node; done
    work() {
        { echo '#!/bin/bash'; cat "$ROOT/tests/e2e/prelude.sh" -; } >work; chmod 755 work
        printf '#!/bin/bash\nexec ifs run %s -- "$T/work"\n' "$1" |
            setpriv --reuid=1 --regid=1 --clear-groups sbatch --wait --nodes=3 --chdir="$T/project" --output="$T/job.log"
    }
"#;

#[test]
fn srun_runs_in_the_mount_and_opens_its_files_there() {
    on_slurm(&format!(
        r#"{WORK}
        work '' <<'END'
mkdir deep; cd deep
same "$(srun -n3 sh -c 'echo $IFS_NODE $PWD' | sort | xargs)" "c1 $PWD c2 $PWD c3 $PWD"
same "$(srun -N1 -n1 -D .. pwd) $(cd /usr; srun -N1 -n1 pwd)" "$IFS_MOUNT /usr"
for rank in 0 1 2; do echo "in $rank" >in-$rank; echo old >out-0$rank; done
sleep 0.1; srun -n3 -i in-%t --output out-%2t sh -c 'cat; echo error >&2'
srun -n3 --open-mode=append -o out-%2t -eerrors sh -c 'echo more; hostname >&2'
same "$(xargs <out-01) $(sort errors | xargs)" "in 1 error more c1 c2 c3"
srun -N1 -n2 -w c2 --overcommit -o by-%N printenv SLURM_PROCID
same "$(sort by-c2 | xargs)" "0 1"
printf '# ranks\n0 pwd\n1-2 echo %%t\n' >programs
same "$(srun -n3 --multi-prog programs | sort | xargs)" "$PWD 1 2"
same "$(ifs exec --node c3 -- srun --overlap -N1 -n1 -w c2 pwd)" "$PWD"
fails 'bcast cannot be used' srun --bcast true
END
        "#
    ));
}

#[test]
fn steps_and_tasks_see_an_overlay() {
    needs!("mpirun.openmpi");
    on_slurm(&format!(
        r#"{WORK}
        work '--overlay . --scratch work/' <<'END'
mkdir work; echo hello >work/note
read_note="echo \$(hostname) \$(cat $T/project/work/note)"
all="c1 hello c2 hello c3 hello"
same "$(cd /; srun -n3 sh -c "$read_note" | sort | xargs)" "$all"
same "$(mpirun.openmpi -n 3 --map-by node --bind-to none sh -c "$read_note" | sort | xargs)" "$all"
for launcher in daemon srun; do same "$(ifs exec --launcher $launcher --node c2 -- cat work/note)" hello; done
srun -N1 -n1 -w c3 -o result-%N cat work/note
END
        same "$(ls project) $(cat project/result-c3)" "result-c3 hello"
        "#
    ));
}

#[test]
fn mpirun_sees_an_overlay_without_slurm() {
    needs!("mpirun.openmpi");
    on_ssh(
        r#"
        mkdir project; printf 'c1\nc2\nc3\n' >hosts; cd project
        ifs run --hostfile ../hosts --overlay . --scratch note -- sh -ec 'echo hello >note
            mpirun.openmpi --allow-run-as-root --bind-to none -host c2,c3 -n 2 sh -c "echo \$(hostname) \$(cat note)" >said'
        same "$(sort said | xargs)" "c2 hello c3 hello"; absent note
        "#,
    );
}

#[test]
fn tasks_take_no_steps_and_have_their_nodes_variables() {
    on_edited_slurm(
        "$a MaxStepCount=6",
        r#"
        cat >work <<'END'
for _ in $(seq 10); do ifs exec --node c3 -- true; done
ifs exec --node c2 -- sh -c 'echo $SLURMD_NODENAME $SLURM_NODEID $SLURM_NTASKS ${SLURM_STEP_ID-none}'
IFS_LAUNCHER=srun ifs exec --node c2 -- printenv SLURM_STEP_ID
END
        batch --wait --ntasks=3 <<<'ifs run -- sh -e "$T/work" >said'
        same "$(xargs <said)" "c2 1 3 none 1"
        "#,
    );
}
