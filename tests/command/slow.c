/* Preloaded, it slows a rank that traces its operations: each look at the clock takes 5 ms. */
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    usleep(5000);
    return (int)syscall(SYS_clock_gettime, clock, now);
}
