/* A matrix product that skips the zeros of its left side, as half or more of a ReLU's outputs are.
 *
 * Each sum is taken in one order, so neither threads nor alignment change a result.
 */

#include "product.h"

#include <stdbool.h>
#include <string.h>

#include "machine.h"
#include "threads.h"

/* A square of the right side stays in the first cache, a row of sums in registers, and a bit for
 * each of their terms in one word. */
#define BLOCK 64
#define FEWEST_ROWS 16
#define MOST_ROWS 256
#define FLOATS_PER_LINE 16
/* Multiplications that take about as long as handing them to another thread. */
#define FEWEST_TERMS 100000

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "mark_nonzero reads eight bytes as one little-endian word"
#endif

#define FOR_EACH_BIT(place, bits)                                                                  \
    for (uint64_t rest = (bits), place; rest && (place = __builtin_ctzll(rest), 1);                \
         rest &= rest - 1)

typedef Vector Row[BLOCK / LANES];

typedef struct {
    Matrix left, right;
    float *result;
    int64_t down, across; /* the result's steps */
    int64_t height, depth, width, tile_height, tile_width;
} Product;

INLINE Matrix starting_at(Matrix matrix, int64_t row, int64_t column) {
    matrix.values += row * matrix.down + column * matrix.across;
    return matrix;
}

/* Sets a bit for each value of each row that is not zero. Returns those that any row has. */
INLINE uint64_t mark_nonzero(uint64_t *marks, Matrix left, int height, int depth) {
    if (depth <= LANES) { /* Looking would take longer than multiplying. */
        for (int row = 0; row < height; row++)
            marks[row] = (1 << depth) - 1;
        return marks[0];
    }
    memset(marks, 0, height * sizeof *marks);
    if (left.across == 1) {
        for (int row = 0; row < height; row++) {
            uint8_t flags[BLOCK] = {0};
            for (int place = 0; place < depth; place++)
                flags[place] = left.values[row * left.down + place] != 0;
            for (int place = 0; place < BLOCK; place += 8) {
                uint64_t eight;
                memcpy(&eight, flags + place, 8);
                /* The product moves the low bit of each byte into the top byte. */
                marks[row] |= eight * 0x0102040810204080 >> 56 << place;
            }
        }
    } else {
        for (int place = 0; place < depth; place++) {
            for (int row = 0; row < height; row++)
                marks[row] |= (uint64_t)(left.values[row + place * left.across] != 0) << place;
        }
    }
    uint64_t any = 0;
    for (int row = 0; row < height; row++)
        any |= marks[row];
    return any;
}

/* Copies the marked rows of the right side's square, and asks the caches for the next square. */
INLINE void copy_square(Row *square, Matrix right, uint64_t marks, int width) {
    const int64_t step = right.across;
    if (width < BLOCK) {
        FOR_EACH_BIT (row, marks) {
            for (int part = 0; part < BLOCK / LANES; part++)
                square[row][part] = (Vector){0};
            for (int column = 0; column < width; column++)
                ((float *)square[row])[column] = *starting_at(right, row, column).values;
        }
    } else if (step == 1) {
        FOR_EACH_BIT (row, marks) {
            const float *from = starting_at(right, row, 0).values;
            for (int part = 0; part < BLOCK / LANES; part++)
                square[row][part] = ((const Vector *)from)[part];
            for (int column = 0; column < BLOCK; column += FLOATS_PER_LINE)
                __builtin_prefetch(from + BLOCK + column, 0, 2);
        }
    } else {
        for (int column = 0; column < BLOCK; column += LANES) {
            for (int lane = 0; lane < LANES; lane++)
                for (int row = 0; row < BLOCK; row += FLOATS_PER_LINE)
                    __builtin_prefetch(starting_at(right, row, BLOCK + column + lane).values, 0, 2);
            FOR_EACH_BIT (row, marks) {
                const float *from = starting_at(right, row, column).values;
                Vector gathered = {0};
                for (int lane = 0; lane < LANES; lane++)
                    gathered[lane] = from[lane * step];
                square[row][column / LANES] = gathered;
            }
        }
    }
}

