/* The matrix product that the dense layers and the convolutions use. */

#pragma once

#include <stdint.h>

/* A view of a matrix. The strides are counted in floats, and one of them is 1. */
typedef struct {
    const float *values;
    int64_t row_stride, column_stride;
} Matrix;

/* Views an array whose rows have `width` values. */
static inline Matrix row_major(const float *values, int64_t width) {
    return (Matrix){values, width, 1};
}

/* Views the transpose of an array whose rows have `width` values. */
static inline Matrix transposed(const float *values, int64_t width) {
    return (Matrix){values, 1, width};
}

/* result = left @ right. `depth` must not be 0.
 * left: (height, depth). right: (depth, width). result: (height, width). */
void matmul(float *result, Matrix left, Matrix right, int64_t height, int64_t depth, int64_t width);
