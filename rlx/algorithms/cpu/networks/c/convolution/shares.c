#include "shares.h"

#include <string.h>

#include "../machine.h"
#include "../threads.h"

#define OUTPUTS_PER_TASK 64
/* A layer's channels are a multiple of this. */
#define GROUP 32

#define FOR_EACH_OUTPUT(y, x, window, reach)                                                       \
    for (int64_t y = 0; y + (reach) <= (window).height; y++)                                       \
        for (int64_t x = 0; x + (reach) <= (window).width; x++)

typedef struct {
    Sums sums;
    const float *bias;
    int64_t windows_per_task, patches;
} Job;

INLINE Vector *share(Sums sums, int64_t window, int64_t y, int64_t x, int64_t down,
                     int64_t across) {
    const int64_t reach = SHAPES[sums.layer].reach;
    const int64_t line = window * sums.window.height + y + down;
    const int64_t patch = sums.windows[line * sums.window.width + x + across];
    const int64_t part = down * reach + across;
    return (Vector *)(sums.shares + (patch * reach * reach + part) * SHAPES[sums.layer].channels);
}

VECTORISED static void sum_windows(const void *argument, int64_t task) {
    const Job job = *(const Job *)argument;
    const Sums sums = job.sums;
    const int64_t reach = SHAPES[sums.layer].reach, channels = SHAPES[sums.layer].channels;
    const int64_t first = task * job.windows_per_task;
    float *outputs = sums.outputs + first * outputs_per_window(sums.window, sums.layer) * channels;
    const int64_t end = least(first + job.windows_per_task, sums.window_count);
    for (int64_t window = first; window < end; window++) {
        FOR_EACH_OUTPUT (y, x, sums.window, reach) {
            for (int64_t group = 0; group < channels; group += GROUP, outputs += GROUP) {
                Vector total[GROUP / LANES];
                for (int index = 0; index < GROUP / LANES; index++)
                    total[index] = ((const Vector *)(job.bias + group))[index];
                for (int64_t down = 0; down < reach; down++) {
                    for (int64_t across = 0; across < reach; across++) {
                        const Vector *terms =
                            share(sums, window, y, x, down, across) + group / LANES;
                        for (int index = 0; index < GROUP / LANES; index++)
                            total[index] += terms[index];
                    }
                }
                for (int index = 0; index < GROUP / LANES; index++)
                    ((Vector *)outputs)[index] = total[index];
                for (int channel = 0; channel < GROUP; channel++)
                    outputs[channel] = relu(outputs[channel]);
            }
        }
    }
}

/* Each part of the kernel has columns of its own, so no two threads add to one share. */
VECTORISED static void spread_to_part(const void *argument, int64_t part) {
    const Job job = *(const Job *)argument;
    const Sums sums = job.sums;
    const int64_t reach = SHAPES[sums.layer].reach, channels = SHAPES[sums.layer].channels;
    for (int64_t patch = 0; patch < job.patches; patch++)
        memset(sums.shares + (patch * reach * reach + part) * channels, 0, 4 * channels);
    const Vector *terms = (const Vector *)sums.outputs;
    for (int64_t window = 0; window < sums.window_count; window++) {
        FOR_EACH_OUTPUT (y, x, sums.window, reach) {
            Vector *total = share(sums, window, y, x, part / reach, part % reach);
            for (int64_t index = 0; index < channels / LANES; index++)
                total[index] += *terms++;
        }
    }
}

void sum_shares(Sums sums, const float *bias) {
    const int64_t each = pieces(OUTPUTS_PER_TASK, outputs_per_window(sums.window, sums.layer));
    const Job job = {sums, .bias = bias, .windows_per_task = each};
    run_tasks(sum_windows, &job, pieces(sums.window_count, each));
}

void spread_to_shares(Sums sums, int64_t patches) {
    const Job job = {sums, .patches = patches};
    run_tasks(spread_to_part, &job, SHAPES[sums.layer].reach * SHAPES[sums.layer].reach);
}
