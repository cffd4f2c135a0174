#!/bin/bash
# cluster.sh slurm|ssh CMD...: runs CMD on the head of a cluster whose nodes c1, c2 and c3 run that service. Needs root.
# NODES sets another number of them. SLURM_EDIT is a sed script for slurm.conf; if it adds GPUs, those are made up.
#
# The cluster exists only inside namespaces that end with CMD. Its network has no way out. Each node has its own
# name, address, mount table and $T/local; all other files are shared, as on a global file system.
set -euo pipefail
if [[ $$ -ne 1 ]]; then
    exec unshare --pid --kill-child --mount-proc --net --uts "$0" "$@"
fi
service=$1
mapfile -t nodes < <(seq -f c%g "${NODES:-3}")
etc=/run/cluster
# This mount table began as a copy, with the pools of other tests in it.
umount --all --lazy --no-canonicalize --types fuse.ifs
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir -p $etc/{state,spool-c{1..3}} /run/{munge,sshd} "$T/local"

hostname head
printf '127.0.0.1 localhost\n10.99.0.100 head\n' >$etc/hosts
echo 'nameserver 127.0.0.1' >$etc/resolv.conf
ip link set lo up
ip link add switch up type bridge
ip address add 10.99.0.100/24 dev switch
for node in "${nodes[@]}"; do
    echo "10.99.0.${node#c} $node" >>$etc/hosts
    ip netns add "$node"
    ip link add "$node" master switch up type veth peer name eth0 netns "$node"
    printf 'link set lo up\nlink set eth0 up\naddress add 10.99.0.%s/24 dev eth0\n' "${node#c}" | ip -n "$node" -batch -
done
for file in hosts resolv.conf; do mount --bind $etc/$file /etc/$file; done

case $service in
slurm)
    export SLURM_CONF=$etc/slurm.conf
    cat >"$SLURM_CONF" <<END
ClusterName=ifs
SlurmctldHost=head
NodeName=c[1-${#nodes[@]}] CPUs=2 RealMemory=1000
PartitionName=main Nodes=c[1-${#nodes[@]}] Default=YES
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ProctrackType=proctrack/linuxproc
KillWait=20
MailProg=/bin/true
StateSaveLocation=$etc/state
SlurmdSpoolDir=$etc/spool-%n
SlurmdPidFile=$etc/%n.pid
END
    sed -i -e "${SLURM_EDIT:-}" "$SLURM_CONF"
    if grep -q ^GresTypes "$SLURM_CONF"; then echo 'Name=gpu File=/dev/tty[1-3]' >$etc/gres.conf; fi
    mungekey --create --keyfile $etc/munge.key
    munged --force --key-file $etc/munge.key --log-file $etc/munge.log --seed-file $etc/munge.seed
    slurmctld -D >$etc/head.log 2>&1 &
    server=(slurmd -D)
    ready() { [[ $(sinfo --noheader --nodes "$1" --format %t) == idle ]]; }
    ;;
ssh)
    ssh-keygen -q -t ed25519 -N '' -f $etc/key
    echo "* $(cat $etc/key.pub)" >$etc/known
    export IFS_SSH="ssh -F none -i $etc/key -o UserKnownHostsFile=$etc/known"
    server=(/usr/sbin/sshd -D -e -f /dev/null -h "$etc/key" -o "AuthorizedKeysFile=$etc/key.pub")
    server+=(-o "SetEnv=HOME=$T TMPDIR=$T")
    ready() { $IFS_SSH -n -o BatchMode=yes "$1" true; }
    ;;
esac

for node in "${nodes[@]}"; do
    # shellcheck disable=SC2016 # The node's shell expands these.
    nsenter --net="/run/netns/$node" unshare --uts --mount \
        sh -ec 'hostname "$0"; mount -t tmpfs tmpfs "$T/local"; exec "$@"' \
        "$node" "${server[@]}" >"$etc/$node.log" 2>&1 &
    echo $! >"$etc/$node.server"
done
for node in "${nodes[@]}"; do
    until ready "$node" 2>/dev/null; do
        ((SECONDS < 90)) || { tail $etc/*.log >&2 && exit 1; }
        sleep 0.2
    done
done
"${@:2}"
