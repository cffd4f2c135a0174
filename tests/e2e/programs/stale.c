// For LD_PRELOAD: the pool folder is on NFS, and another host changes it. Of every three opens of the contacts or the
// key, one gives ESTALE and one a descriptor whose read does; and the first of all finds the key missing.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static __thread int stale_descriptor = -1;
static _Atomic int opens;

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    const char *name = strrchr(path, '/');
    int turn = name && (!strcmp(name, "/contacts") || !strcmp(name, "/key")) ? opens++ : -1;
    if (turn % 3 == 0) return errno = turn ? ESTALE : ENOENT, -1;
    int descriptor = syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    if (turn % 3 == 1) stale_descriptor = descriptor;
    return descriptor;
}

ssize_t read(int descriptor, void *buffer, size_t count) {
    if (descriptor != stale_descriptor) return syscall(SYS_read, descriptor, buffer, count);
    stale_descriptor = -1;
    return errno = ESTALE, -1;
}
