#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "machine.h"

/* A thread with nothing to do stays awake this long, since waking it takes longer than a task. */
#define SPIN_NANOSECONDS 200000

static struct Pool {
    pthread_mutex_t caller, sleep;
    pthread_cond_t has_tasks, is_done, is_wanted;
    int helpers;
    /* These three stay as they are until the last of their tasks has ended. */
    Task *task;
    const void *job;
    int64_t count;
    _Atomic int64_t unclaimed, unfinished;
} pool;

static _Atomic int threads = 1;
static _Thread_local bool is_in_task;

/* Also for the child of a fork, which has none of its parent's helpers. */
static void empty_pool(void) {
    pool = (struct Pool){
        .caller = PTHREAD_MUTEX_INITIALIZER,
        .sleep = PTHREAD_MUTEX_INITIALIZER,
        .has_tasks = PTHREAD_COND_INITIALIZER,
        .is_done = PTHREAD_COND_INITIALIZER,
        .is_wanted = PTHREAD_COND_INITIALIZER,
    };
}

__attribute__((constructor)) static void open_pool(void) {
    empty_pool();
    pthread_atfork(NULL, NULL, empty_pool);
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static bool has_tasks(void) { return pool.unclaimed > 0; }

static bool is_done(void) { return pool.unfinished == 0; }

static void wait_until(bool (*holds)(void), pthread_cond_t *change) {
    for (const int64_t end = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < end; sched_yield())
        if (holds())
            return;
    pthread_mutex_lock(&pool.sleep);
    while (!holds())
        pthread_cond_wait(change, &pool.sleep);
    pthread_mutex_unlock(&pool.sleep);
}

static void announce(pthread_cond_t *change) {
    pthread_mutex_lock(&pool.sleep);
    pthread_mutex_unlock(&pool.sleep); /* Whoever saw the old state is asleep by now. */
    pthread_cond_broadcast(change);
}

static void work_off(void) {
    is_in_task = true;
    for (int64_t left; (left = pool.unclaimed) > 0;) {
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1))
            continue;
        pool.task(pool.job, pool.count - left);
        if (--pool.unfinished == 0)
            announce(&pool.is_done);
    }
    is_in_task = false;
}

static void *help(void *number) {
    for (;;) {
        wait_until(has_tasks, &pool.has_tasks);
        pthread_mutex_lock(&pool.sleep);
        while ((intptr_t)number >= threads)
            pthread_cond_wait(&pool.is_wanted, &pool.sleep);
        pthread_mutex_unlock(&pool.sleep);
        work_off();
    }
    return NULL;
}

/* If the system has no more threads to give, the others do the work. */
static void start_helpers(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* Signals are for Python's threads. */
    pthread_t helper;
    while (pool.helpers + 1 < threads)
        if (!pthread_create(&helper, NULL, help, (void *)(intptr_t)++pool.helpers))
            pthread_detach(helper);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Sets the number of threads, the caller's included, and returns what it was. */
EXPORTED int set_threads(int count) {
    const int before = atomic_exchange(&threads, count);
    announce(&pool.is_wanted);
    return before;
}

int thread_count(void) { return is_in_task ? 1 : threads; }

void run_tasks(Task *task, const void *job, int64_t count) {
    if (count < 2 || thread_count() < 2 || pthread_mutex_trylock(&pool.caller)) {
        for (int64_t index = 0; index < count; index++)
            task(job, index);
        return;
    }
    if (pool.helpers + 1 < threads)
        start_helpers();
    pool.task = task, pool.job = job, pool.count = count;
    pool.unfinished = count;
    pool.unclaimed = count;
    announce(&pool.has_tasks);
    work_off();
    wait_until(is_done, &pool.is_done);
    pthread_mutex_unlock(&pool.caller);
}
