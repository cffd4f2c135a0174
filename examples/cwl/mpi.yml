runner: ifs-mpirun
extra_flags: ["--mpirun=mpirun --oversubscribe --bind-to none", "--"]
env_pass: [IFS_MOUNT]
env_pass_regex: ["SLURM_.*", "OMPI_.*", "PRTE_.*"]
# MPI keeps sockets and shared memory there, which belong on each node's own disk.
env_set: {TMPDIR: /tmp}
