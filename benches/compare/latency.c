/* Loaded into bindfs, this turns a local folder into a model of a file server. Each call on metadata waits a
 * millisecond, beside any others, and adds one byte to the file that CALL_LOG names. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int call_log = -1;

__attribute__((constructor)) static void open_log(void) {
    call_log = syscall(SYS_openat, AT_FDCWD, getenv("CALL_LOG"), O_WRONLY | O_APPEND);
}

static void round_trip(void) {
    if (write(call_log, ".", 1) != 1) abort();
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

/* Every wrapped function takes at most four arguments, each of which fits a register. */
typedef void *word;
#define SLOW(function)                                                    \
    word slow_##function(word, word, word, word) __asm__(#function);      \
    word slow_##function(word first, word second, word third, word last) { \
        static word (*next)(word, word, word, word);                      \
        if (!next) next = dlsym(RTLD_NEXT, #function);                    \
        round_trip();                                                     \
        return next(first, second, third, last);                          \
    }

SLOW(lstat64)
SLOW(__lxstat64)
SLOW(open64)
SLOW(__open64_2)
SLOW(opendir)
SLOW(mkdir)
SLOW(symlink)
SLOW(link)
SLOW(rename)
SLOW(unlink)
SLOW(rmdir)
SLOW(chmod)
SLOW(utimensat)
SLOW(fsync)
