#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "common.h"

/* An idle thread spins this long before it sleeps, because waking it takes longer than a task. */
#define SPIN_NANOSECONDS 200000

static struct Pool {
    pthread_mutex_t in_use, sleep;
    pthread_cond_t has_tasks, is_done, thread_count_changed;
    int workers;
    /* The arguments of the running parallel_for. They do not change until it returns. */
    Task *task;
    const void *job;
    int64_t count;
    _Atomic int64_t unclaimed, unfinished;
} pool;

static _Atomic int threads = 1;
static _Thread_local bool is_in_task;

/* This also runs in the child of a fork, which has none of its parent's threads. */
static void reset_pool(void) {
    pool = (struct Pool){
        .in_use = PTHREAD_MUTEX_INITIALIZER,
        .sleep = PTHREAD_MUTEX_INITIALIZER,
        .has_tasks = PTHREAD_COND_INITIALIZER,
        .is_done = PTHREAD_COND_INITIALIZER,
        .thread_count_changed = PTHREAD_COND_INITIALIZER,
    };
}

__attribute__((constructor)) static void init_pool(void) {
    reset_pool();
    pthread_atfork(NULL, NULL, reset_pool);
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static bool has_tasks(void) { return pool.unclaimed > 0; }

static bool is_done(void) { return pool.unfinished == 0; }

static void wait_until(bool (*condition)(void), pthread_cond_t *changed) {
    for (const int64_t end = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < end; sched_yield())
        if (condition())
            return;
    pthread_mutex_lock(&pool.sleep);
    while (!condition())
        pthread_cond_wait(changed, &pool.sleep);
    pthread_mutex_unlock(&pool.sleep);
}

static void notify_all(pthread_cond_t *changed) {
    pthread_mutex_lock(&pool.sleep);
    pthread_mutex_unlock(&pool.sleep); /* Any thread that saw the old state is now waiting. */
    pthread_cond_broadcast(changed);
}

static void run_unclaimed_tasks(void) {
    is_in_task = true;
    for (int64_t remaining; (remaining = pool.unclaimed) > 0;) {
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &remaining, remaining - 1))
            continue;
        pool.task(pool.job, pool.count - remaining);
        if (--pool.unfinished == 0)
            notify_all(&pool.is_done);
    }
    is_in_task = false;
}

static void *worker_loop(void *number) {
    for (;;) {
        wait_until(has_tasks, &pool.has_tasks);
        pthread_mutex_lock(&pool.sleep);
        while ((intptr_t)number >= threads)
            pthread_cond_wait(&pool.thread_count_changed, &pool.sleep);
        pthread_mutex_unlock(&pool.sleep);
        run_unclaimed_tasks();
    }
    return NULL;
}

/* If a thread cannot be created, the others do its work. */
static void start_workers(void) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); /* Only Python's threads should get signals. */
    pthread_t worker;
    while (pool.workers + 1 < threads)
        if (!pthread_create(&worker, NULL, worker_loop, (void *)(intptr_t)++pool.workers))
            pthread_detach(worker);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

bool cpu_is_supported(void) { return CPU_IS_SUPPORTED; }

int set_threads(int count) {
    const int previous = atomic_exchange(&threads, count);
    notify_all(&pool.thread_count_changed);
    return previous;
}

int thread_count(void) { return is_in_task ? 1 : threads; }

void parallel_for(Task *task, const void *job, int64_t count) {
    if (count < 2 || thread_count() < 2 || pthread_mutex_trylock(&pool.in_use)) {
        for (int64_t index = 0; index < count; index++)
            task(job, index);
        return;
    }
    if (pool.workers + 1 < threads)
        start_workers();
    pool.task = task, pool.job = job, pool.count = count;
    pool.unfinished = count;
    pool.unclaimed = count;
    notify_all(&pool.has_tasks);
    run_unclaimed_tasks();
    wait_until(is_done, &pool.is_done);
    pthread_mutex_unlock(&pool.in_use);
}
