/* A matrix product that skips the zeros of its left operand, such as half of a ReLU's outputs.
 *
 * Each sum's terms are added in a fixed order, so neither threads nor alignment change a result.
 */

#include "matmul.h"

#include <string.h>

#include "common.h"
#include "threads.h"

/* The right operand is read in blocks of BLOCK x BLOCK. At this size a block fits in the L1 cache,
 * a row of sums fits in registers, and one bit for each of their terms fits in a 64-bit mask. */
#define BLOCK 64
#define MIN_TILE_ROWS 16
#define MAX_TILE_ROWS 256
#define FLOATS_PER_CACHE_LINE 16
/* This many multiplications take about as long as handing them to another thread. */
#define MIN_PRODUCTS_PER_THREAD 100000

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "find_nonzero reads eight bytes as one little-endian word"
#endif

/* Loops over the positions `i` of the bits that are set. */
#define FOR_EACH_BIT(i, bits)                                                                      \
    for (uint64_t rest = (bits), i; rest && (i = __builtin_ctzll(rest), 1); rest &= rest - 1)

typedef Vector Row[BLOCK / LANES];

typedef struct {
    Matrix left, right;
    float *result;
    int64_t row_stride, column_stride; /* of the result */
    int64_t height, depth, width, tile_height, tile_width;
} Job;

INLINE Matrix submatrix(Matrix matrix, int64_t row, int64_t column) {
    matrix.values += row * matrix.row_stride + column * matrix.column_stride;
    return matrix;
}

/* Sets bit i of masks[row] where left[row, i] is not zero. Returns the OR of all the masks. */
INLINE uint64_t find_nonzero(uint64_t *masks, Matrix left, int height, int depth) {
    if (depth <= LANES) { /* Searching for zeros would take longer than multiplying them. */
        for (int row = 0; row < height; row++)
            masks[row] = (1 << depth) - 1;
        return masks[0];
    }
    memset(masks, 0, height * sizeof *masks);
    if (left.column_stride == 1) {
        for (int row = 0; row < height; row++) {
            uint8_t flags[BLOCK] = {0};
            for (int i = 0; i < depth; i++)
                flags[i] = left.values[row * left.row_stride + i] != 0;
            for (int i = 0; i < BLOCK; i += 8) {
                uint64_t eight_flags;
                memcpy(&eight_flags, flags + i, 8);
                /* The product moves the low bit of each byte into the top byte. */
                masks[row] |= eight_flags * 0x0102040810204080 >> 56 << i;
            }
        }
    } else {
        for (int i = 0; i < depth; i++) {
            for (int row = 0; row < height; row++)
                masks[row] |= (uint64_t)(left.values[row + i * left.column_stride] != 0) << i;
        }
    }
    uint64_t any = 0;
    for (int row = 0; row < height; row++)
        any |= masks[row];
    return any;
}

/* Copies the rows that `mask` selects from a block of `right`, and prefetches the next block. */
INLINE void pack_block(Row *block, Matrix right, uint64_t mask, int width) {
    const int64_t stride = right.column_stride;
    if (width < BLOCK) {
        FOR_EACH_BIT (row, mask) {
            for (int part = 0; part < BLOCK / LANES; part++)
                block[row][part] = (Vector){0};
            for (int column = 0; column < width; column++)
                ((float *)block[row])[column] = *submatrix(right, row, column).values;
        }
    } else if (stride == 1) {
        FOR_EACH_BIT (row, mask) {
            const float *from = submatrix(right, row, 0).values;
            for (int part = 0; part < BLOCK / LANES; part++)
                block[row][part] = ((const Vector *)from)[part];
            for (int column = 0; column < BLOCK; column += FLOATS_PER_CACHE_LINE)
                __builtin_prefetch(from + BLOCK + column, 0, 2);
        }
    } else {
        for (int column = 0; column < BLOCK; column += LANES) {
            for (int lane = 0; lane < LANES; lane++)
                for (int row = 0; row < BLOCK; row += FLOATS_PER_CACHE_LINE)
                    __builtin_prefetch(submatrix(right, row, BLOCK + column + lane).values, 0, 2);
            FOR_EACH_BIT (row, mask) {
                const float *from = submatrix(right, row, column).values;
                Vector gathered = {0};
                for (int lane = 0; lane < LANES; lane++)
                    gathered[lane] = from[lane * stride];
                block[row][column / LANES] = gathered;
            }
        }
    }
}

