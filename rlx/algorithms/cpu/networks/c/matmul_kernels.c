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

/* Returns a word whose bit i is set where values[i] is not zero. */
VECTORISED INLINE uint64_t nonzero_bits(const float *values, int count) {
    uint64_t bits = 0;
    int i = 0;
#ifdef USES_X86_VECTORS
    for (; i + 8 <= count; i += 8) {
        const __m256 is_nonzero =
            _mm256_cmp_ps(_mm256_loadu_ps(values + i), _mm256_setzero_ps(), _CMP_NEQ_UQ);
        bits |= (uint64_t)_mm256_movemask_ps(is_nonzero) << i;
    }
#endif
    for (; i < count; i++)
        bits |= (uint64_t)(values[i] != 0) << i;
    return bits;
}

/* Sets bit i of masks[row] where left[row, i] is not zero. Returns the OR of all the masks. */
VECTORISED INLINE uint64_t find_nonzero(uint64_t *masks, Matrix left, int height, int depth) {
    if (depth <
        MIN_SPARSE_DEPTH) { /* Searching for zeros would take longer than multiplying them. */
        for (int row = 0; row < height; row++)
            masks[row] = (1 << depth) - 1;
        return masks[0];
    }
    memset(masks, 0, height * sizeof *masks);
    if (left.column_stride == 1) {
        for (int row = 0; row < height; row++)
            masks[row] = depth == BLOCK /* A constant count is unrolled. */
                             ? nonzero_bits(left.values + row * left.row_stride, BLOCK)
                             : nonzero_bits(left.values + row * left.row_stride, depth);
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

/* Copies LANES columns of a transposed matrix, in the rows that `mask` selects or lies between. Row
 * i goes to to[i * stride]. */
VECTORISED INLINE void gather_columns(Vector *to, int64_t stride, Matrix matrix, uint64_t mask) {
    const int64_t step = matrix.column_stride;
#if defined(USES_X86_VECTORS) && LANES == 8
    /* Four rows at a time, by transposing two squares of 4 x 4, one in each half of the vectors. */
    const int end = mask ? (64 - __builtin_clzll(mask)) / 4 * 4 : 0;
    for (int row = 0; row < end; row += 4) {
        const float *from = matrix.values + row;
        __m256 in[4];
        for (int k = 0; k < 4; k++)
            in[k] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from + k * step)),
                                         _mm_loadu_ps(from + (k + 4) * step), 1);
        const __m256 low01 = _mm256_unpacklo_ps(in[0], in[1]),
                     low23 = _mm256_unpacklo_ps(in[2], in[3]);
        const __m256 high01 = _mm256_unpackhi_ps(in[0], in[1]),
                     high23 = _mm256_unpackhi_ps(in[2], in[3]);
        to[row * stride] = _mm256_shuffle_ps(low01, low23, 0x44);
        to[(row + 1) * stride] = _mm256_shuffle_ps(low01, low23, 0xEE);
        to[(row + 2) * stride] = _mm256_shuffle_ps(high01, high23, 0x44);
        to[(row + 3) * stride] = _mm256_shuffle_ps(high01, high23, 0xEE);
    }
    mask = end < 64 ? mask >> end << end : 0;
#endif
    FOR_EACH_BIT (row, mask) {
        Vector gathered = {0};
        for (int lane = 0; lane < LANES; lane++)
            gathered[lane] = matrix.values[row + lane * step];
        to[row * stride] = gathered;
    }
}

