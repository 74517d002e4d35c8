#pragma once

#include <stdint.h>

/* The steps to the next row and to the next column are in floats. One of them is 1. */
typedef struct {
    const float *values;
    int64_t down, across;
} Matrix;

static inline Matrix by_rows(const float *values, int64_t width) {
    return (Matrix){values, width, 1};
}

static inline Matrix transposed(const float *values, int64_t width) {
    return (Matrix){values, 1, width};
}

/* Sets the rows of `result` to (height, depth) times (depth, width). `depth` must not be 0. */
void multiply(float *result, Matrix left, Matrix right, int64_t height, int64_t depth,
              int64_t width);
