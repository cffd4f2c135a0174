//! Launching over real Slurm and real ssh, on the hosts of `cluster.sh`.

use crate::docs::blocks;
use crate::harness::{on_cluster, on_edited_cluster};

/// What every launcher must do. It runs under `ifs run`.
const WORKFLOW: &str = r#"
    { echo '#!/bin/bash'; cat "$ROOT/tests/e2e/prelude.sh"; cat <<'END'
    same "$(ifs status --names | sort | xargs) $(hostname)" "c1 c2 c3 c1"
    mkdir deep; cd deep
    same "$(echo in | WORD=$'a\nb' on c2 'echo "$(hostname) $PWD $(cat) $WORD $0"' $'\'"$x\n;')" \
        "c2 $IFS_MOUNT/deep in "$'a\nb \'"$x\n;'
    head -c 3M /dev/urandom >"$T/noise"
    ifs exec --node c3 -- tee file <"$T/noise" | cmp - "$T/noise"
    cmp file "$T/noise"
    TMPDIR=$T/local/made on c2 'mktemp >/dev/null; mode=$(stat -c %a "$TMPDIR"); test $mode = 700'
    same "$(TMPDIR=/proc/none TMP=/proc/none TEMP=own on c2 'echo $TMPDIR $TMP $TEMP')" "/tmp /tmp own"
    exits 42 on c2 'echo oops >&2; exit 42'; says oops
    exits 137 on c2 'kill -KILL $$'
    for signal in TERM USR1 KILL; do
        ifs exec --node c2 -- bash -c 'trap "exit 5" TERM USR1; echo $$ >pid; while :; do sleep 0.1; done' &
        eventually test -s pid
        kill -$signal $!
        if [[ $signal == KILL ]]; then eventually ended "$(cat pid)"; else ends_with 5 $!; fi
        rm pid
    done
    touch "$T/passed"
END
    } >workflow.sh
    chmod +x workflow.sh
"#;

