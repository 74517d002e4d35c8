/* The vector code of matmul.c. It is compiled once for each width of vectors. */

#pragma once

#include "matmul.h"
#include "threads.h"

/* The right operand is read in blocks of BLOCK x BLOCK. At this size a block fits in the L1 cache,
 * a row of sums fits in registers, and one bit for each of their terms fits in a 64-bit mask. */
#define BLOCK 64
#define MAX_TILE_ROWS 256

typedef struct {
    Matrix left, right;
    float *result;
    int64_t row_stride, column_stride; /* of the result */
    int64_t height, depth, width, tile_height, tile_width;
} MatmulJob;

typedef struct {
    Task *multiply_tile, *gemm_columns; /* of a MatmulJob */
    __typeof__(pack) *pack;
    __typeof__(add_packed_product) *add_packed_product;
} MatmulKernels;

extern const MatmulKernels basic_kernels, avx512_kernels;
