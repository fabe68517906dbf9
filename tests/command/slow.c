/* Preloaded, it slows a rank that sleeps when it waits: each look at the clock takes 20 ms. */
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    usleep(20000);
    return (int)syscall(SYS_clock_gettime, clock, now);
}
