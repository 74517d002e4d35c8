/* The matrix product for a left operand that has few zeros. */

#pragma once

#include "matmul.h"

/* Computes what `matmul` does, and for finite operands gives the same numbers. */
void gemm(float *result, Matrix left, Matrix right, int64_t height, int64_t depth, int64_t width);