const MOUNTS: &str = r#"
    some_mount() { grep ' fuse.ifs ' $(sed 's|.*|/proc/&/mounts|' /run/cluster/*.server); }
    no_mounts() { is_false some_mount; }
    inside() { nsenter --target "$(cat "/run/cluster/$1.server")" --net --uts --mount env -C "$PWD" "${@:2}"; }
"#;

pub fn on_slurm(script: &str) {
    on_edited_slurm("", script);
}

/// `edit` is a sed script for `slurm.conf`.
pub fn on_edited_slurm(edit: &str, script: &str) {
    needs!("root", "ip", "slurmctld", "slurmd", "sbatch", "munged");
    let batch = r#"
        batch() { { echo '#!/bin/bash'; cat; } | sbatch --parsable --nodes=3 --output=job.log "$@"; }
        trap 'cat job.log >&2 || true' EXIT
    "#;
    on_edited_cluster("slurm", edit, &format!("{MOUNTS}{WORKFLOW}{batch}{script}"));
}

pub fn on_ssh(script: &str) {
    needs!("root", "ip", "sshd", "ssh");
    on_cluster("ssh", &format!("{MOUNTS}{WORKFLOW}{script}"));
}

#[test]
fn slurm_needs_no_flag() {
    on_slurm(
        r#"
        batch --wait <<<'ifs run -- ./workflow.sh'
        rm passed; no_mounts
        batch --wait <<<'set -e; cd "$(ifs up)"; srun sh -c "hostname >>hosts"; sort hosts >"$T/hosts"; cd /; ifs down'
        same "$(xargs <hosts)" "c1 c2 c3"
        no_mounts
        eventually is_false compgen -G '.ifs-pool-*'
        "#,
    );
}

#[test]
fn slurm_from_a_login_node() {
    on_slurm(
        r#"
        salloc --nodes=3 ifs run --output out -- sh -c 'hostname >out/host'
        same "$(cat out/host)" c1
        salloc --nodes=2 sh -ec 'srun -N1 -n1 -w c1 --overlap ifs down --mount "$(ifs up)"; timeout 30 ifs status || test $? = 1'
        same "$(salloc --nodes=2 sh -ec 'ifs up >&2; ifs status --names | sort; ifs down' | xargs)" "c1 c2"
        no_mounts
        "#,
    );
}

#[test]
fn scancel_saves_and_leaves_no_mount() {
    on_slurm(
        r#"
        for how in '' exec; do
            job=$(batch --time=20 <<<"$how ifs run --checkpoint saved --output out -- sh -c '
                echo round >>state; cp state out/; touch \"\$T/ready\"; exec sleep 600'")
            eventually rm ready
            scancel "$job"
            left_the_queue() { [[ -z $(squeue --noheader) ]]; }
            eventually left_the_queue
            no_mounts
        done
        same "$(xargs <out/state)" "round round"
        is_false compgen -G '.ifs-pool-*'
        "#,
    );
}

#[test]
fn a_slurm_node_that_fails_is_named() {
    on_slurm(
        r#"
        srun --nodelist=c2 touch local/ram
        exits 1 batch --wait <<<'ifs run --ram local/ram -- true'
        grep '^ifs: c2: .*local/ram' job.log
        no_mounts
        cp "$(command -v ifs)" tool; srun --nodelist=c1,c2 cp tool local/ifs
        exits 1 batch --wait <<<'local/ifs run -- true'
        grep '^ifs: c3: .*No such file' job.log
        no_mounts
        "#,
    );
}

#[test]
fn the_batch_scripts_in_the_docs_run() {
    let mut scripts =
        ["../README.md", "tutorial.md", "how-to.md", "in-place.md", "launching.md", "sites.md"].map(blocks).concat();
    scripts.retain(|block| block.contains("#SBATCH"));
    assert!(!scripts.is_empty());
    scripts.dedup();
    let submit = |script| format!("sbatch --wait --nodes=3 --output=job.log <<'END'\n{script}END\nrm results/done\n");
    let prepare = r#"
        mkdir -p data my-project ~/envs/bio results tools; ln -s ../results my-project/; PATH=$T/tools:$PATH
        printf '#!/bin/sh\nls data && touch results/done\n' >workflow.sh
        printf '#!/bin/sh\ntest "$(stat -f -c %%t .)" = 65735546 && touch results/done\n' >tools/snakemake
        cp tools/snakemake tools/analyse
        chmod +x tools/*
    "#;
    on_slurm(&format!("{prepare}\n{}", scripts.iter().map(submit).collect::<String>()));
}

#[test]
fn ssh_launches_from_a_pbs_node_file() {
    let documented = blocks("launching.md").into_iter().find(|block| block.contains("--hostfile")).unwrap();
    on_ssh(&format!(
        r#"
        printf 'c1\nc1\nroot@c2\nc2\r\nc3 slots=2\n' >nodes
        PBS_NODEFILE=nodes
        {documented}
        test -e passed; no_mounts
        "#
    ));
}

#[test]
fn ssh_failures_are_named_and_a_killed_run_leaves_no_mount() {
    on_ssh(
        r#"
        printf 'c1\nc2\nhead\n' >nodes
        refuses 1 '^ifs: head: .*Connection refused' run --hostfile nodes -- true
        eventually no_mounts
        printf 'c1\nc2\nc3\n' >nodes
        ifs run --mount m --hostfile nodes --interface eth0 -- sh -c 'echo $$ >"$T/pid"; exec sleep 600' &
        eventually test -s pid
        some_mount
        kill -KILL $!
        eventually no_mounts
        eventually ended "$(cat pid)"
        "#,
    );
}

#[test]
fn exec_reaches_daemons_started_by_hand_over_ssh() {
    on_ssh(
        r#"
        for node in c1 c2; do
            nsenter --target "$(cat /run/cluster/$node.server)" --net --uts --mount \
                ifs daemon --pool "$T/pool" --mount "$T/at-$node" --name "not-$node" --expect 3 &
        done
        ifs daemon --pool pool --mount m --expect 3 &
        eventually mounted "$M"; cd m
        eventually ifs exec --node not-c2 -- true
        same "$(ifs exec --node not-c2 -- sh -c 'echo "$(hostname) $PWD $0"' "$M/file")" "c2 $T/at-c2 $T/at-c2/file"
        ifs down
        "#,
    );
}
