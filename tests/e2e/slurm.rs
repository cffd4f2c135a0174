//! The ways in which jobs are submitted to Slurm, and sites set it up.

use crate::clusters::{on_edited_slurm, on_slurm};

const SHARED_NODES: &str = "$a SelectType=select/cons_tres\n$a SelectTypeParameters=CR_Core";

/// `daemons PATTERN` prints the matching variable or line of status of each daemon, sorted and on one line.
const DAEMONS: &str = r#"
    cat >daemons <<'END'
#!/bin/bash
for pid in $(pgrep -f '^[^ ]*ifs internal node'); do
    { tr '\0' '\n' <"/proc/$pid/environ"; cat "/proc/$pid/status"; } | sed -n "s/^$1[=:]\s*//p"
done | sort | xargs
END
    chmod +x daemons
"#;

#[test]
fn the_daemons_have_all_of_the_jobs_cores() {
    needs!("pgrep");
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return;
    }
    on_edited_slurm(
        &format!(
            "s/CPUs=2/& Sockets=1 CoresPerSocket=2 ThreadsPerCore=1/\n$a TaskPlugin=task/affinity\n{SHARED_NODES}"
        ),
        &format!(
            r#"{DAEMONS}
            for how in --ntasks-per-core=1 --threads-per-core=1 --hint=nomultithread '-c1 --export=ALL,SRUN_CPUS_PER_TASK=1' \
                --export=ALL,SLURM_EXACT=1,SLURM_CPU_BIND=cores; do
                batch --wait --nodes=2 --ntasks-per-node=2 $how <<<'
                    grep -oP "Cpus_allowed_list:\s*\K.*" /proc/self/status >job
                    ifs run -- "$T/daemons" Cpus_allowed_list >cores'
                same "$how: $(cat cores)" "$how: $(cat job job | xargs)"
                grep '[-,]' job
            done
            "#
        ),
    );
}

