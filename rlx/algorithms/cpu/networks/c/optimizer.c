/* Optimisers' steps, and the like, over all the parameters of a network in one vector. */

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "machine.h"
#include "threads.h"

/* Fixed, so that the threads have no say in the order of a sum. */
#define MOST_PARTS 64
#define FEWEST_VALUES 32768

typedef struct {
    float *values, *gradient, *average, *square_average;
    int64_t count;
} Vectors;

typedef struct {
    Vectors vectors;
    float rate, momentum_share, decay, square_share, root_scale, inner_epsilon, epsilon;
} Step;

typedef struct {
    float *to;
    const float *from;
    int64_t count;
    float share;
} Blend;

typedef struct {
    const float *values;
    int64_t count;
    double *sums;
} Squares;

static int64_t parts_of(int64_t count) { return least(pieces(count, FEWEST_VALUES), MOST_PARTS); }

/* The average of a dead unit's gradients would end up subnormal, which is many times slower. */
INLINE float flushed(float value) { return fabsf(value) < FLT_MIN ? 0 : value; }

INLINE void descend(const Step step, int64_t part, bool has_momentum) {
    const Range own = part_of(step.vectors.count, part, parts_of(step.vectors.count));
    float *restrict values = step.vectors.values, *restrict average = step.vectors.average;
    float *restrict squares = step.vectors.square_average;
    for (int64_t at = own.start; at < own.start + own.count; at++) {
        float slope = step.vectors.gradient[at];
        squares[at] = flushed(step.decay * squares[at] + step.square_share * slope * slope);
        if (has_momentum)
            slope = average[at] =
                flushed(average[at] + step.momentum_share * (slope - average[at]));
        const float root = sqrtf(squares[at] + step.inner_epsilon) * step.root_scale;
        values[at] -= step.rate * slope / (root + step.epsilon);
    }
}

VECTORISED static void adam_part(const void *job, int64_t part) {
    descend(*(const Step *)job, part, true);
}

VECTORISED static void rmsprop_part(const void *job, int64_t part) {
    descend(*(const Step *)job, part, false);
}

/* `age` counts the steps, this one included. */
EXPORTED void adam(const Vectors *vectors, double rate, double beta1, double beta2, double epsilon,
                   double age) {
    const Step step = {*vectors,
                       .rate = rate / (1 - pow(beta1, age)),
                       .momentum_share = 1 - beta1,
                       .decay = beta2,
                       .square_share = 1 - beta2,
                       .root_scale = 1 / sqrt(1 - pow(beta2, age)),
                       .epsilon = epsilon};
    run_tasks(adam_part, &step, parts_of(vectors->count));
}

/* torch adds its epsilon to the root, and TensorFlow under it. */
EXPORTED void rmsprop(const Vectors *vectors, double rate, double alpha, double epsilon,
                      bool is_under_root) {
    const Step step = {*vectors,
                       .rate = rate,
                       .decay = alpha,
                       .square_share = 1 - alpha,
                       .root_scale = 1,
                       .inner_epsilon = is_under_root ? epsilon : 0,
                       .epsilon = is_under_root ? 0 : epsilon};
    run_tasks(rmsprop_part, &step, parts_of(vectors->count));
}

VECTORISED static void sum_squares(const void *job, int64_t part) {
    const Squares squares = *(const Squares *)job;
    const Range own = part_of(squares.count, part, parts_of(squares.count));
    const float *values = squares.values + own.start, *end = values + own.count;
    Vector sums = {0};
    for (; values + LANES <= end; values += LANES)
        sums += *(const Vector *)values * *(const Vector *)values;
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++)
        sum += sums[lane] + (values + lane < end ? values[lane] * values[lane] : 0);
    squares.sums[part] = sum;
}

VECTORISED static void scale_part(const void *job, int64_t part) {
    const Blend blend = *(const Blend *)job;
    const Range own = part_of(blend.count, part, parts_of(blend.count));
    for (int64_t at = own.start; at < own.start + own.count; at++)
        blend.to[at] *= blend.share;
}

/* Clips the gradient as torch's clip_grad_norm_ would, together with others whose norm is given.
 * Returns the factor. */
EXPORTED double clip_gradient(const Vectors *vectors, double max_norm, double other_norm) {
    const int64_t count = vectors->count, parts = parts_of(count);
    double sums[MOST_PARTS], sum = other_norm * other_norm;
    run_tasks(sum_squares, &(Squares){vectors->gradient, count, sums}, parts);
    for (int64_t part = 0; part < parts; part++)
        sum += sums[part];
    const double factor = max_norm / (sqrt(sum) + 1e-6);
    if (factor >= 1)
        return 1;
    run_tasks(scale_part, &(Blend){vectors->gradient, .count = count, .share = factor}, parts);
    return factor;
}

VECTORISED static void follow_part(const void *job, int64_t part) {
    const Blend blend = *(const Blend *)job;
    const Range own = part_of(blend.count, part, parts_of(blend.count));
    const float kept = 1 - blend.share;
    for (int64_t at = own.start; at < own.start + own.count; at++)
        blend.to[at] = kept * blend.to[at] + blend.share * blend.from[at];
}

/* Moves a target network's values the share `tau` of the way to those of its `source`. */
EXPORTED void follow(float *values, const float *source, int64_t count, double tau) {
    run_tasks(follow_part, &(Blend){values, source, count, tau}, parts_of(count));
}
