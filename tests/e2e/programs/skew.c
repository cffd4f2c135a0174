// For LD_PRELOAD: the wall clock is SKEW_SECONDS ahead.
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int failed = syscall(SYS_clock_gettime, clock, now);
    if (!failed && clock == CLOCK_REALTIME) now->tv_sec += SKEW_SECONDS;
    return failed;
}
