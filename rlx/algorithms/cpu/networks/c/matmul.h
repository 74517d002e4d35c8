/* The matrix products that the dense layers, the convolutions and the LSTM use. */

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

/* The same product without a search for zeros, which is faster if `left` has few. It adds the terms
 * in the same order, so for finite operands it gives the same numbers. */
void gemm(float *result, Matrix left, Matrix right, int64_t height, int64_t depth, int64_t width);

/* `matmul` copies its right operand at each call. A right operand that serves many products of a
 * few rows each is instead packed once, into `packed_size` floats. right: (depth, width). */
int64_t packed_size(int64_t depth, int64_t width);
void pack(float *packed, Matrix right, int64_t depth, int64_t width);

/* result[row] += left[row] @ right for each of the `count` listed rows, on the calling thread.
 * left: (any, depth). result: (any, width). */
void add_packed_product(float *result, const float *left, const float *packed, const int64_t *rows,
                        int64_t count, int64_t depth, int64_t width);