INLINE void add_terms(float *to, const float *from, Matrix factors, uint64_t marks, Row *square) {
    Row sums;
    for (int part = 0; part < BLOCK / LANES; part++)
        sums[part] = ((const Vector *)from)[part];
    FOR_EACH_BIT (place, marks)
        for (int part = 0; part < BLOCK / LANES; part++)
            sums[part] += factors.values[place * factors.across] * square[place][part];
    for (int part = 0; part < BLOCK / LANES; part++)
        ((Vector *)to)[part] = sums[part];
}

VECTORISED static void multiply_tile(const void *job, int64_t tile) {
    static const float zeros[BLOCK];
    const Product whole = *(const Product *)job;
    const int64_t tiles_across = pieces(whole.width, whole.tile_width);
    const int64_t top = tile / tiles_across * whole.tile_height;
    const int64_t start = tile % tiles_across * whole.tile_width;
    const int64_t height = least(whole.tile_height, whole.height - top);
    const int64_t end = least(start + whole.tile_width, whole.width);
    Row square[BLOCK] __attribute__((aligned(64)));
    uint64_t marks[MOST_ROWS];
    float edge[BLOCK] = {0};

    for (int64_t inner = 0; inner < whole.depth; inner += BLOCK) {
        const Matrix left = starting_at(whole.left, top, inner);
        const uint64_t any = mark_nonzero(marks, left, height, least(BLOCK, whole.depth - inner));
        for (int64_t column = start; column < end; column += BLOCK) {
            const int width = least(BLOCK, end - column);
            copy_square(square, starting_at(whole.right, inner, column), any, width);
            for (int row = 0; row < height; row++) {
                float *result = whole.result + (top + row) * whole.down + column * whole.across;
                /* A row of sums would overrun the right edge, or belongs in a column. */
                const bool fits = width == BLOCK && whole.across == 1;
                for (int place = 0; !fits && inner && place < width; place++)
                    edge[place] = result[place * whole.across];
                float *sums = fits ? result : edge;
                add_terms(sums, inner ? sums : zeros, starting_at(left, row, 0), marks[row],
                          square);
                for (int place = 0; !fits && place < width; place++)
                    result[place * whole.across] = edge[place];
            }
        }
    }
}

static Matrix flipped(Matrix matrix) { return (Matrix){matrix.values, matrix.across, matrix.down}; }

void multiply(float *result, Matrix left, Matrix right, int64_t height, int64_t depth,
              int64_t width) {
    if (!height)
        return;
    Product whole = {left, right, result, width, 1, height, depth, width, 0, 0};
    /* A row costs as much as BLOCK columns, however few it has. So a narrow result, such as a
     * critic's values, is computed as its transpose, with the same terms in the same order. */
    if (2 * width * pieces(height, BLOCK) < height * pieces(width, BLOCK) && width < BLOCK)
        whole =
            (Product){flipped(right), flipped(left), result, 1, width, width, depth, height, 0, 0};
    /* Every tile copies its columns of the right side, so threads share out columns first. */
    const int64_t threads = least(thread_count(), pieces(height * depth * width, FEWEST_TERMS));
    whole.tile_width = pieces(pieces(whole.width, BLOCK), threads) * BLOCK;
    const int64_t tiles_across = pieces(whole.width, whole.tile_width);
    const int64_t tiles_down = pieces(whole.height, MOST_ROWS) * pieces(threads, tiles_across);
    whole.tile_height = pieces(whole.height, least(tiles_down, pieces(whole.height, FEWEST_ROWS)));
    run_tasks(multiply_tile, &whole, pieces(whole.height, whole.tile_height) * tiles_across);
}
