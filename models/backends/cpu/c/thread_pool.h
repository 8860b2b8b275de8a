// A thread pool with one operation, `parallel_for`. A job ends when its items are done, and not
// when every thread has arrived as in OpenMP. So it does not wait for a thread that is slow to wake
// or to get a core.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "vector.h"

#define MAX_THREADS 256
#define SPIN_NANOSECONDS 100000  // long enough for Python to get from one call to the next

typedef void Task(const void *job, int64_t item);

// Each thread starts on its own range of items, so that it reads memory in order.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t cursor;  // the range's end << 32 | its next item
} WorkQueue;

INLINE void assign(WorkQueue *q, uint64_t first, uint64_t end) { q->cursor = end << 32 | first; }

// The next item, or -1. It is read together with the range's end, so it cannot be another job's.
INLINE int64_t claim(WorkQueue *queue) {
    uint64_t cursor = queue->cursor++;
    int64_t item = (uint32_t)cursor, end = cursor >> 32;
    return item < end ? item : -1;
}

static struct {
    WorkQueue queues[MAX_THREADS];
    _Alignas(CACHE_LINE) _Atomic int64_t num_pending;
    _Alignas(CACHE_LINE) _Atomic uint64_t num_jobs;
    Task *task;
    const void *job;
    _Atomic int num_workers, num_asleep;
    pthread_mutex_t submit_lock, sleep_lock;
    pthread_cond_t wakeup;
} thread_pool = {
    .submit_lock = PTHREAD_MUTEX_INITIALIZER,
    .sleep_lock = PTHREAD_MUTEX_INITIALIZER,
    .wakeup = PTHREAD_COND_INITIALIZER,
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
    int size = thread_pool.num_workers + 1;
    int64_t num_done = 0;
    for (int turn = 0; turn < size; turn++) {
        WorkQueue *queue = &thread_pool.queues[(rank + turn) % size];
        for (int64_t item; (item = claim(queue)) >= 0; num_done++)
            thread_pool.task(thread_pool.job, item);
    }
    if (num_done) thread_pool.num_pending -= num_done;
}

static void await_job_after(uint64_t seen) {
    for (int64_t until = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < until; relax())
        if (thread_pool.num_jobs != seen) return;
    pthread_mutex_lock(&thread_pool.sleep_lock);
    thread_pool.num_asleep++;
    while (thread_pool.num_jobs == seen)
        pthread_cond_wait(&thread_pool.wakeup, &thread_pool.sleep_lock);
    thread_pool.num_asleep--;
    pthread_mutex_unlock(&thread_pool.sleep_lock);
}

static void *worker_main(void *rank) {
    for (;;) {
        uint64_t seen = thread_pool.num_jobs;
        work((intptr_t)rank);
        await_job_after(seen);
    }
}

// Grows the pool to `size` threads, counting the caller, or as far as the system allows.
EXPORT void resize_thread_pool(int64_t size) {
    pthread_mutex_lock(&thread_pool.submit_lock);
    pthread_t thread;
    for (intptr_t rank = thread_pool.num_workers + 1; rank < min(size, MAX_THREADS); rank++) {
        if (pthread_create(&thread, NULL, worker_main, (void *)rank)) break;
        thread_pool.num_workers++;
    }
    pthread_mutex_unlock(&thread_pool.submit_lock);
}

// Runs `task` on every item. If another thread is using the pool, the caller works alone.
static void parallel_for(Task *task, const void *job, int64_t num_items) {
    if (num_items < 2 || !thread_pool.num_workers ||
        pthread_mutex_trylock(&thread_pool.submit_lock)) {
        for (int64_t item = 0; item < num_items; item++) task(job, item);
        return;
    }
    thread_pool.task = task, thread_pool.job = job, thread_pool.num_pending = num_items;
    for (int64_t rank = 0, size = thread_pool.num_workers + 1; rank < size; rank++)
        assign(&thread_pool.queues[rank], num_items * rank / size, num_items * (rank + 1) / size);
    thread_pool.num_jobs++;
    if (thread_pool.num_asleep) {
        // No worker is now between its check and its wait.
        pthread_mutex_lock(&thread_pool.sleep_lock);
        pthread_mutex_unlock(&thread_pool.sleep_lock);
        pthread_cond_broadcast(&thread_pool.wakeup);
    }
    work(0);
    for (int64_t until = nanoseconds() + SPIN_NANOSECONDS; thread_pool.num_pending; relax())
        if (nanoseconds() > until) sched_yield();  // a worker may be waiting for this very core
    pthread_mutex_unlock(&thread_pool.submit_lock);
}
