/* Finding the distinct patches of a set of images, for each convolution: step 1 in cnn.c. */

#pragma once

#include <stdbool.h>
#include <stdint.h>

/* NatureCNN's convolutions. `kernel_size` is counted in patches, whose side is the stride. */
#define N_CONV 3
static const struct {
    int64_t stride, kernel_size, channels;
} CONV[N_CONV] = {{4, 2, 32}, {2, 2, 64}, {1, 3, 64}};

typedef struct {
    int64_t height, width;
} Size;

/* A growing array of `count` rows, each of `width` four-byte words. */
typedef struct {
    void *rows;
    int64_t width, count, capacity;
} Table;

/* A table that holds each row once. A row's id is its index, in order of first occurrence. */
typedef struct {
    Table table;
    int32_t *slots; /* a hash table of 2^bits entries: 0 if free, else a row's id + 1 */
    int bits;
} RowSet;

/* The distinct patches of each convolution's input.
 *
 * A patch of the first layer is stored as pixels, (channel, y, x). A patch of a later layer is
 * stored as a window: the ids of the patches, one layer below, that it is computed from. So is each
 * whole image.
 */
typedef struct {
    int64_t channels;
    Size image;
    Size grids[N_CONV];   /* how many patches a layer's input has */
    Size windows[N_CONV]; /* how many of a layer's patches a window covers */
    RowSet distinct[N_CONV];
    Table images;
} Patches;

static inline void *table_row(const Table *table, int64_t index) {
    return (int32_t *)table->rows + index * table->width;
}

/* Makes room for `more` rows after the last. Returns false if out of memory. */
bool table_reserve(Table *table, int64_t more);

void patches_init(Patches *patches, int64_t channels, Size image);
void patches_free(Patches *patches);

/* images: (count, channels, height, width). Returns false if out of memory. */
bool patches_add_images(Patches *patches, const uint8_t *images, int64_t count);

/* Returns the windows over a layer's patches: the next layer's patches, or the images. */
static inline const Table *layer_windows(const Patches *patches, int layer) {
    return layer + 1 < N_CONV ? &patches->distinct[layer + 1].table : &patches->images;
}
