/* The matrix products: how they are split among threads, and which vector code computes them.
 *
 * `matmul` skips the zeros of its left operand, such as half of a ReLU's outputs.
 */

#include "matmul.h"

#include "common.h"
#include "matmul_kernels.h"
#include "threads.h"

#define MIN_TILE_ROWS 16
/* This many multiplications take about as long as handing them to another thread. */
#define MIN_PRODUCTS_PER_THREAD 100000

static const MatmulKernels *kernels = &basic_kernels;

bool use_avx512(bool is_wanted) {
#ifdef USES_X86_VECTORS
    __builtin_cpu_init();
    kernels = is_wanted && CPU_HAS_AVX512 ? &avx512_kernels : &basic_kernels;
#endif
    return is_wanted && kernels != &basic_kernels;
}

__attribute__((constructor)) static void choose_kernels(void) { use_avx512(true); }

static Matrix transpose(Matrix matrix) {
    return (Matrix){matrix.values, matrix.column_stride, matrix.row_stride};
}

void matmul(float *result, Matrix left, Matrix right, int64_t height, int64_t depth,
            int64_t width) {
    if (!height)
        return;
    MatmulJob job = {left, right, result, width, 1, height, depth, width, 0, 0};
    /* A row costs as much as BLOCK columns, however few it has. So a narrow result, such as a
     * critic's values, is computed as its transpose, with the same terms in the same order. */
    if (2 * width * ceil_div(height, BLOCK) < height * ceil_div(width, BLOCK) && width < BLOCK)
        job = (MatmulJob){
            transpose(right), transpose(left), result, 1, width, width, depth, height, 0, 0};
    /* Each tile copies its columns of the right operand, so the work is split by columns first. */
    const int64_t threads =
        min(thread_count(), ceil_div(height * depth * width, MIN_PRODUCTS_PER_THREAD));
    job.tile_width = ceil_div(ceil_div(job.width, BLOCK), threads) * BLOCK;
    const int64_t tiles_across = ceil_div(job.width, job.tile_width);
    const int64_t tiles_down =
        ceil_div(job.height, MAX_TILE_ROWS) * ceil_div(threads, tiles_across);
    job.tile_height = ceil_div(job.height, min(tiles_down, ceil_div(job.height, MIN_TILE_ROWS)));
    parallel_for(kernels->multiply_tile, &job,
                 ceil_div(job.height, job.tile_height) * tiles_across);
}

void gemm(float *result, Matrix left, Matrix right, int64_t height, int64_t depth, int64_t width) {
    if (!height)
        return;
    MatmulJob job = {left, right, result, width, 1, height, depth, width, 0, 0};
    /* A narrow result, such as the gradient of a first layer's weights, would leave many lanes
     * unused. So it is computed as its transpose, if that operand is quick to copy. */
    if (width < BLOCK / 2 && width < height && left.row_stride == 1)
        job = (MatmulJob){
            transpose(right), transpose(left), result, 1, width, width, depth, height, 0, 0};
    const int64_t threads =
        min(thread_count(), ceil_div(height * depth * width, MIN_PRODUCTS_PER_THREAD));
    job.tile_width = ceil_div(job.width, threads * BLOCK / 2) * BLOCK / 2;
    parallel_for(kernels->gemm_columns, &job, ceil_div(job.width, job.tile_width));
}

/* A panel is at most BLOCK wide. */
int64_t packed_size(int64_t depth, int64_t width) { return depth * ceil_div(width, BLOCK) * BLOCK; }

void pack(float *packed, Matrix right, int64_t depth, int64_t width) {
    kernels->pack(packed, right, depth, width);
}

void add_packed_product(float *result, const float *left, const float *packed, const int64_t *rows,
                        int64_t count, int64_t depth, int64_t width) {
    kernels->add_packed_product(result, left, packed, rows, count, depth, width);
}
