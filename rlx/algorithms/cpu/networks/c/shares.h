/* A convolution takes two moves.
 *
 * One product gives each patch's share of an output, for every part of the kernel that it can lie
 * under. An output is then a sum of shares. Going back, a share gets the gradients of all the
 * outputs that it went into. This is the second move, in both directions.
 */

#pragma once

#include "patches.h"

typedef struct {
    float *shares;          /* (patch, part y, part x, channel) */
    float *outputs;         /* (window, y, x, channel) */
    const int32_t *windows; /* (window, y, x) */
    int64_t window_count;
    Size window;
    int layer;
} Sums;

static inline int64_t outputs_per_window(Size window, int layer) {
    return (window.height - SHAPES[layer].reach + 1) * (window.width - SHAPES[layer].reach + 1);
}

/* Written so that a NaN stays one. */
static inline float relu(float value) { return value < 0 ? 0 : value; }

/* Sets each output to the ReLU of the bias and its shares. */
void sum_shares(Sums sums, const float *bias);

/* Sets the shares of the first `patches` patches to the sums of the outputs that they go into. */
void spread_to_shares(Sums sums, int64_t patches);