/* to = from + factors @ block, over the terms that `mask` selects. */
INLINE void multiply_row(float *to, const float *from, Matrix factors, uint64_t mask, Row *block) {
    Row sums;
    for (int part = 0; part < BLOCK / LANES; part++)
        sums[part] = ((const Vector *)from)[part];
    FOR_EACH_BIT (i, mask)
        for (int part = 0; part < BLOCK / LANES; part++)
            sums[part] += factors.values[i * factors.column_stride] * block[i][part];
    for (int part = 0; part < BLOCK / LANES; part++)
        ((Vector *)to)[part] = sums[part];
}

VECTORISED static void matmul_tile(const void *argument, int64_t tile) {
    static const float zeros[BLOCK];
    const Job job = *(const Job *)argument;
    const int64_t tiles_across = ceil_div(job.width, job.tile_width);
    const int64_t top = tile / tiles_across * job.tile_height;
    const int64_t start = tile % tiles_across * job.tile_width;
    const int64_t height = min(job.tile_height, job.height - top);
    const int64_t end = min(start + job.tile_width, job.width);
    Row block[BLOCK] __attribute__((aligned(64)));
    uint64_t masks[MAX_TILE_ROWS];
    float scratch[BLOCK] = {0};

    for (int64_t inner = 0; inner < job.depth; inner += BLOCK) {
        const Matrix left = submatrix(job.left, top, inner);
        const uint64_t any = find_nonzero(masks, left, height, min(BLOCK, job.depth - inner));
        for (int64_t column = start; column < end; column += BLOCK) {
            const int width = min(BLOCK, end - column);
            pack_block(block, submatrix(job.right, inner, column), any, width);
            for (int row = 0; row < height; row++) {
                float *result =
                    job.result + (top + row) * job.row_stride + column * job.column_stride;
                /* Sums go through `scratch` at the right edge, and if the result is transposed. */
                const bool is_in_place = width == BLOCK && job.column_stride == 1;
                for (int i = 0; !is_in_place && inner && i < width; i++)
                    scratch[i] = result[i * job.column_stride];
                float *sums = is_in_place ? result : scratch;
                multiply_row(sums, inner ? sums : zeros, submatrix(left, row, 0), masks[row],
                             block);
                for (int i = 0; !is_in_place && i < width; i++)
                    result[i * job.column_stride] = scratch[i];
            }
        }
    }
}

static Matrix transpose(Matrix matrix) {
    return (Matrix){matrix.values, matrix.column_stride, matrix.row_stride};
}

void matmul(float *result, Matrix left, Matrix right, int64_t height, int64_t depth,
            int64_t width) {
    if (!height)
        return;
    Job job = {left, right, result, width, 1, height, depth, width, 0, 0};
    /* A row costs as much as BLOCK columns, however few it has. So a narrow result, such as a
     * critic's values, is computed as its transpose, with the same terms in the same order. */
    if (2 * width * ceil_div(height, BLOCK) < height * ceil_div(width, BLOCK) && width < BLOCK)
        job =
            (Job){transpose(right), transpose(left), result, 1, width, width, depth, height, 0, 0};
    /* Each tile copies its columns of the right operand, so the work is split by columns first. */
    const int64_t threads =
        min(thread_count(), ceil_div(height * depth * width, MIN_PRODUCTS_PER_THREAD));
    job.tile_width = ceil_div(ceil_div(job.width, BLOCK), threads) * BLOCK;
    const int64_t tiles_across = ceil_div(job.width, job.tile_width);
    const int64_t tiles_down =
        ceil_div(job.height, MAX_TILE_ROWS) * ceil_div(threads, tiles_across);
    job.tile_height = ceil_div(job.height, min(tiles_down, ceil_div(job.height, MIN_TILE_ROWS)));
    parallel_for(matmul_tile, &job, ceil_div(job.height, job.tile_height) * tiles_across);
}
