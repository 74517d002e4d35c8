#include "machine.h"

#include <stdbool.h>

typedef void Parallel(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

typedef struct {
    Task *task;
    const void *job;
    int64_t count, next;
} Queue;

static Parallel *parallel;
static int (*max_threads)(void);

EXPORTED bool is_supported(void) { return IS_SUPPORTED; }

/* Takes GOMP_parallel and omp_get_max_threads of torch's runtime. Linking to OpenMP could bring in
 * a second one, whose idle threads would spin against torch's. */
EXPORTED void borrow_threads(Parallel *run, int (*count)(void)) {
    parallel = run;
    max_threads = count;
}

int thread_count(void) { return parallel && max_threads ? max_threads() : 1; }

static void work_off(void *argument) {
    Queue *queue = argument;
    int64_t index;
    while ((index = __atomic_fetch_add(&queue->next, 1, __ATOMIC_RELAXED)) < queue->count)
        queue->task(queue->job, index);
}

void run_tasks(Task *task, const void *job, int64_t count) {
    Queue queue = {task, job, count, 0};
    if (count > 1 && thread_count() > 1)
        parallel(work_off, &queue, 0, 0);
    else
        work_off(&queue);
}
