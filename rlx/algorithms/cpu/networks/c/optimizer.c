/* Optimiser steps, gradient clipping and target updates. kernels.h describes the arguments. */

#include <float.h>

#include "common.h"
#include "threads.h"

/* How a vector is split does not depend on the number of threads, so neither does a sum's order. */
#define MAX_PARTS 64
#define MIN_VALUES_PER_PART 32768

typedef struct {
    OptimizerState state;
    float lr, one_minus_beta1, beta2, one_minus_beta2, bias_correction, eps_in_root, eps;
} UpdateJob;

typedef struct {
    float *to;
    const float *from;
    int64_t count;
    float factor;
} ScaleJob;

typedef struct {
    const float *values;
    int64_t count;
    double *sums;
} NormJob;

static int64_t count_parts(int64_t count) {
    return min(ceil_div(count, MIN_VALUES_PER_PART), MAX_PARTS);
}

/* The running averages of a dead unit decay to subnormal numbers, which are many times slower. */
INLINE float flush_to_zero(float value) { return fabsf(value) < FLT_MIN ? 0 : value; }

/* One step of Adam. Without momentum and bias correction, that is one step of RMSprop. */
INLINE void update_part(const UpdateJob update, int64_t part, bool has_momentum) {
    const Range range = split_range(update.state.count, part, count_parts(update.state.count));
    float *restrict params = update.state.params, *restrict exp_avg = update.state.exp_avg;
    float *restrict square_avg = update.state.square_avg;
    for (int64_t i = range.start; i < range.start + range.count; i++) {
        float grad = update.state.grad[i];
        square_avg[i] =
            flush_to_zero(update.beta2 * square_avg[i] + update.one_minus_beta2 * grad * grad);
        if (has_momentum)
            grad = exp_avg[i] =
                flush_to_zero(exp_avg[i] + update.one_minus_beta1 * (grad - exp_avg[i]));
        const float root = sqrtf(square_avg[i] + update.eps_in_root) * update.bias_correction;
        params[i] -= update.lr * grad / (root + update.eps);
    }
}

VECTORISED static void adam_part(const void *job, int64_t part) {
    update_part(*(const UpdateJob *)job, part, true);
}

VECTORISED static void rmsprop_part(const void *job, int64_t part) {
    update_part(*(const UpdateJob *)job, part, false);
}

static void count_step(const OptimizerState *state) {
    for (int64_t tensor = 0; tensor < state->n_tensors; tensor++)
        state->step_counts[tensor]++;
}

void adam_update(const OptimizerState *state, double lr, double beta1, double beta2, double eps) {
    count_step(state);
    const double step = state->step_counts[0];
    const UpdateJob update = {*state,
                              .lr = lr / (1 - pow(beta1, step)),
                              .one_minus_beta1 = 1 - beta1,
                              .beta2 = beta2,
                              .one_minus_beta2 = 1 - beta2,
                              .bias_correction = 1 / sqrt(1 - pow(beta2, step)),
                              .eps = eps};
    parallel_for(adam_part, &update, count_parts(state->count));
}

void rmsprop_update(const OptimizerState *state, double lr, double alpha, double eps,
                    bool eps_inside_root) {
    count_step(state);
    const UpdateJob update = {*state,
                              .lr = lr,
                              .beta2 = alpha,
                              .one_minus_beta2 = 1 - alpha,
                              .bias_correction = 1,
                              .eps_in_root = eps_inside_root ? eps : 0,
                              .eps = eps_inside_root ? 0 : eps};
    parallel_for(rmsprop_part, &update, count_parts(state->count));
}

VECTORISED static void sum_squares(const void *job, int64_t part) {
    const NormJob squares = *(const NormJob *)job;
    const Range range = split_range(squares.count, part, count_parts(squares.count));
    const float *values = squares.values + range.start, *end = values + range.count;
    /* Several sums are under way at once, since each addition waits for the one before it. */
    Vector partial_sums[4] = {{0}};
    for (; values + 4 * LANES <= end; values += 4 * LANES)
        for (int k = 0; k < 4; k++)
            partial_sums[k] += ((const Vector *)values)[k] * ((const Vector *)values)[k];
    Vector sums = partial_sums[0] + partial_sums[1] + partial_sums[2] + partial_sums[3];
    for (; values + LANES <= end; values += LANES)
        sums += *(const Vector *)values * *(const Vector *)values;
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++)
        sum += sums[lane] + (values + lane < end ? values[lane] * values[lane] : 0);
    squares.sums[part] = sum;
}

VECTORISED static void scale_part(const void *job, int64_t part) {
    const ScaleJob scale = *(const ScaleJob *)job;
    const Range range = split_range(scale.count, part, count_parts(scale.count));
    for (int64_t i = range.start; i < range.start + range.count; i++)
        scale.to[i] *= scale.factor;
}

double clip_grad_norm(const OptimizerState *state, double max_norm, double other_norm) {
    const int64_t count = state->count, parts = count_parts(count);
    double sums[MAX_PARTS], sum = other_norm * other_norm;
    parallel_for(sum_squares, &(NormJob){state->grad, count, sums}, parts);
    for (int64_t part = 0; part < parts; part++)
        sum += sums[part];
    const double factor = max_norm / (sqrt(sum) + 1e-6);
    if (factor >= 1)
        return 1;
    parallel_for(scale_part, &(ScaleJob){state->grad, .count = count, .factor = factor}, parts);
    return factor;
}

VECTORISED static void polyak_part(const void *job, int64_t part) {
    const ScaleJob scale = *(const ScaleJob *)job;
    const Range range = split_range(scale.count, part, count_parts(scale.count));
    const float kept = 1 - scale.factor;
    for (int64_t i = range.start; i < range.start + range.count; i++)
        scale.to[i] = kept * scale.to[i] + scale.factor * scale.from[i];
}

void polyak_update(float *target, const float *source, int64_t count, double tau) {
    parallel_for(polyak_part, &(ScaleJob){target, source, count, tau}, count_parts(count));
}
