/* SAC's actions, which are the tanh of a Gaussian sample.
 *
 * The actor's `outputs` are `count` rows of `width` means, then as many logarithms of deviations.
 */

#include "exponential.h"
#include "machine.h"

/* SB3's bounds, and what it adds to keep the logarithm of tanh's slope finite. */
#define LOG_STD_MIN -20
#define LOG_STD_MAX 2
#define EPSILON 1e-6f
#define HALF_LOG_2PI 0.9189385332f

INLINE float bounded(float log_std) {
    return log_std < LOG_STD_MIN ? LOG_STD_MIN : log_std > LOG_STD_MAX ? LOG_STD_MAX : log_std;
}

/* Turns standard normal `noise` into `actions`, with one of the `log_probs` for each row. */
EXPORTED void squash(const float *outputs, const float *noise, int64_t count, int64_t width,
                     float *actions, float *log_probs) {
    for (int64_t row = 0; row < count; row++) {
        log_probs[row] = 0;
        for (int64_t at = row * width; at < (row + 1) * width; at++) {
            const float log_std = bounded(outputs[count * width + at]);
            const float action = hyperbolic_tangent(outputs[at] + noise[at] * expf(log_std));
            const float gaussian = -0.5f * noise[at] * noise[at] - log_std - HALF_LOG_2PI;
            actions[at] = action;
            log_probs[row] += gaussian - logf(1 - action * action + EPSILON);
        }
    }
}

/* Goes back through the first `rows`, whose log-probabilities all have one gradient. The `result`
 * has that of their means, then that of their logarithms of deviations. */
EXPORTED void squash_backward(const float *outputs, const float *noise, int64_t count,
                              int64_t width, const float *actions, const float *action_gradient,
                              float log_prob_gradient, int64_t rows, float *result) {
    for (int64_t at = 0; at < rows * width; at++) {
        const float log_std = outputs[count * width + at], slope = 1 - actions[at] * actions[at];
        const float squashing = 2 * log_prob_gradient * actions[at] / (slope + EPSILON);
        result[at] = (action_gradient[at] + squashing) * slope;
        const float to_log_std = result[at] * noise[at] * expf(log_std) - log_prob_gradient;
        result[rows * width + at] = bounded(log_std) == log_std ? to_log_std : 0;
    }
}
