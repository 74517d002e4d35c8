/* The inner loops of the matrix products. matmul_kernels_avx512.c compiles this file again.
 *
 * A lane of a vector holds one whole sum, whose terms are added in a fixed order. So the width of
 * the vectors changes no result, and neither do threads or alignment.
 */

#include "matmul_kernels.h"

#include <string.h>

#include "common.h"

#ifdef USES_X86_VECTORS
#include <immintrin.h>
#endif

#define FLOATS_PER_CACHE_LINE 16
#define MIN_SPARSE_DEPTH 9
/* A packed matrix is a row of panels. The sums of PANEL_ROWS rows of a panel fit in registers. */
#define PANEL_VECTORS 4
#define PANEL (PANEL_VECTORS * LANES)
#define PANEL_ROWS 3

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "find_nonzero reads eight bytes as one little-endian word"
#endif

/* Loops over the positions `i` of the bits that are set. */
#define FOR_EACH_BIT(i, bits)                                                                      \
    for (uint64_t rest = (bits), i; rest && (i = __builtin_ctzll(rest), 1); rest &= rest - 1)

typedef Vector Row[BLOCK / LANES];

static const float zeros[BLOCK];

/* Returns sum + factor * terms. On x86 it is always rounded once. If that were left to the
 * compiler, it might fuse the two operations for one width of vectors and not for the other. */
VECTORISED INLINE Vector multiply_add(Vector sum, float factor, Vector terms) {
#if !defined(USES_X86_VECTORS)
    return sum + factor * terms;
#elif LANES == 8
    return _mm256_fmadd_ps(_mm256_set1_ps(factor), terms, sum);
#elif !defined(EMULATE_AVX512)
    return _mm512_fmadd_ps(_mm512_set1_ps(factor), terms, sum);
#else
    for (int lane = 0; lane < LANES; lane++)
        sum[lane] = __builtin_fmaf(factor, terms[lane], sum[lane]);
    return sum;
#endif
}

INLINE Matrix submatrix(Matrix matrix, int64_t row, int64_t column) {
    matrix.values += row * matrix.row_stride + column * matrix.column_stride;
    return matrix;
}

