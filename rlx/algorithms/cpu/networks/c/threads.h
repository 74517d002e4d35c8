/* A pool of worker threads that copes with a busy machine.
 *
 * The calling thread works too, and each task goes to the thread that asks for it first. A worker
 * that has lost its core therefore takes no task, and nobody waits for it. OpenMP would wait for
 * every thread at the end of a parallel region.
 */

#pragma once

#include <stdint.h>

/* `job` holds the arguments that all tasks of one parallel_for share. */
typedef void Task(const void *job, int64_t index);

/* Returns how many threads parallel_for would use: 1 inside a task. No result may depend on it. */
int thread_count(void);

/* Calls `task` once for each index below `count`, in any order, and waits for all the calls. */
void parallel_for(Task *task, const void *job, int64_t count);
