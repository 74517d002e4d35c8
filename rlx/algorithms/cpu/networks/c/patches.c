#include "patches.h"

#include <stdlib.h>
#include <string.h>

#include "common.h"

/* ---- Tables and sets of rows ---- */

/* A first batch of more words than this is probably the only one, and gets no spare capacity. */
#define LARGE_BATCH 500000
#define CACHE_LINE 64
#define GOLDEN_RATIO 0x9E3779B97F4A7C15

bool table_reserve(Table *table, int64_t more) {
    const int64_t needed = table->count + more, row_bytes = 4 * table->width;
    if (needed <= table->capacity)
        return true;
    const int64_t initial = needed * table->width > LARGE_BATCH ? needed : 5 * needed;
    const int64_t capacity = table->count ? 2 * needed : initial;
    void *rows;
    if (posix_memalign(&rows, CACHE_LINE, capacity * row_bytes))
        return false;
    if (table->count)
        memcpy(rows, table->rows, table->count * row_bytes);
    free(table->rows);
    table->rows = rows;
    table->capacity = capacity;
    return true;
}

/* Returns the slot that holds this row, or else the free slot where it belongs. */
INLINE int32_t *find_slot(const RowSet *set, const uint32_t *row, int64_t width) {
    uint64_t hash = 0;
    for (int64_t i = 0; i < width; i++)
        hash = (hash << 23 | hash >> 41) + row[i] * GOLDEN_RATIO;
    uint64_t slot = (hash ^ hash >> 32) * GOLDEN_RATIO >> (64 - set->bits);
    for (; set->slots[slot]; slot = (slot + 1) & (((uint64_t)1 << set->bits) - 1))
        if (!memcmp(table_row(&set->table, set->slots[slot] - 1), row, 4 * width))
            break;
    return set->slots + slot;
}

static bool set_reserve(RowSet *set, int64_t more) {
    Table *table = &set->table;
    if (!table_reserve(table, more))
        return false;
    /* Searches stay short while half of the slots are free. */
    if (2 * (table->count + more) <= (int64_t)1 << set->bits && set->slots)
        return true;
    const int bits = 66 - __builtin_clzll(table->count + more);
    int32_t *slots = calloc((int64_t)1 << bits, sizeof *slots);
    if (!slots)
        return false;
    free(set->slots);
    set->slots = slots;
    set->bits = bits;
    for (int64_t index = 0; index < table->count; index++)
        *find_slot(set, table_row(table, index), table->width) = index + 1;
    return true;
}

INLINE void insert_rows(RowSet *set, const uint32_t *rows, int64_t count, int32_t *ids,
                        int64_t width) {
    for (int64_t index = 0; index < count; index++, rows += width) {
        int32_t *slot = find_slot(set, rows, width);
        if (!*slot) {
            memcpy(table_row(&set->table, set->table.count), rows, 4 * width);
            *slot = ++set->table.count;
        }
        ids[index] = *slot - 1;
    }
}

/* Adds the rows that are not in the set yet, and writes the id of each of the `count` rows. */
static void set_insert(RowSet *set, const uint32_t *rows, int64_t count, int32_t *ids) {
    /* Atari's patches get a copy of the loop that knows their width. */
    if (set->table.width == 16)
        insert_rows(set, rows, count, ids, 16);
    else
        insert_rows(set, rows, count, ids, set->table.width);
}

/* ---- Cutting images into patches ---- */

/* The first layer's stride. One line of a patch of pixels is therefore one word. */
#define PATCH_SIDE 4

INLINE int64_t area(Size size) { return size.height * size.width; }

void patches_init(Patches *patches, int64_t channels, Size image) {
    *patches = (Patches){.channels = channels, .image = image};
    /* A convolution ignores what is left over at the edges. */
    Size grid = patches->grids[0] = (Size){image.height / PATCH_SIDE, image.width / PATCH_SIDE};
    patches->distinct[0].table.width = channels * PATCH_SIDE;
    for (int layer = 1; layer < N_CONV; layer++) {
        const int64_t stride = CONV[layer].stride, side = CONV[layer - 1].kernel_size + stride - 1;
        grid = (Size){(grid.height - side) / stride + 1, (grid.width - side) / stride + 1};
        patches->grids[layer] = grid;
        patches->windows[layer - 1] = (Size){side, side};
        patches->distinct[layer].table.width = side * side;
    }
    patches->windows[N_CONV - 1] = grid;
    patches->images.width = area(grid);
}

void patches_free(Patches *patches) {
    for (int layer = 0; layer < N_CONV; layer++) {
        free(patches->distinct[layer].table.rows);
        free(patches->distinct[layer].slots);
    }
    free(patches->images.rows);
}

/* Copies one image's pixels into `rows`, a row for each patch. */
static void cut_pixels(const Patches *patches, const uint8_t *pixels, uint32_t *rows) {
    const Size image = patches->image, grid = patches->grids[0];
    const int64_t words = patches->channels * PATCH_SIDE;
    for (int64_t y = 0; y < grid.height; y++, rows += grid.width * words) {
        for (int64_t channel = 0; channel < patches->channels; channel++) {
            const uint8_t *start = pixels + channel * area(image) + y * PATCH_SIDE * image.width;
            for (int64_t x = 0; x < grid.width; x++)
                for (int line = 0; line < PATCH_SIDE; line++)
                    memcpy(rows + x * words + channel * PATCH_SIDE + line,
                           start + line * image.width + x * PATCH_SIDE, PATCH_SIDE);
        }
    }
}

/* Copies the patch ids of the layer `below` into `rows`, a row for each window. */
INLINE void cut_windows(const Patches *patches, int layer, const int32_t *below, uint32_t *rows) {
    const int64_t stride = CONV[layer].stride, side = CONV[layer - 1].kernel_size + stride - 1;
    const int64_t width = patches->grids[layer - 1].width;
    for (int64_t y = 0; y < patches->grids[layer].height; y++)
        for (int64_t x = 0; x < patches->grids[layer].width; x++)
            for (int64_t line = 0; line < side; line++, rows += side)
                memcpy(rows, below + (y * stride + line) * width + x * stride, 4 * side);
}

bool patches_add_images(Patches *patches, const uint8_t *images, int64_t count) {
    /* The first layer has the most patches, and a window has no more than 9 words. */
    const int64_t max_patches = area(patches->grids[0]);
    int32_t *ids = malloc(4 * max_patches * (1 + 9 + patches->channels * PATCH_SIDE));
    bool has_memory = ids && table_reserve(&patches->images, count);
    for (int64_t image = 0; image < count && has_memory; image++) {
        uint32_t *rows = (uint32_t *)ids + max_patches;
        for (int layer = 0; layer < N_CONV && has_memory; layer++) {
            if (layer)
                cut_windows(patches, layer, ids, rows);
            else
                cut_pixels(patches, images + image * patches->channels * area(patches->image),
                           rows);
            has_memory = set_reserve(patches->distinct + layer, area(patches->grids[layer]));
            if (has_memory)
                set_insert(patches->distinct + layer, rows, area(patches->grids[layer]), ids);
        }
        Table *table = &patches->images;
        memcpy(table_row(table, table->count++), ids, 4 * table->width);
    }
    free(ids);
    return has_memory;
}
