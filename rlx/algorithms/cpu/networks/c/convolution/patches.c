#include "patches.h"

#include <stdlib.h>
#include <string.h>

#include "../machine.h"

/* A line of a patch of pixels is one word. */
#define SIDE 4

INLINE int64_t area(Size size) { return size.height * size.width; }

void open_patches(Patches *patches, int64_t channels, Size image) {
    *patches = (Patches){.channels = channels, .image = image};
    /* A convolution ignores what is left over at the edges. */
    Size grid = patches->grids[0] = (Size){image.height / SIDE, image.width / SIDE};
    patches->distinct[0].table.width = channels * SIDE;
    for (int layer = 1; layer < LAYERS; layer++) {
        const int64_t stride = SHAPES[layer].stride, side = SHAPES[layer - 1].reach + stride - 1;
        grid = (Size){(grid.height - side) / stride + 1, (grid.width - side) / stride + 1};
        patches->grids[layer] = grid;
        patches->windows[layer - 1] = (Size){side, side};
        patches->distinct[layer].table.width = side * side;
    }
    patches->windows[LAYERS - 1] = grid;
    patches->images.width = area(grid);
}

void close_patches(Patches *patches) {
    for (int layer = 0; layer < LAYERS; layer++) {
        free(patches->distinct[layer].table.rows);
        free(patches->distinct[layer].slots);
    }
    free(patches->images.rows);
}

static void cut_pixels(const Patches *patches, const uint8_t *pixels, uint32_t *rows) {
    const Size image = patches->image, grid = patches->grids[0];
    const int64_t words = patches->channels * SIDE;
    for (int64_t y = 0; y < grid.height; y++, rows += grid.width * words) {
        for (int64_t channel = 0; channel < patches->channels; channel++) {
            const uint8_t *top = pixels + channel * area(image) + y * SIDE * image.width;
            for (int64_t x = 0; x < grid.width; x++)
                for (int line = 0; line < SIDE; line++)
                    memcpy(rows + x * words + channel * SIDE + line,
                           top + line * image.width + x * SIDE, SIDE);
        }
    }
}

INLINE void cut_windows(const Patches *patches, int layer, const int32_t *below, uint32_t *rows) {
    const int64_t stride = SHAPES[layer].stride, side = SHAPES[layer - 1].reach + stride - 1;
    const int64_t width = patches->grids[layer - 1].width;
    for (int64_t y = 0; y < patches->grids[layer].height; y++)
        for (int64_t x = 0; x < patches->grids[layer].width; x++)
            for (int64_t line = 0; line < side; line++, rows += side)
                memcpy(rows, below + (y * stride + line) * width + x * stride, 4 * side);
}

bool add_images(Patches *patches, const uint8_t *images, int64_t count) {
    /* The first layer has the most patches, and a window has no more than 9 words. */
    const int64_t most = area(patches->grids[0]);
    int32_t *numbers = malloc(4 * most * (1 + 9 + patches->channels * SIDE));
    bool has_memory = numbers && reserve(&patches->images, count);
    for (int64_t image = 0; image < count && has_memory; image++) {
        uint32_t *rows = (uint32_t *)numbers + most;
        for (int layer = 0; layer < LAYERS && has_memory; layer++) {
            if (layer)
                cut_windows(patches, layer, numbers, rows);
            else
                cut_pixels(patches, images + image * patches->channels * area(patches->image),
                           rows);
            has_memory = reserve_distinct(patches->distinct + layer, area(patches->grids[layer]));
            if (has_memory)
                number_rows(patches->distinct + layer, rows, area(patches->grids[layer]), numbers);
        }
        Table *top = &patches->images;
        memcpy(row_at(top, top->count++), numbers, 4 * top->width);
    }
    free(numbers);
    return has_memory;
}
