/* Parts of RL algorithms that are slow in NumPy. kernels.h describes the arguments. */

#include <string.h>

#include "common.h"
#include "threads.h"

/* ---- Generalised advantage estimation ---- */

void discounted_cumsum(float *values, const float *discounts, int64_t n_steps, int64_t n_envs) {
    for (int64_t i = (n_steps - 1) * n_envs - 1; i >= 0; i--)
        values[i] += discounts[i] * values[i + n_envs];
}

/* ---- PPO's loss ---- */

PpoMetrics ppo_loss(const float *log_probs, const float *old_log_probs, const float *advantages,
                    const float *values, const float *old_values, const float *returns,
                    int64_t batch_size, double clip_range, double clip_range_vf, double vf_coef,
                    float *log_prob_grad, float *value_grad) {
    const float weight = 1.0 / batch_size, value_weight = 2 * vf_coef / batch_size;
    double objective = 0, squared_error = 0, n_clipped = 0, kl = 0;
    for (int64_t i = 0; i < batch_size; i++) {
        /* The clipped surrogate objective. It has no gradient where the clipped term is smaller. */
        const float log_ratio = log_probs[i] - old_log_probs[i], ratio = expf(log_ratio);
        const float clipped_ratio = clamp(ratio, 1 - clip_range, 1 + clip_range);
        const float surrogate = advantages[i] * ratio, clipped = advantages[i] * clipped_ratio;
        objective += clipped < surrogate ? clipped : surrogate;
        log_prob_grad[i] = -weight * surrogate * (surrogate <= clipped);
        n_clipped += clipped_ratio != ratio;
        kl += ratio - 1 - log_ratio;

        /* The squared error. A value that has been clipped has no gradient. */
        const float change = values[i] - old_values[i];
        const bool is_clipped = fabsf(change) > (float)clip_range_vf;
        const float value =
            is_clipped ? old_values[i] + copysignf(clip_range_vf, change) : values[i];
        const float error = value - returns[i];
        squared_error += error * error;
        value_grad[i] = is_clipped ? 0 : value_weight * error;
    }
    return (PpoMetrics){-objective / batch_size, squared_error / batch_size, n_clipped / batch_size,
                        kl / batch_size};
}

/* ---- SAC's squashed Gaussian ---- */

/* SB3's constants. EPSILON keeps the logarithm of tanh's slope finite. */
#define LOG_STD_MIN -20
#define LOG_STD_MAX 2
#define EPSILON 1e-6f
#define HALF_LOG_2PI 0.9189385332f

INLINE float clamp_log_std(float log_std) { return clamp(log_std, LOG_STD_MIN, LOG_STD_MAX); }

VECTORISED void squashed_gaussian_forward(const float *mean_and_log_std, const float *noise,
                                          int64_t batch_size, int64_t action_dim, float *actions,
                                          float *log_probs) {
    const int64_t count = batch_size * action_dim;
    const float *means = mean_and_log_std, *log_stds = mean_and_log_std + count;
    for (int64_t i = 0; i < count; i++)
        actions[i] = means[i] + noise[i] * expf(clamp_log_std(log_stds[i]));
    for (int64_t i = 0; i < count; i++) /* A loop of its own, which can be vectorised. */
        actions[i] = fast_tanh(actions[i]);
    for (int64_t row = 0; row < batch_size; row++) {
        log_probs[row] = 0;
        for (int64_t i = row * action_dim; i < (row + 1) * action_dim; i++) {
            const float gaussian_log_prob =
                -0.5f * noise[i] * noise[i] - clamp_log_std(log_stds[i]) - HALF_LOG_2PI;
            log_probs[row] += gaussian_log_prob - logf(1 - actions[i] * actions[i] + EPSILON);
        }
    }
}

void squashed_gaussian_backward(const float *mean_and_log_std, const float *noise,
                                int64_t batch_size, int64_t action_dim, const float *actions,
                                const float *action_grad, float log_prob_grad, int64_t rows,
                                float *mean_and_log_std_grad) {
    for (int64_t i = 0; i < rows * action_dim; i++) {
        const float log_std = mean_and_log_std[batch_size * action_dim + i];
        const float tanh_slope = 1 - actions[i] * actions[i];
        const float correction_grad = 2 * log_prob_grad * actions[i] / (tanh_slope + EPSILON);
        mean_and_log_std_grad[i] = (action_grad[i] + correction_grad) * tanh_slope;
        const float log_std_grad =
            mean_and_log_std_grad[i] * noise[i] * expf(log_std) - log_prob_grad;
        mean_and_log_std_grad[rows * action_dim + i] =
            clamp_log_std(log_std) == log_std ? log_std_grad : 0;
    }
}

