/* A matrix product that keeps the sums of several rows in registers, and skips no zeros.
 *
 * Each value that is loaded from the right operand then serves several rows. matmul.c cannot do
 * that, since each row has its zeros elsewhere. Both add the terms of a sum in the same order.
 */

#include "gemm.h"

#include "common.h"
#include "threads.h"

/* A tile of the result takes 12 of the 16 vector registers. */
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define TILE_COLUMNS (TILE_VECTORS * LANES)
/* The right operand is copied in panels of this many rows, and of a tile's width. */
#define PANEL_ROWS 64
/* This many multiplications take about as long as handing them to another thread. */
#define MIN_PRODUCTS_PER_THREAD 200000

typedef Vector TileRow[TILE_VECTORS];

typedef struct {
    Matrix left, right;
    float *result;
    int64_t row_stride, column_stride; /* of the result */
    int64_t height, depth, width, parts;
} Job;

/* Copies a panel, and fills any columns beyond `width` with zeros. */
INLINE void pack_panel(TileRow *panel, Matrix right, int64_t depth, int64_t width) {
    if (width < TILE_COLUMNS) {
        for (int64_t i = 0; i < depth; i++)
            for (int part = 0; part < TILE_VECTORS; part++)
                panel[i][part] = (Vector){0};
        for (int64_t column = 0; column < width; column++)
            for (int64_t i = 0; i < depth; i++)
                ((float *)panel[i])[column] =
                    right.values[i * right.row_stride + column * right.column_stride];
    } else if (right.column_stride == 1) {
        for (int64_t i = 0; i < depth; i++)
            for (int part = 0; part < TILE_VECTORS; part++)
                panel[i][part] = ((const Vector *)(right.values + i * right.row_stride))[part];
    } else {
        for (int part = 0; part < TILE_VECTORS; part++) {
            const float *columns = right.values + part * LANES * right.column_stride;
            for (int64_t i = 0; i < depth; i++) {
                Vector gathered = {0};
                for (int lane = 0; lane < LANES; lane++)
                    gathered[lane] = columns[i + lane * right.column_stride];
                panel[i][part] = gathered;
            }
        }
    }
}

/* tile = left @ panel, plus the tile's values if `accumulate`. `rows` must be a constant. */
INLINE void multiply_rows(int rows, float *tile, int64_t stride, Matrix left, TileRow *panel,
                          int64_t depth, bool accumulate) {
    TileRow sums[TILE_ROWS];
    for (int row = 0; row < rows; row++)
        for (int part = 0; part < TILE_VECTORS; part++)
            sums[row][part] = accumulate ? ((Vector *)(tile + row * stride))[part] : (Vector){0};
    for (int64_t i = 0; i < depth; i++, left.values += left.column_stride)
        for (int row = 0; row < rows; row++)
            for (int part = 0; part < TILE_VECTORS; part++)
                sums[row][part] += left.values[row * left.row_stride] * panel[i][part];
    for (int row = 0; row < rows; row++)
        for (int part = 0; part < TILE_VECTORS; part++)
            ((Vector *)(tile + row * stride))[part] = sums[row][part];
}

INLINE void multiply_tile(int64_t rows, float *tile, int64_t stride, Matrix left, TileRow *panel,
                          int64_t depth, bool accumulate) {
    if (rows == 6)
        multiply_rows(6, tile, stride, left, panel, depth, accumulate);
    else if (rows == 5)
        multiply_rows(5, tile, stride, left, panel, depth, accumulate);
    else if (rows == 4)
        multiply_rows(4, tile, stride, left, panel, depth, accumulate);
    else if (rows == 3)
        multiply_rows(3, tile, stride, left, panel, depth, accumulate);
    else if (rows == 2)
        multiply_rows(2, tile, stride, left, panel, depth, accumulate);
    else
        multiply_rows(1, tile, stride, left, panel, depth, accumulate);
}

/* Adds one panel's terms to `width` columns of the result, in all rows. */
INLINE void multiply_panel(const Job job, TileRow *panel, int64_t inner, int64_t depth,
                           int64_t column, int64_t width) {
    Matrix left = job.left;
    left.values += inner * left.column_stride;
    float *tile = job.result + column * job.column_stride;
    for (int64_t top = 0; top < job.height; top += TILE_ROWS) {
        const int64_t rows = min(TILE_ROWS, job.height - top);
        if (width == TILE_COLUMNS && job.column_stride == 1) {
            multiply_tile(rows, tile, job.row_stride, left, panel, depth, inner);
        } else { /* Sums go through `scratch` at the right edge, and if the result is transposed. */
            float scratch[TILE_ROWS][TILE_COLUMNS] = {{0}};
            for (int64_t row = 0; inner && row < rows; row++)
                for (int64_t i = 0; i < width; i++)
                    scratch[row][i] = tile[row * job.row_stride + i * job.column_stride];
            multiply_tile(rows, (float *)scratch, TILE_COLUMNS, left, panel, depth, inner);
            for (int64_t row = 0; row < rows; row++)
                for (int64_t i = 0; i < width; i++)
                    tile[row * job.row_stride + i * job.column_stride] = scratch[row][i];
        }
        left.values += TILE_ROWS * left.row_stride;
        tile += TILE_ROWS * job.row_stride;
    }
}

VECTORISED static void gemm_columns(const void *argument, int64_t part) {
    const Job job = *(const Job *)argument;
    const Range panels = split_range(ceil_div(job.width, TILE_COLUMNS), part, job.parts);
    TileRow panel[PANEL_ROWS] __attribute__((aligned(64)));
    for (int64_t inner = 0; inner < job.depth; inner += PANEL_ROWS) {
        const int64_t depth = min(PANEL_ROWS, job.depth - inner);
        for (int64_t index = panels.start; index < panels.start + panels.count; index++) {
            const int64_t column = index * TILE_COLUMNS;
            const int64_t width = min(TILE_COLUMNS, job.width - column);
            Matrix right = job.right;
            right.values += inner * right.row_stride + column * right.column_stride;
            pack_panel(panel, right, depth, width);
            multiply_panel(job, panel, inner, depth, column, width);
        }
    }
}

static Matrix swap_axes(Matrix matrix) {
    return (Matrix){matrix.values, matrix.column_stride, matrix.row_stride};
}

void gemm(float *result, Matrix left, Matrix right, int64_t height, int64_t depth, int64_t width) {
    if (!height)
        return;
    Job job = {left, right, result, width, 1, height, depth, width, 0};
    /* A narrow result, such as the gradient of a first layer's weights, would leave much of each
     * tile unused. So it is computed as its transpose, if that operand is quick to copy. */
    if (width < 2 * TILE_COLUMNS && width < height && left.row_stride == 1)
        job = (Job){swap_axes(right), swap_axes(left), result, 1, width, width, depth, height, 0};
    job.parts = min(min(thread_count(), ceil_div(job.width, TILE_COLUMNS)),
                    ceil_div(height * depth * width, MIN_PRODUCTS_PER_THREAD));
    parallel_for(gemm_columns, &job, job.parts);
}
