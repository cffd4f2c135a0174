// A SPANK plugin that gives every task a mount table of its own, as sites do for a private /tmp.
#define _GNU_SOURCE
#include <sched.h>
#include <stddef.h>
#include <sys/mount.h>

const char plugin_name[] = "step_mounts";
const char plugin_type[] = "spank";
const unsigned plugin_version = SLURM_VERSION;

int slurm_spank_task_init_privileged(void *spank, int count, char **options) {
    if (unshare(CLONE_NEWNS)) return -1;
    return mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL);
}
