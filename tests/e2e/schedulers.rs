//! Jobs of PBS, LSF, Grid Engine and Flux, whose programs `programs/scheduler.sh` stands in for.

use crate::clusters::on_ssh;

/// `in_job VARIABLE=VALUE... CMD...` runs on `c1`, as a job's script does.
fn with_mock(program: &str, script: &str) {
    on_ssh(&format!(
        r#"
        mkdir -p site/bin; ln -s "$ROOT/tests/e2e/programs/scheduler.sh" site/bin/{program}
        in_job() {{ inside c1 env "$@"; }}
        launched() {{ sort -u launched | xargs; rm launched passed; }}
        {script}
        no_mounts
        "#
    ));
}

#[test]
fn pbs() {
    with_mock(
        "pbs_attach",
        r#"
        printf '\xef\xbb\xbfc1\r\nc1\r\n\r\n c2 \r\nc3\r\nc2\r\n' >nodes
        echo "PBS_EXEC=$T/site" >pbs.conf
        export PBS_JOBID=7.server PBS_NODEFILE=$T/nodes PBS_CONF_FILE=$T/pbs.conf
        in_job ifs run -- ./workflow.sh
        same "$(launched)" "pbs_attach c1 pbs_attach c2 pbs_attach c3"
        grep '^ok    start: .*\[c1, c2, c3\]' <<<"$(in_job ifs doctor)"
        # Torque has no pbs_attach.
        same "$(in_job PBS_CONF_FILE=/dev/null ifs run -- ifs status --names | sort | xargs)" "c1 c2 c3"
        refuses 1 '^ifs: c[23]: .*allow ssh.*--local 1' in_job IFS_SSH=false ifs run -- true
        refuses 1 '--hostfile.*PBS_NODEFILE.*No such file' in_job PBS_NODEFILE=missing ifs run -- true
        same "$(in_job IFS_SSH=false ifs run --local 1 -- ifs status --names)" n0
        "#,
    );
}

#[test]
fn lsf() {
    with_mock(
        "blaunch",
        r#"
        export LSB_JOBID=7 LSF_BINDIR=$T/site/bin IFS_SSH=false
        in_job LSB_MCPU_HOSTS='c1 4 c2 4 c3 2 ' ifs run -- ./workflow.sh
        same "$(launched)" "blaunch c2 blaunch c3"
        # The program's path passes through a shell.
        mkdir 'odd $(dir)'; cp "$(command -v ifs)" 'odd $(dir)/'
        printf 'c1\nc1\nc3\n' >hosts
        same "$(in_job LSB_DJOB_HOSTFILE=hosts './odd $(dir)/ifs' run -- ifs status --names | sort | xargs)" "c1 c3"
        refuses 1 'not a host name' in_job LSB_MCPU_HOSTS='c1 4 -n 4' ifs run -- true
        "#,
    );
}

#[test]
fn grid_engine() {
    with_mock(
        "qrsh",
        r#"
        for node in c1 c2 c3; do echo "$node 1 all.q@$node UNDEFINED"; done >hosts
        export JOB_ID=7 PE_HOSTFILE=$T/hosts SGE_BINARY_PATH=$T/site/bin
        in_job IFS_SSH=false ifs run -- ./workflow.sh
        same "$(launched)" "qrsh c2 qrsh c3"
        refuses 1 "didn't accept task.*control_slaves.*--hostfile" in_job NO_CONTROL_SLAVES=1 ifs run -- true
        same "$(in_job NO_CONTROL_SLAVES=1 ifs run --hostfile hosts -- ifs status --names | sort | xargs)" "c1 c2 c3"
        "#,
    );
}

#[test]
fn flux() {
    with_mock(
        "flux",
        r#"
        export FLUX_URI=local:///instance PATH=$T/site/bin:$PATH IFS_SSH=false
        in_job ifs run -- ./workflow.sh
        same "$(launched)" "flux c1 flux c2 flux c3"
        # Neither a job within the instance nor a user of the system's instance owns its nodes.
        for where in 'FLUX_JOB_ID=f7 FLUX_JOB_SIZE=1' FLUX_OWNER=4242; do
            same "$(in_job $where ifs run -- ifs status --names)" n0
        done
        refuses 2 '`flux run` has started ifs several times' in_job FLUX_JOB_ID=f7 FLUX_JOB_SIZE=3 ifs run -- true
        "#,
    );
}
