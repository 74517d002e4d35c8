/* The first convolution of DataEfficientCNN. layers.h describes the arguments.
 *
 * Its patches do not overlap, so it is a linear layer with a row for each patch. The rows of a tile
 * follow each other, which makes the second convolution a linear layer with a row for each tile.
 */

#include <string.h>

#include "common.h"
#include "matmul.h"
#include "threads.h"

#define SIDE 5
#define TILE_SIDE (SIDE * SIDE)

typedef struct {
    TileConvolution layer;
    const uint8_t *images;
    int64_t count;
    float *outputs, *output_grad, *weight_grads, *bias_grads;
} Job;

INLINE int64_t patch_size(TileConvolution layer) { return layer.channels * SIDE * SIDE; }

INLINE int64_t patch_count(TileConvolution layer) {
    return (layer.height / TILE_SIDE) * (layer.width / TILE_SIDE) * SIDE * SIDE;
}

/* Copies the five patches that lie side by side in a tile, with the pixels scaled to [0, 1]. */
INLINE void cut_patch_row(float *patches, const uint8_t *corner, TileConvolution layer) {
    for (int64_t channel = 0; channel < layer.channels; channel++) {
        for (int y = 0; y < SIDE; y++, patches += SIDE) {
            const uint8_t *pixels = corner + (channel * layer.height + y) * layer.width;
            float line[TILE_SIDE];
#pragma GCC unroll 1 /* or GCC would unroll it, and then fail to vectorise it */
            for (int x = 0; x < TILE_SIDE; x++)
                line[x] = pixels[x] * (1 / 255.0f);
            for (int patch = 0; patch < SIDE; patch++)
                memcpy(patches + patch * patch_size(layer), line + patch * SIDE,
                       SIDE * sizeof(float));
        }
    }
}

/* Cuts an image into the scratch memory of a task, and returns that as (patch, pixel). */
INLINE Matrix cut_patches(const Job *job, int64_t part, int64_t image) {
    const TileConvolution layer = job->layer;
    const uint8_t *pixels = job->images + image * layer.channels * layer.height * layer.width;
    float *first = layer.patches + part * patch_count(layer) * patch_size(layer), *next = first;
    for (int64_t top = 0; top + TILE_SIDE <= layer.height; top += TILE_SIDE)
        for (int64_t left = 0; left + TILE_SIDE <= layer.width; left += TILE_SIDE)
            for (int64_t y = top; y < top + TILE_SIDE; y += SIDE, next += SIDE * patch_size(layer))
                cut_patch_row(next, pixels + y * layer.width + left, layer);
    return row_major(first, patch_size(layer));
}

VECTORISED static void forward_task(const void *argument, int64_t part) {
    const Job *job = argument;
    const TileConvolution layer = job->layer;
    const int64_t rows = patch_count(layer), depth = patch_size(layer);
    const Range images = split_range(job->count, part, layer.parts);
    for (int64_t image = images.start; image < images.start + images.count; image++) {
        float *restrict sums = job->outputs + image * rows * layer.units;
        gemm(sums, cut_patches(job, part, image), transposed(layer.weight, depth), rows, depth,
             layer.units);
        for (int64_t row = 0; row < rows; row++, sums += layer.units)
            for (int64_t unit = 0; unit < layer.units; unit++)
                sums[unit] = relu(sums[unit] + layer.bias[unit]);
    }
}

VECTORISED static void backward_task(const void *argument, int64_t part) {
    const Job *job = argument;
    const TileConvolution layer = job->layer;
    const int64_t rows = patch_count(layer), depth = patch_size(layer);
    const Range images = split_range(job->count, part, layer.parts);
    for (int64_t image = images.start; image < images.start + images.count; image++) {
        const float *outputs = job->outputs + image * rows * layer.units;
        float *restrict grad = job->output_grad + image * rows * layer.units;
        float *restrict bias_grad = job->bias_grads + image * layer.units;
        memset(bias_grad, 0, layer.units * sizeof(float));
        for (int64_t start = 0; start < rows * layer.units; start += layer.units) {
            for (int64_t unit = 0; unit < layer.units; unit++) {
                const float value = grad[start + unit];
                bias_grad[unit] += grad[start + unit] = outputs[start + unit] <= 0 ? 0 : value;
            }
        }
        gemm(job->weight_grads + image * layer.units * depth, transposed(grad, layer.units),
             cut_patches(job, part, image), layer.units, rows, depth);
    }
}

void tile_convolution_forward(const TileConvolution *layer, const uint8_t *images, int64_t count,
                              float *outputs) {
    parallel_for(forward_task, &(Job){*layer, images, count, .outputs = outputs}, layer->parts);
}

void tile_convolution_backward(const TileConvolution *layer, const uint8_t *images, int64_t count,
                               const float *outputs, float *output_grad, float *weight_grads,
                               float *bias_grads) {
    const Job job = {*layer,      images,       count,     (float *)outputs,
                     output_grad, weight_grads, bias_grads};
    parallel_for(backward_task, &job, layer->parts);
}
