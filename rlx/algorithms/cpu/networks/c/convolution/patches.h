/* The distinct patches of some images, for each convolution: step 1 in network.c. */

#pragma once

#include "tables.h"

#define LAYERS 3

typedef struct {
    int64_t height, width;
} Size;

/* `reach` is the width of a kernel, in patches. */
static const struct {
    int64_t stride, reach, channels;
} SHAPES[LAYERS] = {{4, 2, 32}, {2, 2, 64}, {1, 3, 64}};

/* A pyramid of tables, in each of which rows stand in the order in which they first occurred.
 *
 * The first layer's patches are pixels, (channel, y, x). Those of the other layers, and on top the
 * images themselves, are windows: the patches of the layer below that they are computed from.
 */
typedef struct {
    int64_t channels;
    Size image, grids[LAYERS], windows[LAYERS];
    DistinctRows distinct[LAYERS];
    Table images;
} Patches;

void open_patches(Patches *patches, int64_t channels, Size image);
void close_patches(Patches *patches);

/* Takes images of shape (count, channels, height, width). Returns false if memory has run out. */
bool add_images(Patches *patches, const uint8_t *images, int64_t count);

static inline const Table *windows_over(const Patches *patches, int layer) {
    return layer + 1 < LAYERS ? &patches->distinct[layer + 1].table : &patches->images;
}
