/* From the patches' shares to a convolution's outputs, and back: step 3 in network.c. */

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

/* Sets each output to the ReLU of the bias and its shares. */
void sum_shares(Sums sums, const float *bias);

/* Sets the shares of the first `patches` patches to the sums of the outputs that they go into. */
void spread_to_shares(Sums sums, int64_t patches);