/* Copies the rows that `mask` selects from a block of `right`, and prefetches the next block. */
VECTORISED INLINE void pack_block(Row *block, Matrix right, uint64_t mask, int width) {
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
            gather_columns(&block[0][column / LANES], BLOCK / LANES, submatrix(right, 0, column),
                           mask);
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

/* ---- gemm: each value that is loaded from the right operand serves several rows ---- */

/* A tile of the result takes 12 vector registers. */
#define GEMM_ROWS 6
#define GEMM_VECTORS 2
#define GEMM_COLUMNS (GEMM_VECTORS * LANES)

typedef Vector GemmRow[GEMM_VECTORS];

INLINE uint64_t low_bits(int64_t count) { return UINT64_MAX >> (64 - count); }

/* Copies a panel, and fills any columns beyond `width` with zeros. */
VECTORISED INLINE void gemm_pack(GemmRow *panel, Matrix right, int64_t depth, int64_t width) {
    if (width < GEMM_COLUMNS) {
        for (int64_t i = 0; i < depth; i++)
            for (int part = 0; part < GEMM_VECTORS; part++)
                panel[i][part] = (Vector){0};
        for (int64_t column = 0; column < width; column++)
            for (int64_t i = 0; i < depth; i++)
                ((float *)panel[i])[column] =
                    right.values[i * right.row_stride + column * right.column_stride];
    } else if (right.column_stride == 1) {
        for (int64_t i = 0; i < depth; i++)
            for (int part = 0; part < GEMM_VECTORS; part++)
                panel[i][part] = ((const Vector *)(right.values + i * right.row_stride))[part];
    } else {
        for (int part = 0; part < GEMM_VECTORS; part++)
            gather_columns(&panel[0][part], GEMM_VECTORS, submatrix(right, 0, part * LANES),
                           low_bits(depth));
    }
}

/* tile = left @ panel, plus the tile's values if `accumulate`. `rows` must be a constant. */
VECTORISED INLINE void gemm_rows(int rows, float *tile, int64_t stride, Matrix left, GemmRow *panel,
                                 int64_t depth, bool accumulate) {
    /* GCC keeps these in registers only if their type is not Vector, which may alias anything. */
    float __attribute__((vector_size(sizeof(Vector)))) sums[GEMM_ROWS][GEMM_VECTORS];
    for (int row = 0; row < rows; row++)
        for (int part = 0; part < GEMM_VECTORS; part++)
            sums[row][part] = accumulate ? ((Vector *)(tile + row * stride))[part] : (Vector){0};
    for (int64_t i = 0; i < depth; i++, left.values += left.column_stride) {
        for (int row = 0; row < rows; row++) {
            const float factor = left.values[row * left.row_stride];
            for (int part = 0; part < GEMM_VECTORS; part++)
                sums[row][part] = multiply_add(sums[row][part], factor, panel[i][part]);
        }
    }
    for (int row = 0; row < rows; row++)
        for (int part = 0; part < GEMM_VECTORS; part++)
            ((Vector *)(tile + row * stride))[part] = sums[row][part];
}

VECTORISED INLINE void gemm_tile(int64_t rows, float *tile, int64_t stride, Matrix left,
                                 GemmRow *panel, int64_t depth, bool accumulate) {
    if (rows == 6)
        gemm_rows(6, tile, stride, left, panel, depth, accumulate);
    else if (rows == 5)
        gemm_rows(5, tile, stride, left, panel, depth, accumulate);
    else if (rows == 4)
        gemm_rows(4, tile, stride, left, panel, depth, accumulate);
    else if (rows == 3)
        gemm_rows(3, tile, stride, left, panel, depth, accumulate);
    else if (rows == 2)
        gemm_rows(2, tile, stride, left, panel, depth, accumulate);
    else
        gemm_rows(1, tile, stride, left, panel, depth, accumulate);
}

/* Adds one panel's terms to `width` columns of the result, in all rows. */
VECTORISED INLINE void gemm_panel(const MatmulJob job, GemmRow *panel, int64_t inner, int64_t depth,
                                  int64_t column, int64_t width) {
    Matrix left = submatrix(job.left, 0, inner);
    float *tile = job.result + column * job.column_stride;
    for (int64_t top = 0; top < job.height; top += GEMM_ROWS) {
        const int64_t rows = min(GEMM_ROWS, job.height - top);
        if (width == GEMM_COLUMNS && job.column_stride == 1) {
            gemm_tile(rows, tile, job.row_stride, left, panel, depth, inner);
        } else { /* Sums go through `scratch` at the right edge, and if the result is transposed. */
            float scratch[GEMM_ROWS][GEMM_COLUMNS] = {{0}};
            for (int64_t row = 0; inner && row < rows; row++)
                for (int64_t i = 0; i < width; i++)
                    scratch[row][i] = tile[row * job.row_stride + i * job.column_stride];
            gemm_tile(rows, (float *)scratch, GEMM_COLUMNS, left, panel, depth, inner);
            for (int64_t row = 0; row < rows; row++)
                for (int64_t i = 0; i < width; i++)
                    tile[row * job.row_stride + i * job.column_stride] = scratch[row][i];
        }
        left.values += GEMM_ROWS * left.row_stride;
        tile += GEMM_ROWS * job.row_stride;
    }
}

VECTORISED static void gemm_columns(const void *argument, int64_t task) {
    const MatmulJob job = *(const MatmulJob *)argument;
    const int64_t start = task * job.tile_width, end = min(start + job.tile_width, job.width);
    GemmRow panel[BLOCK] __attribute__((aligned(64)));
    for (int64_t inner = 0; inner < job.depth; inner += BLOCK) {
        const int64_t depth = min(BLOCK, job.depth - inner);
        for (int64_t column = start; column < end; column += GEMM_COLUMNS) {
            const int64_t width = min(GEMM_COLUMNS, end - column);
            gemm_pack(panel, submatrix(job.right, inner, column), depth, width);
            gemm_panel(job, panel, inner, depth, column, width);
        }
    }
}

#if LANES == 16
const MatmulKernels avx512_kernels = {multiply_tile, gemm_columns, pack_panels, multiply_panels};
#else
const MatmulKernels basic_kernels = {multiply_tile, gemm_columns, pack_panels, multiply_panels};
#endif
