/* The arithmetic of SB3's VecNormalize, which in NumPy takes dozens of calls for each step. */

#include "common.h"

/* The columns that are worked on together. Their sums fit on the stack. */
#define BLOCK 64

VECTORISED void update_moments(double *moments, double count, const double *batch, int64_t rows,
                               int64_t size) {
    const double total = count + rows;
    for (int64_t start = 0; start < size; start += BLOCK) {
        const int64_t width = min(BLOCK, size - start);
        double means[BLOCK], squares[BLOCK];
        for (int64_t i = 0; i < width; i++) means[i] = squares[i] = 0;
        for (int64_t row = 0; row < rows; row++)
            for (int64_t i = 0; i < width; i++) means[i] += batch[row * size + start + i];
        for (int64_t i = 0; i < width; i++) means[i] /= rows;
        for (int64_t row = 0; row < rows; row++)
            for (int64_t i = 0; i < width; i++) {
                const double deviation = batch[row * size + start + i] - means[i];
                squares[i] += deviation * deviation;
            }
        /* The parallel update of Chan, Golub and LeVeque (1979). */
        double *mean = moments + start, *variance = moments + size + start;
        for (int64_t i = 0; i < width; i++) {
            const double shift = means[i] - mean[i];
            mean[i] += shift * rows / total;
            variance[i] =
                (variance[i] * count + squares[i] + shift * shift * count * rows / total) / total;
        }
    }
}

VECTORISED void standardize(const double *moments, double epsilon, double limit,
                            const double *batch, int64_t rows, int64_t size, float *out) {
    for (int64_t start = 0; start < size; start += BLOCK) {
        const int64_t width = min(BLOCK, size - start);
        double deviations[BLOCK];
        for (int64_t i = 0; i < width; i++)
            deviations[i] = sqrt(moments[size + start + i] + epsilon);
        for (int64_t row = 0; row < rows; row++)
            for (int64_t i = 0; i < width; i++) {
                const int64_t at = row * size + start + i;
                const double value = (batch[at] - moments[start + i]) / deviations[i];
                out[at] = value < -limit ? -limit : value > limit ? limit : value;
            }
    }
}
