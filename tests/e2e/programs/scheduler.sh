#!/bin/bash
# Stands in for pbs_attach, blaunch, qrsh or flux, by the name that it is called by, on the hosts of cluster.sh.
# Each takes only what its manual lists, and notes in $T/launched where it has started something.
set -eu
die() { echo "${0##*/}: $*" >&2 && exit 1; }
run_on() {
    echo "${0##*/} $1" >>"$T/launched"
    exec nsenter --target "$(cat "/run/cluster/$1.server")" --net --uts --mount "${@:2}"
}

case ${0##*/} in
pbs_attach)
    # pbs_attach [-j JOB] [-s] COMMAND...: runs on the host itself, and adds its session to the job.
    job='' session=()
    while getopts j:s flag; do
        case $flag in
        j) job=$OPTARG ;;
        s) session=(setsid --wait) ;;
        *) exit 2 ;;
        esac
    done
    [[ $job == 7.server ]] || die "tm_attach: no matching job"
    echo "pbs_attach $(hostname)" >>"$HOME/launched"
    exec "${session[@]}" "${@:OPTIND}"
    ;;
blaunch)
    # blaunch HOST COMMAND...: like rsh, through a shell, and only on the job's hosts.
    [[ -n ${LSB_JOBID:-} ]] || die "must be run within a job"
    run_on "$1" sh -c "${*:2}"
    ;;
qrsh)
    # qrsh -inherit [-V] HOST COMMAND...: through a shell, and only where the job has a slot that is free.
    [[ $1 == -inherit && -n ${JOB_ID:-} ]] || die "this would submit a new job"
    [[ $2 == -V ]] && shift
    if [[ -n ${NO_CONTROL_SLAVES:-} || $2 == "$(hostname)" ]] || ! grep -q "^$2 " "$PE_HOSTFILE"; then
        die "executing task of job $JOB_ID failed: execution daemon on host \"$2\" didn't accept task"
    fi
    run_on "$2" sh -c "${*:3}"
    ;;
flux)
    # The instance has two brokers on c1. `flux exec` takes ranks, and uses no shell.
    hosts=(c1 c1 c2 c3)
    case "$*" in
    'getattr security.owner') echo "${FLUX_OWNER:-$UID}" ;;
    'hostlist --expand instance') echo "${hosts[*]}" ;;
    'exec --dir=/ --rank='*) run_on "${hosts[${3#*=}]}" "${@:4}" ;;
    *) die "unexpected: $*" ;;
    esac
    ;;
esac
