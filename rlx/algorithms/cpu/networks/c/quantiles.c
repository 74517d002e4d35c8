/* The quantile Huber loss of QR-DQN and TQC, without an array of all the pairs. */

#include <math.h>

#include "machine.h"
#include "threads.h"

#define PAIRS_PER_TASK 100000

typedef struct {
    const float *quantiles, *targets;
    float *losses, *gradient;
    int64_t rows, width, target_rows, target_width, parts;
} Job;

VECTORISED static void compare_rows(const void *argument, int64_t part) {
    const Job job = *(const Job *)argument;
    const Range own = part_of(job.rows, part, job.parts);
    for (int64_t row = own.start; row < own.start + own.count; row++) {
        const float *targets = job.targets + row % job.target_rows * job.target_width;
        const float *quantiles = job.quantiles + row * job.width;
        for (int64_t first = 0; first < job.width; first += LANES) {
            const int64_t used = least(LANES, job.width - first);
            float values[LANES] = {0}, levels[LANES], losses[LANES] = {0}, slopes[LANES] = {0};
            for (int lane = 0; lane < LANES; lane++) {
                values[lane] = lane < used ? quantiles[first + lane] : 0;
                levels[lane] = (first + lane + 0.5f) / job.width;
            }
            for (int64_t target = 0; target < job.target_width; target++) {
#pragma GCC unroll 1 /* or GCC would unroll it, and then fail to vectorise it */
                for (int lane = 0; lane < LANES; lane++) {
                    const float error = values[lane] - targets[target];
                    const float slope = error < -1 ? -1 : error > 1 ? 1 : error;
                    const float weighted = slope * (error > 0 ? 1 - levels[lane] : levels[lane]);
                    losses[lane] += weighted * (error - 0.5f * slope);
                    slopes[lane] += weighted;
                }
            }
            for (int lane = 0; lane < used; lane++) {
                job.losses[row * job.width + first + lane] = losses[lane];
                job.gradient[row * job.width + first + lane] = slopes[lane];
            }
        }
    }
}

/* For each of the `quantiles`, sums its losses against its row of `targets`, and their gradients.
 * Several critics' rows follow one another, and share the targets. */
EXPORTED void quantile_losses(const float *quantiles, int64_t rows, int64_t width,
                              const float *targets, int64_t target_rows, int64_t target_width,
                              float *losses, float *gradient) {
    const int64_t parts = least(rows, pieces(rows * width * target_width, PAIRS_PER_TASK));
    const Job job = {quantiles, targets,     losses,       gradient, rows,
                     width,     target_rows, target_width, parts};
    run_tasks(compare_rows, &job, parts);
}
