/* The functions of c/normalization.c that Python calls. kernels.h explains the form of this file.
 * moments: (2, size), the running means and then the running variances. */

/* Adds a batch to the moments of `count` earlier samples. batch: (rows, size). */
void update_moments(double *moments, double count, const double *batch, int64_t rows, int64_t size);

/* out = clip((batch - mean) / sqrt(variance + epsilon), -limit, limit). batch, out: (rows, size). */
void standardize(const double *moments, double epsilon, double limit, const double *batch,
                 int64_t rows, int64_t size, float *out);
