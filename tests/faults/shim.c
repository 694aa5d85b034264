/* Preloaded into a job, which sets the variables below: a wall clock that jumps, a slow disk. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

long clock_offset_seconds = 0;
/* A write below a folder named "run" takes this many times as long. If negative, it hangs. */
volatile long slowdown = 1;
long slowed_writes = 0;

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (!result && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE))
        now->tv_sec += clock_offset_seconds;
    return result;
}

int gettimeofday(struct timeval *restrict now, void *restrict zone) {
    struct timespec exact;
    clock_gettime(CLOCK_REALTIME, &exact);
    *now = (struct timeval){exact.tv_sec, exact.tv_nsec / 1000};
    return 0;
}

time_t time(time_t *out) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return out ? *out = now.tv_sec : now.tv_sec;
}

/* Python 3.10's locks give the kernel a deadline by the wall clock. */
int sem_timedwait(sem_t *restrict semaphore, const struct timespec *restrict deadline) {
    struct timespec true_deadline = {deadline->tv_sec - clock_offset_seconds, deadline->tv_nsec};
    return sem_clockwait(semaphore, CLOCK_REALTIME, &true_deadline);
}

static int is_in_run(int descriptor) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/run/");
}

/* By the thread's own clock, so that a busy machine does not count. */
static long spent_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

ssize_t write(int descriptor, const void *data, size_t size) {
    if (slowdown == 1 || !is_in_run(descriptor))
        return syscall(SYS_write, descriptor, data, size);
    while (slowdown < 0)
        usleep(10000);
    long began = spent_ns();
    ssize_t written = syscall(SYS_write, descriptor, data, size);
    slowed_writes++;
    if (written > 0 && slowdown > 1)
        usleep((spent_ns() - began) * (slowdown - 1) / 1000);
    return written;
}