/* ---- The losses of SAC and TD3 ---- */

/* Returns the index of a sample's lowest Q value. A NaN counts as lowest, so that it is seen. */
INLINE int64_t lowest_index(const float *q_values, int64_t n_critics, int64_t batch_size,
                            int64_t sample) {
    int64_t lowest = sample;
    for (int64_t i = sample + batch_size; i < n_critics * batch_size; i += batch_size)
        lowest += (i - lowest) * ((q_values[i] < q_values[lowest]) | (q_values[i] != q_values[i]));
    return lowest;
}

void clipped_double_q_targets(const float *next_q, int64_t n_critics, int64_t batch_size,
                              const float *rewards, const float *discounts, const float *log_probs,
                              float alpha, float *targets) {
    for (int64_t sample = 0; sample < batch_size; sample++) {
        const float value = next_q[lowest_index(next_q, n_critics, batch_size, sample)];
        const float soft_value = log_probs ? value - alpha * log_probs[sample] : value;
        targets[sample] = rewards[sample] + discounts[sample] * soft_value;
    }
}

double mse_loss(const float *q_values, int64_t n_critics, int64_t batch_size, const float *targets,
                double weight, float *grad) {
    const float slope = 2 * weight / batch_size;
    double sum = 0;
    for (int64_t start = 0; start < n_critics * batch_size; start += batch_size) {
        for (int64_t sample = 0; sample < batch_size; sample++) {
            const float error = q_values[start + sample] - targets[sample];
            sum += error * error;
            grad[start + sample] = slope * error;
        }
    }
    return weight * sum / batch_size;
}

double lowest_q_loss(const float *q_values, int64_t n_critics, int64_t batch_size, float *grad) {
    memset(grad, 0, n_critics * batch_size * sizeof *grad);
    double sum = 0;
    for (int64_t sample = 0; sample < batch_size; sample++) {
        const int64_t lowest = lowest_index(q_values, n_critics, batch_size, sample);
        sum += q_values[lowest];
        grad[lowest] = -1.0 / batch_size;
    }
    return -sum / batch_size;
}

/* ---- The quantile Huber loss, without an array of all the (quantile, target) pairs ---- */

#define PAIRS_PER_TASK 100000

typedef struct {
    const float *quantiles, *targets;
    float *losses, *grad;
    int64_t rows, n_quantiles, batch_size, n_targets, parts;
} QuantileJob;

VECTORISED static void quantile_huber_rows(const void *argument, int64_t part) {
    const QuantileJob job = *(const QuantileJob *)argument;
    const Range range = split_range(job.rows, part, job.parts);
    for (int64_t row = range.start; row < range.start + range.count; row++) {
        const float *targets = job.targets + row % job.batch_size * job.n_targets;
        const float *quantiles = job.quantiles + row * job.n_quantiles;
        for (int64_t first = 0; first < job.n_quantiles; first += LANES) {
            const int64_t used = min(LANES, job.n_quantiles - first);
            float values[LANES] = {0}, taus[LANES], losses[LANES] = {0}, grads[LANES] = {0};
            for (int lane = 0; lane < LANES; lane++) {
                values[lane] = lane < used ? quantiles[first + lane] : 0;
                taus[lane] = (first + lane + 0.5f) / job.n_quantiles;
            }
            for (int64_t target = 0; target < job.n_targets; target++) {
#pragma GCC unroll 1 /* or GCC would unroll it, and then fail to vectorise it */
                for (int lane = 0; lane < LANES; lane++) {
                    const float error = values[lane] - targets[target];
                    const float huber_grad = error < -1 ? -1 : error > 1 ? 1 : error;
                    const float weighted = huber_grad * (error > 0 ? 1 - taus[lane] : taus[lane]);
                    losses[lane] += weighted * (error - 0.5f * huber_grad);
                    grads[lane] += weighted;
                }
            }
            for (int lane = 0; lane < used; lane++) {
                job.losses[row * job.n_quantiles + first + lane] = losses[lane];
                job.grad[row * job.n_quantiles + first + lane] = grads[lane];
            }
        }
    }
}

void quantile_huber_loss(const float *quantiles, int64_t rows, int64_t n_quantiles,
                         const float *targets, int64_t batch_size, int64_t n_targets, float *losses,
                         float *grad) {
    const int64_t parts = min(rows, ceil_div(rows * n_quantiles * n_targets, PAIRS_PER_TASK));
    const QuantileJob job = {quantiles,   targets,    losses,    grad, rows,
                             n_quantiles, batch_size, n_targets, parts};
    parallel_for(quantile_huber_rows, &job, parts);
}
