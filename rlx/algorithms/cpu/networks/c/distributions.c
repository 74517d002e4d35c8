/* The action distributions of A2C and PPO. kernels.h describes the arguments.
 *
 * No row's result depends on the other rows, so one step alone rounds as it does in a batch.
 */

#include "common.h"

/* ---- A diagonal Gaussian ---- */

#define HALF_LOG_2PI 0.9189385332f

double gaussian_forward(const float *means, const float *log_std, const float *actions,
                        int64_t rows, int64_t action_dim, float *log_probs) {
    double log_normalizer = 0;
    for (int64_t column = 0; column < action_dim; column++)
        log_normalizer += (double)log_std[column] + HALF_LOG_2PI;
    for (int64_t row = 0; row < rows; row++)
        log_probs[row] = -log_normalizer;
    for (int64_t column = 0; column < action_dim; column++) {
        const float precision = expf(-log_std[column]);
        for (int64_t row = 0, i = column; row < rows; row++, i += action_dim) {
            const float z = (actions[i] - means[i]) * precision;
            log_probs[row] -= 0.5f * z * z;
        }
    }
    return log_normalizer + 0.5 * action_dim;
}

void gaussian_backward(const float *means, const float *log_std, const float *actions, int64_t rows,
                       int64_t action_dim, const float *log_prob_grad, double entropy_grad,
                       float *mean_grad, float *log_std_grad) {
    for (int64_t column = 0; column < action_dim; column++) {
        const float precision = expf(-log_std[column]);
        double sum = entropy_grad;
        for (int64_t row = 0, i = column; row < rows; row++, i += action_dim) {
            const float z = (actions[i] - means[i]) * precision;
            mean_grad[i] = log_prob_grad[row] * z * precision;
            sum += log_prob_grad[row] * (z * z - 1);
        }
        log_std_grad[column] = sum;
    }
}

/* ---- Categorical distributions, with or without masks ---- */

/* The logit that sb3-contrib gives an illegal action. */
#define MASKED_LOGIT -1e8f

INLINE bool is_legal(const bool *masks, int64_t i) { return !masks || masks[i]; }

INLINE float masked_logit(const float *logits, const bool *masks, int64_t i) {
    return is_legal(masks, i) ? logits[i] : MASKED_LOGIT;
}

INLINE float largest_logit(const float *logits, const bool *masks, int64_t start, int64_t end) {
    float largest = -INFINITY;
    for (int64_t i = start; i < end; i++) {
        const float logit = masked_logit(logits, masks, i);
        largest = logit > largest ? logit : largest;
    }
    return largest;
}

double categorical_forward(const int64_t *sizes, int64_t n_choices, const bool *masks,
                           const int64_t *actions, int64_t rows, int64_t width, float *softmax,
                           const float *logits, float *log_probs) {
    float *probs = softmax, *all_log_probs = softmax + rows * width;
    double entropy = 0;
    for (int64_t row = 0, start = 0; row < rows; row++) {
        log_probs[row] = 0;
        for (int64_t choice = 0; choice < n_choices; choice++, actions++) {
            const int64_t end = start + sizes[choice];
            if (*actions < 0 || *actions >= sizes[choice])
                return -1;
            const float largest = largest_logit(logits, masks, start, end);
            double sum = 0;
            for (int64_t i = start; i < end; i++) {
                all_log_probs[i] = masked_logit(logits, masks, i) - largest;
                /* expf is slow where it underflows, as it would for each illegal action. */
                sum += probs[i] = all_log_probs[i] < -87 ? 0 : expf(all_log_probs[i]);
            }
            const float log_sum = logf(sum), scale = 1 / (float)sum;
            for (int64_t i = start; i < end; i++) {
                all_log_probs[i] -= log_sum;
                probs[i] *= scale;
                entropy -= is_legal(masks, i) ? probs[i] * all_log_probs[i] : 0;
            }
            log_probs[row] += all_log_probs[start + *actions];
            start = end;
        }
    }
    return entropy / rows;
}

void categorical_backward(const int64_t *sizes, int64_t n_choices, const bool *masks,
                          const int64_t *actions, int64_t rows, int64_t width, const float *softmax,
                          const float *log_prob_grad, double entropy_grad, float *logit_grad) {
    const float *probs = softmax, *all_log_probs = softmax + rows * width;
    const float p_log_p_grad = -entropy_grad / rows;
    for (int64_t row = 0, start = 0; row < rows; row++) {
        for (int64_t choice = 0; choice < n_choices; choice++, actions++) {
            /* First with respect to all the log-probabilities, then through the softmax. */
            const int64_t end = start + sizes[choice];
            float sum = 0;
            for (int64_t i = start; i < end; i++) {
                logit_grad[i] = is_legal(masks, i) ? p_log_p_grad * probs[i] * all_log_probs[i] : 0;
                sum += logit_grad[i];
            }
            logit_grad[start + *actions] += log_prob_grad[row];
            sum += log_prob_grad[row];
            for (int64_t i = start; i < end; i++)
                logit_grad[i] = is_legal(masks, i) ? logit_grad[i] - probs[i] * sum : 0;
            start = end;
        }
    }
}
