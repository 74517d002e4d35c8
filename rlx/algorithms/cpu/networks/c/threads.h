/* Helper threads that give way when the cores are needed elsewhere.
 *
 * The caller works too, and a task goes to whichever thread asks first. So a helper that has no
 * core takes no task, and nobody waits for it, as all would at the end of an OpenMP region.
 */

#pragma once

#include <stdint.h>

typedef void Task(const void *job, int64_t index);

/* The threads that `run_tasks` would use: 1 inside a task. No result may depend on it. */
int thread_count(void);

/* Calls `task` once for each index below `count`, in any order. */
void run_tasks(Task *task, const void *job, int64_t count);