/* Sets bit i of masks[row] where left[row, i] is not zero. Returns the OR of all the masks. */
INLINE uint64_t find_nonzero(uint64_t *masks, Matrix left, int height, int depth) {
    if (depth <
        MIN_SPARSE_DEPTH) { /* Searching for zeros would take longer than multiplying them. */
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

INLINE void copy_row(Vector *to, const Vector *from) {
    for (int part = 0; part < BLOCK / LANES; part++)
        to[part] = from[part];
}

/* sums += factors[i] * block[i] */
VECTORISED INLINE void add_term(Row sums, Matrix factors, int64_t i, Row *block) {
    const float factor = factors.values[i * factors.column_stride];
    for (int part = 0; part < BLOCK / LANES; part++)
        sums[part] = multiply_add(sums[part], factor, block[i][part]);
}

/* to = from + factors @ block, over the terms that `mask` selects. */
VECTORISED INLINE void multiply_row(float *to, const float *from, Matrix factors, uint64_t mask,
                                    Row *block) {
    Row sums;
    copy_row(sums, (const Vector *)from);
    FOR_EACH_BIT (i, mask)
        add_term(sums, factors, i, block);
    copy_row((Vector *)to, sums);
}

/* Does the work of `multiply_row` for two rows of the result in turns. With 16 lanes, one row has
 * too few vectors to keep the processor busy while each waits for its last term. */
VECTORISED INLINE void multiply_two_rows(float *result, int64_t stride, bool is_first_block,
                                         Matrix factors, const uint64_t *masks, Row *block) {
    Row upper, lower;
    copy_row(upper, (const Vector *)(is_first_block ? zeros : result));
    copy_row(lower, (const Vector *)(is_first_block ? zeros : result + stride));
    const Matrix lower_factors = submatrix(factors, 1, 0);
    uint64_t upper_mask = masks[0], lower_mask = masks[1];
    for (; upper_mask && lower_mask; upper_mask &= upper_mask - 1, lower_mask &= lower_mask - 1) {
        add_term(upper, factors, __builtin_ctzll(upper_mask), block);
        add_term(lower, lower_factors, __builtin_ctzll(lower_mask), block);
    }
    FOR_EACH_BIT (i, upper_mask)
        add_term(upper, factors, i, block);
    FOR_EACH_BIT (i, lower_mask)
        add_term(lower, lower_factors, i, block);
    copy_row((Vector *)result, upper);
    copy_row((Vector *)(result + stride), lower);
}

VECTORISED static void multiply_tile(const void *argument, int64_t tile) {
    const MatmulJob job = *(const MatmulJob *)argument;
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
            /* Sums go through `scratch` at the right edge, and if the result is transposed. */
            const bool is_in_place = width == BLOCK && job.column_stride == 1;
            float *result = job.result + top * job.row_stride + column * job.column_stride;
            int row = 0;
            for (; LANES == 16 && is_in_place && row + 1 < height;
                 row += 2, result += 2 * job.row_stride)
                multiply_two_rows(result, job.row_stride, !inner, submatrix(left, row, 0),
                                  masks + row, block);
            for (; row < height; row++, result += job.row_stride) {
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

VECTORISED static void pack_panels(float *packed, Matrix right, int64_t depth, int64_t width) {
    for (int64_t start = 0; start < width; start += PANEL) {
        const int64_t columns = min(PANEL, width - start);
        for (int64_t i = 0; i < depth; i++, packed += PANEL) {
            const float *from = submatrix(right, i, start).values;
            for (int64_t column = 0; column < columns; column++)
                packed[column] = from[column * right.column_stride];
            for (int64_t column = columns; column < PANEL; column++)
                packed[column] = 0;
        }
    }
}

/* to[row] += left[row] @ panel. `count` must be a constant, for the sums to stay in registers. */
VECTORISED INLINE void multiply_panel(int count, float *const *to, const float *const *left,
                                      const Vector *panel, int64_t depth) {
    Vector sums[PANEL_ROWS][PANEL_VECTORS];
    for (int row = 0; row < count; row++)
        for (int part = 0; part < PANEL_VECTORS; part++)
            sums[row][part] = ((const Vector *)to[row])[part];
    for (int64_t i = 0; i < depth; i++, panel += PANEL_VECTORS)
        for (int part = 0; part < PANEL_VECTORS; part++)
            for (int row = 0; row < count; row++)
                sums[row][part] = multiply_add(sums[row][part], left[row][i], panel[part]);
    for (int row = 0; row < count; row++)
        for (int part = 0; part < PANEL_VECTORS; part++)
            ((Vector *)to[row])[part] = sums[row][part];
}

VECTORISED static void multiply_panels(float *result, const float *left, const float *packed,
                                       const int64_t *rows, int64_t count, int64_t depth,
                                       int64_t width) {
    float scratch[PANEL_ROWS][PANEL] = {0};
    for (int64_t start = 0; start < width; start += PANEL) {
        const Vector *panel = (const Vector *)(packed + start * depth);
        const int64_t columns = min(PANEL, width - start);
        for (int64_t first = 0; first < count; first += PANEL_ROWS) {
            const int height = min(PANEL_ROWS, count - first);
            const float *factors[PANEL_ROWS];
            float *results[PANEL_ROWS], *sums[PANEL_ROWS];
            for (int row = 0; row < height; row++) {
                factors[row] = left + rows[first + row] * depth;
                sums[row] = results[row] = result + rows[first + row] * width + start;
                if (columns < PANEL) /* At the right edge, the sums go through `scratch`. */
                    sums[row] = memcpy(scratch[row], results[row], columns * sizeof(float));
            }
            if (height == 1)
                multiply_panel(1, sums, factors, panel, depth);
            else if (height == 2)
                multiply_panel(2, sums, factors, panel, depth);
            else
                multiply_panel(PANEL_ROWS, sums, factors, panel, depth);
            for (int row = 0; columns < PANEL && row < height; row++)
                memcpy(results[row], scratch[row], columns * sizeof(float));
        }
    }
}

#if LANES == 16
const MatmulKernels avx512_kernels = {multiply_tile, pack_panels, multiply_panels};
#else
const MatmulKernels basic_kernels = {multiply_tile, pack_panels, multiply_panels};
#endif
