/* Distributions of returns, for XQC and Rainbow. layers.h describes the arguments. */

#include <string.h>

#include "common.h"

INLINE float highest(const float *values, int64_t count) {
    float result = values[0];
    for (int64_t i = 1; i < count; i++)
        result = values[i] > result ? values[i] : result;
    return result;
}

INLINE float sum(const float *values, int64_t count) {
    Vector sums = {0};
    float total = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        sums += *(const Vector *)(values + i);
    for (; i < count; i++)
        total += values[i];
    for (int lane = 0; lane < LANES; lane++)
        total += sums[lane];
    return total;
}

/* Returns the logarithm of the sum by which the exponentials are divided. */
INLINE float softmax(const float *logits, int64_t count, float *restrict probabilities) {
    const float shift = highest(logits, count);
    for (int64_t i = 0; i < count; i++)
        probabilities[i] = fast_exp(logits[i] - shift);
    const float total = sum(probabilities, count), factor = 1 / total;
    for (int64_t i = 0; i < count; i++)
        probabilities[i] *= factor;
    return shift + logf(total);
}

VECTORISED void softmax_and_mean(const float *logits, int64_t rows, const float *atoms,
                                 int64_t n_atoms, float *probabilities, float *means) {
    for (int64_t row = 0; row < rows; row++, logits += n_atoms, probabilities += n_atoms) {
        softmax(logits, n_atoms, probabilities);
        means[row] = dot(probabilities, atoms, n_atoms);
    }
}

VECTORISED void project_distributions(const float *probabilities, int64_t rows, const float *atoms,
                                      int64_t n_atoms, const float *rewards, const float *discounts,
                                      float *projected) {
    const int64_t last = n_atoms - 1;
    const float atoms_per_unit = last / (atoms[last] - atoms[0]);
    memset(projected, 0, rows * n_atoms * sizeof(float));
    for (int64_t row = 0; row < rows; row++, probabilities += n_atoms, projected += n_atoms) {
        for (int64_t atom = 0; atom < n_atoms; atom++) {
            const float value = rewards[row] + discounts[row] * atoms[atom];
            const float position = clamp((value - atoms[0]) * atoms_per_unit, 0, last);
            /* A NaN must not become an index. It reaches the result through `upper_share`. */
            const int64_t lower = position < last ? (int64_t)position : last - 1;
            const float upper_share = probabilities[atom] * (position - lower);
            projected[lower] += probabilities[atom] - upper_share;
            projected[lower + 1] += upper_share;
        }
    }
}

VECTORISED void cross_entropy_loss(const float *logits, const float *targets, int64_t rows,
                                   int64_t n_atoms, float *losses, float *grad) {
    for (int64_t row = 0; row < rows; row++, logits += n_atoms, targets += n_atoms) {
        /* The targets add up to 1. */
        losses[row] = softmax(logits, n_atoms, grad) - dot(targets, logits, n_atoms);
        for (int64_t atom = 0; atom < n_atoms; atom++)
            *grad++ -= targets[atom];
    }
}
