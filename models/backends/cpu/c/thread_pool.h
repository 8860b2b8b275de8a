// Shares a job's items among threads.
//
// A job ends when its items are done, not when every thread has arrived as in OpenMP. So a helper
// that is slow to wake, or to get a core from another actor, is not waited for.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "vector.h"

#define MOST_THREADS 256
#define SPIN_NANOSECONDS 100000  // long enough for Python to get from one call to the next

typedef void Task(const void *job, int64_t item);

// Each thread starts on a run of items of its own, so that it reads memory in order.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t cursor;  // the run's end << 32 | its next item
} Share;

INLINE void deal(Share *share, uint64_t first, uint64_t end) { share->cursor = end << 32 | first; }

// The next item, or -1. It is read together with the run's end, so it cannot be another job's.
INLINE int64_t claim(Share *share) {
    uint64_t cursor = share->cursor++;
    int64_t item = (uint32_t)cursor, end = cursor >> 32;
    return item < end ? item : -1;
}

static struct {
    Share shares[MOST_THREADS];
    _Alignas(CACHE_LINE) _Atomic int64_t num_undone;
    _Alignas(CACHE_LINE) _Atomic uint64_t num_jobs;
    Task *task;
    const void *job;
    _Atomic int num_helpers, num_asleep;
    pthread_mutex_t leading, sleeping;
    pthread_cond_t alarm;
} team = {
    .leading = PTHREAD_MUTEX_INITIALIZER,
    .sleeping = PTHREAD_MUTEX_INITIALIZER,
    .alarm = PTHREAD_COND_INITIALIZER,
};

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

// The job is read only after an item is claimed, and cannot be replaced until that is reported.
static void work(int rank) {
    int size = team.num_helpers + 1;
    int64_t num_done = 0;
    for (int turn = 0; turn < size; turn++) {
        Share *share = &team.shares[(rank + turn) % size];
        for (int64_t item; (item = claim(share)) >= 0; num_done++) team.task(team.job, item);
    }
    if (num_done) team.num_undone -= num_done;
}

static void await_job_after(uint64_t seen) {
    for (int64_t until = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < until; relax())
        if (team.num_jobs != seen) return;
    pthread_mutex_lock(&team.sleeping);
    team.num_asleep++;
    while (team.num_jobs == seen) pthread_cond_wait(&team.alarm, &team.sleeping);
    team.num_asleep--;
    pthread_mutex_unlock(&team.sleeping);
}

static void *help(void *rank) {
    for (;;) {
        uint64_t seen = team.num_jobs;
        work((intptr_t)rank);
        await_job_after(seen);
    }
}

// Grows the team to `size` threads, counting the caller; or as far as the system allows.
EXPORT void hire(int64_t size) {
    pthread_mutex_lock(&team.leading);
    pthread_t thread;
    for (intptr_t rank = team.num_helpers + 1; rank < min(size, MOST_THREADS); rank++) {
        if (pthread_create(&thread, NULL, help, (void *)rank)) break;
        team.num_helpers++;
    }
    pthread_mutex_unlock(&team.leading);
}

// Runs `task` on every item. While another thread leads the team, the caller works alone.
static void share_out(Task *task, const void *job, int64_t num_items) {
    if (num_items < 2 || !team.num_helpers || pthread_mutex_trylock(&team.leading)) {
        for (int64_t item = 0; item < num_items; item++) task(job, item);
        return;
    }
    team.task = task, team.job = job, team.num_undone = num_items;
    for (int64_t rank = 0, size = team.num_helpers + 1; rank < size; rank++)
        deal(&team.shares[rank], num_items * rank / size, num_items * (rank + 1) / size);
    team.num_jobs++;
    if (team.num_asleep) {
        pthread_mutex_lock(&team.sleeping);  // nobody is now between looking and waiting
        pthread_mutex_unlock(&team.sleeping);
        pthread_cond_broadcast(&team.alarm);
    }
    work(0);
    for (int64_t until = nanoseconds() + SPIN_NANOSECONDS; team.num_undone; relax())
        if (nanoseconds() > until) sched_yield();  // a helper may be waiting for this very core
    pthread_mutex_unlock(&team.leading);
}