#[test]
fn the_daemons_have_all_of_the_jobs_gpus() {
    needs!("pgrep");
    on_edited_slurm(
        &format!("s/CPUs=2/CPUs=4 Gres=gpu:3/\n$a GresTypes=gpu\n{SHARED_NODES}"),
        &format!(
            r#"{DAEMONS}
            count() {{ tr ' ,' '\n' <gpus | grep -c .; }}
            for how in '4 --gres=gpu:2' '5 --gpus=5' '4 -n4 --gpus-per-task=1' '4 -n4 --ntasks-per-gpu=1' \
                '4 --gpus=4 --ntasks-per-gpu=1' '6 --exclusive --gres=gpu:1' '4 --gpus=4 --cpus-per-gpu=1'; do
                batch --wait --nodes=2 ${{how#* }} <<<'ifs run -- "$T/daemons" CUDA_VISIBLE_DEVICES >gpus'
                same "$(count) ${{how#* }}" "$how"
            done
            salloc --nodes=2 --gpus=6 ifs run -- printenv CUDA_VISIBLE_DEVICES >gpus
            same "$(count)" 3
            "#
        ),
    );
}

#[test]
fn a_heterogeneous_job_has_one_pool_with_each_components_memory() {
    on_edited_slurm(
        "s/batch_sched_delay=0/&,bf_interval=1/",
        r#"
        printf '#!/bin/sh\nifs run -- ifs status --json >status\n' >job
        job=$(sbatch --parsable --output=job.log --nodes=1 --mem=400 : --nodes=2 --mem=800 job)
        eventually grep 'mounted at' job.log
        eventually test -s status
        same "$(grep -oP '"ram": *\{[^}]*"size_bytes": *\K\d+' status | awk '{ printf "%.0f\n", $1 / 2^20 }' | sort | xargs)" "100 200 200"
        "#,
    );
}

#[test]
fn from_a_login_node_the_jobs_variables_describe_the_nodes() {
    on_slurm(
        r#"
        # The command's own srun has the job's shape, and not that of the step that carries the command.
        same "$(salloc --nodes=3 --ntasks-per-node=2 ifs run -- srun --chdir=/ hostname | sort | xargs)" "c1 c1 c2 c2 c3 c3"
        same "$(salloc --nodes=2 ifs run -- srun --chdir=/ hostname | sort | xargs)" "c1 c2"
        # The job's memory is no limit on the login node.
        salloc --nodes=1 --mem=100 ifs run --local 1 --ram-size 200MiB -- true
        fails 'c[123]: --ram-size 200.0 MiB is more than the job.s 100.0 MiB' salloc --mem=100 ifs run --ram-size 200MiB -- true
        # Nor do the nodes have its TMPDIR.
        mkdir private; for node in c1 c2; do inside $node mount -t tmpfs -o ro tmpfs private; done
        mkdir private/tmp; mount -t tmpfs -o ro tmpfs /ifs 2>/dev/null || true
        for node in c1 c2; do inside $node sh -c '! test -e /ifs || mount -t tmpfs -o ro tmpfs /ifs'; done
        for count in 1 2; do TMPDIR=$T/private/tmp salloc --nodes=$count ifs run -- touch file; done
        "#,
    );
}

#[test]
fn an_array_task_goes_by_its_own_time_limit() {
    on_slurm(
        r#"
        # The last task has the id of the whole array. Its 50 minutes are shown as 3 seconds, after its sibling's time.
        mkdir bin
        printf '#!/bin/sh\n%s "$@" | sed -E "s/(^| )(49|50):..$/\\10:03/" | awk "/0:03$/ { own = \\$0; next } 1; END { print own }"\n' \
            "$(command -v squeue)" >bin/squeue
        chmod +x bin/squeue
        batch --nodes=1 --array=0-1 --time=600 <<'END'
if [[ $SLURM_JOB_ID != "$SLURM_ARRAY_JOB_ID" ]]; then exec sleep 600; fi
scontrol update JobId=${SLURM_ARRAY_JOB_ID}_1 TimeLimit=50
PATH=$T/bin:$PATH SQUEUE_STATES=running,pending exec ifs run --checkpoint saved -- sh -c 'ifs status --names >"$T/names"; exec sleep 600'
END
        eventually test -e saved/manifest.json
        eventually test -s names
        same "$(wc -l <names)" 1
        "#,
    );
}

#[test]
fn a_job_with_no_kill_outlives_a_node_and_one_without_is_told() {
    on_slurm(
        r#"
        batch --wait <<<'ifs run --replicas 2 -- true'
        grep '^ifs: .*--no-kill' job.log
        batch --wait <<'END' &
#SBATCH --no-kill
set -e
ifs run --replicas 2 --output out -- sh -ec '
    ifs exec --node c3 -- sh -c "echo kept >file; sync file"
    touch "$T/ready"; until [ -e "$T/failed" ]; do sleep 0.1; done
    cp file out/'
ifs run -- ifs status --names >names
END
        eventually test -e ready
        kill -KILL $(ip netns pids c3)
        scontrol update NodeName=c3 State=down Reason=test
        touch failed
        wait $!
        same "$(cat out/file) $(sort names | xargs)" "kept c1 c2"
        is_false grep -e --no-kill job.log
        "#,
    );
}

#[test]
fn srun_may_start_ifs_once_and_not_several_times() {
    on_slurm(
        r#"
        exits 2 timeout 60 srun --nodes=2 ifs run -- true
        says '`srun` has started ifs several times; .* leave it out'
        no_mounts
        same "$(srun --nodes=2 ifs run --local 1 -- hostname | sort | xargs)" "c1 c2"
        batch --wait <<<'srun --nodes=1 --ntasks=1 ifs run -- ifs status --names >names'
        same "$(sort names | xargs)" "c1 c2 c3"
        # As in the shell of `srun --pty`, only the first task calls ifs.
        same "$(srun --nodes=2 bash -c '[[ $SLURM_PROCID == 0 ]] || exit 0; ifs run -- ifs status --names; exit' | sort | xargs)" "c1 c2"
        "#,
    );
}

#[test]
fn steps_with_mount_tables_of_their_own() {
    needs!("cc", "userns");
    on_slurm(
        r#"
        IFS=. read -r year month patch < <(srun --version | cut -d' ' -f2)
        cc -shared -fPIC -DSLURM_VERSION=$((year << 16 | 10#$month << 8 | patch)) -o plugin.so "$ROOT/tests/e2e/programs/step_mounts.c"
        echo "required $T/plugin.so" >/run/cluster/plugstack.conf
        work='ifs exec --node c2 -- sh -c "hostname >>out/hosts"; hostname >>out/hosts'
        batch --wait <<<"ifs run --output out -- sh -ec '$work'"
        salloc --nodes=2 ifs run --output out -- sh -ec "$work"
        same "$(xargs <out/hosts)" "c2 c1 c2 c1"
        fails 'mount table of its own.*use `ifs run`' salloc --nodes=2 ifs up
        grep '^warn  mount tables' <<<"$(salloc --nodes=2 ifs doctor)"
        "#,
    );
}

#[test]
fn signals_to_the_pools_own_srun_leave_the_pool_running() {
    needs!("pgrep");
    on_slurm(
        r#"
        job=$(batch <<<'exec ifs run --checkpoint saved -- sh -c "echo kept >state; touch \"\$T/ready\"; exec sleep 600"')
        eventually test -e ready
        srun=$(pgrep --oldest -f '^srun .*--job-name=ifs')
        for signal in TERM HUP QUIT; do kill -$signal "$srun"; done
        # These steps queue behind the kill that srun would ask for.
        for _ in 1 2 3; do srun --jobid="$job" --overlap --nodes=3 true; done
        same "$(srun --jobid="$job" --overlap --nodes=1 --nodelist=c1 ifs status --names | sort | xargs)" "c1 c2 c3"
        scancel "$job"
        eventually test -e saved/manifest.json
        eventually no_mounts
        "#,
    );
}

#[test]
fn a_killed_job_leaves_no_store_and_its_mounts_are_cleared() {
    needs!("pgrep");
    on_slurm(
        r#"
        used_kib() { df --output=used /dev/shm | tail -n 1; }
        is_freed() { (($(used_kib) < 1024)); }
        has_left() { [[ -z $(squeue --noheader) ]]; }
        start() {
            job=$(batch <<<'ifs run -- sh -c "head -c 8M /dev/urandom >file; touch \"\$T/ready\"; exec sleep 600"')
            eventually rm ready
            (($(used_kib) >= 8192))
        }
        for node in c1 c2 c3; do inside $node sh -c '! test -e /ifs || mount -t tmpfs -o ro tmpfs /ifs'; done
        start
        kill -KILL $(pgrep -f '^[^ ]*ifs internal node')
        eventually no_mounts; eventually is_freed
        scancel "$job"; eventually has_left

        # With nothing of the job left to do it, the next one clears the mounts.
        start
        everything=$(pgrep -f '^[^ ]*ifs (run|internal)')
        kill -STOP $everything; kill -KILL $everything
        scancel "$job"; eventually has_left; eventually is_freed
        some_mount
        batch --wait <<<'ifs run -- true'
        no_mounts
        "#,
    );
}

#[test]
fn doctor_checks_every_node_of_the_job() {
    on_slurm(
        r#"
        said=$(salloc --nodes=3 ifs doctor)
        says '^ok    /dev/fuse: can be opened \[c1, c2, c3\]$'; says '^ok    network: '; says '^warn  node failure'
        inside c2 sh -c 'mount -t tmpfs -o nodev tmpfs local; mknod local/fuse c 10 229; mount --bind local/fuse /dev/fuse'
        exits 1 batch --wait <<<'ifs doctor --json >json; ifs doctor'
        said=$(cat job.log)
        says '^FAIL  /dev/fuse: Permission denied.* \[c2\]$'; says 'chmod 666 /dev/fuse'; says '^ok    /dev/fuse: .*\[c1, c3\]$'
        grep '"ok":false' json | grep '"nodes":\["c2"\]'
        salloc --nodes=3 ifs doctor --local
        same "$(srun --nodelist=c1,c3 ifs doctor | grep -c '^ok    kernel')" 2
        is_false compgen -G '.ifs-pool-*'
        "#,
    );
}

#[test]
fn idle_nodes_go_back_to_slurm_and_one_with_a_step_stays() {
    on_slurm(
        r#"
        cat >work <<'END'
ifs exec --node c2 -- sh -c 'seq 9999 >c2'; ifs exec --node c3 -- sh -c 'seq 9999 >c3'
srun --overlap --nodes=1 --ntasks=1 --nodelist=c2 sh -c 'touch $T/stepping; until [ -e $T/go ]; do sleep 0.1; done' && touch out/stepped
until [ -e $T/end ]; do sleep 0.1; done
cat c2 c3 | wc -l >out/lines
END
        job=$(batch --output=log <<<"ifs run --release-idle 3s --report $T/page.html --output out -- sh -e $T/work")
        holds() { [[ $(squeue --noheader --jobs "$job" --format=%N) == "$1" ]]; }
        eventually test -e stepping; eventually holds 'c[1-2]'
        touch go end; eventually holds ''
        same "$(<out/lines) $(ls out | xargs)" "19998 lines stepped"
        grep 'released c3' log; grep 'on 3 nodes' page.html >/dev/null; absent slurm_job_"$job"_resize.sh
        "#,
    );
}

#[test]
fn a_job_that_may_not_shrink_says_so_once_and_keeps_its_pool() {
    on_edited_slurm(
        "s/^SchedulerParameters=/&disable_job_shrink,/",
        r#"
        work='until grep -q shrunk $T/log; do sleep 0.1; done; sleep 3; ifs status --names >$T/nodes'
        batch --wait --output=log <<<"ifs run --release-idle 1s -- sh -c '$work'"
        same "$(grep -c 'cannot be shrunk' log) $(sort nodes | xargs)" "1 c1 c2 c3"
        "#,
    );
}
