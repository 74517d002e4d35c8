/* The forward and backward pass of fully connected networks.
 *
 * An ensemble is some networks of one shape that get the same inputs. All their activations lie in
 * one array, by (layer, member, row, unit), and so do the gradients of those.
 */

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "machine.h"
#include "product.h"
#include "threads.h"

enum { IDENTITY, RELU, TANH, ELU, LEAKY_RELU };

#define LEAK 0.01f
/* Each task copies all the weights, which fewer rows would not repay. */
#define FEWEST_ROWS 32

/* As in torch, `weight` has a row for each output. */
typedef struct {
    const float *weight, *bias;
    float *weight_gradient, *bias_gradient;
    int64_t inputs, outputs, activation;
} Layer;

typedef struct {
    const Layer *layers; /* (member, layer) */
    int64_t members, depth;
} Ensemble;

/* Activations or their gradients, for `count` rows. */
typedef struct {
    float *values;
    int64_t count;
} Units;

typedef struct {
    Ensemble ensemble;
    const float *inputs;
    Units activations, gradients;
    float *input_gradient;
    int64_t parts; /* into which the work on one member is cut */
} Pass;

static float *units_at(Units units, Ensemble ensemble, int64_t layer, int64_t member, int64_t row) {
    int64_t before = member * ensemble.layers[layer].outputs;
    for (int64_t earlier = 0; earlier < layer; earlier++)
        before += ensemble.members * ensemble.layers[earlier].outputs;
    return units.values + before * units.count + row * ensemble.layers[layer].outputs;
}

static const float *inputs_at(const Pass *pass, int64_t layer, int64_t member, int64_t row) {
    return layer ? units_at(pass->activations, pass->ensemble, layer - 1, member, row)
                 : pass->inputs + row * pass->ensemble.layers[0].inputs;
}

static int64_t parts_for(Ensemble ensemble, int64_t rows) {
    return least(pieces(thread_count(), ensemble.members), pieces(rows, FEWEST_ROWS));
}

/* exp(x) - 1 in a form that the compiler can vectorise, for the range in which tanh and ELU vary.
 * With x = n ln 2 + r, exp(x) is 2^n exp(r), and r is small enough for a short series. */
INLINE float exp_minus_1(float x) {
    x = x < -20 ? -20 : x > 20 ? 20 : x;
    /* A float of this size has no bits for a fraction, and holds n + 127 in its lowest ones. */
    const float rounder = 0x1.8p23f + 127;
    union {
        float value;
        uint32_t bits;
    } power = {x * (float)M_LOG2E + rounder};
    const float n = power.value - rounder, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    power.bits <<= 23;
    const float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    const float series = r + r * r * (1 / 2.f + r * (1 / 6.f + r * tail));
    return power.value * series + (power.value - 1);
}

INLINE float activate(int activation, float x) {
    switch (activation) {
    case RELU:
        return relu(x);
    case TANH: {
        const float grown = exp_minus_1(2 * x);
        return grown / (grown + 2);
    }
    case ELU:
        return x > 0 ? x : exp_minus_1(x);
    case LEAKY_RELU:
        return x > 0 ? x : LEAK * x;
    }
    return x;
}

/* Turns the gradient of an activation's output into that of its input. */
INLINE float undo(int activation, float output, float gradient) {
    switch (activation) {
    case RELU:
        return output <= 0 ? 0 : gradient;
    case TANH:
        return gradient * (1 - output * output);
    case ELU:
        return output > 0 ? gradient : gradient * (output + 1);
    case LEAKY_RELU:
        return output > 0 ? gradient : LEAK * gradient;
    }
    return gradient;
}

/* Calls `function` with the activation as a constant, which leaves its loops without a branch. */
#define WITH_CONSTANT(activation, function, ...)                                                   \
    ((activation) == RELU         ? function(RELU, __VA_ARGS__)                                    \
     : (activation) == TANH       ? function(TANH, __VA_ARGS__)                                    \
     : (activation) == ELU        ? function(ELU, __VA_ARGS__)                                     \
     : (activation) == LEAKY_RELU ? function(LEAKY_RELU, __VA_ARGS__)                              \
                                  : function(IDENTITY, __VA_ARGS__))

INLINE void activate_rows(int activation, float *restrict sums, const Layer layer, int64_t rows) {
    for (int64_t row = 0; row < rows; row++, sums += layer.outputs)
        for (int64_t unit = 0; unit < layer.outputs; unit++)
            sums[unit] = activate(activation, sums[unit] + layer.bias[unit]);
}

INLINE void undo_rows(int activation, float *restrict gradient, const float *outputs,
                      const Layer layer, int64_t rows) {
    for (int64_t row = 0; row < rows; row++, gradient += layer.outputs, outputs += layer.outputs)
        for (int64_t unit = 0; unit < layer.outputs; unit++)
            gradient[unit] = undo(activation, outputs[unit], gradient[unit]);
}

VECTORISED static void forward_rows(const void *job, int64_t task) {
    const Pass *pass = job;
    const int64_t member = task / pass->parts;
    const Range rows = part_of(pass->activations.count, task % pass->parts, pass->parts);
    for (int64_t index = 0; index < pass->ensemble.depth; index++) {
        const Layer layer = pass->ensemble.layers[member * pass->ensemble.depth + index];
        float *sums = units_at(pass->activations, pass->ensemble, index, member, rows.start);
        multiply(sums, by_rows(inputs_at(pass, index, member, rows.start), layer.inputs),
                 transposed(layer.weight, layer.inputs), rows.count, layer.inputs, layer.outputs);
        WITH_CONSTANT(layer.activation, activate_rows, sums, layer, rows.count);
    }
}

VECTORISED static void backward_rows(const void *job, int64_t task) {
    const Pass *pass = job;
    const Ensemble ensemble = pass->ensemble;
    const int64_t member = task / pass->parts, count = pass->gradients.count;
    const Range rows = part_of(count, task % pass->parts, pass->parts);
    for (int64_t index = ensemble.depth - 1; index >= 0; index--) {
        const Layer layer = ensemble.layers[member * ensemble.depth + index];
        float *gradient = units_at(pass->gradients, ensemble, index, member, rows.start);
        const float *outputs = units_at(pass->activations, ensemble, index, member, rows.start);
        WITH_CONSTANT(layer.activation, undo_rows, gradient, outputs, layer, rows.count);
        if (!index && !pass->input_gradient)
            break;
        float *below = index ? units_at(pass->gradients, ensemble, index - 1, member, rows.start)
                             : pass->input_gradient + (member * count + rows.start) * layer.inputs;
        multiply(below, by_rows(gradient, layer.outputs), by_rows(layer.weight, layer.inputs),
                 rows.count, layer.outputs, layer.inputs);
    }
}

/* Stores the gradients of the weights of some of each layer's outputs. */
VECTORISED static void store_gradients(const void *job, int64_t task) {
    const Pass *pass = job;
    const int64_t member = task / pass->parts, count = pass->gradients.count;
    for (int64_t index = 0; index < pass->ensemble.depth; index++) {
        const Layer layer = pass->ensemble.layers[member * pass->ensemble.depth + index];
        const Range own = part_of(layer.outputs, task % pass->parts, pass->parts);
        const float *gradient = units_at(pass->gradients, pass->ensemble, index, member, 0);
        gradient += own.start;
        multiply(layer.weight_gradient + own.start * layer.inputs,
                 transposed(gradient, layer.outputs),
                 by_rows(inputs_at(pass, index, member, 0), layer.inputs), own.count, count,
                 layer.inputs);
        float *restrict sums = memset(layer.bias_gradient + own.start, 0, 4 * own.count);
        for (int64_t row = 0; row < count; row++, gradient += layer.outputs)
            for (int64_t unit = 0; unit < own.count; unit++)
                sums[unit] += gradient[unit];
    }
}

/* Fills in the `activations` for `count` rows of `inputs`. The outputs are the last of them. */
EXPORTED void dense_forward(const Ensemble *ensemble, const float *inputs, float *activations,
                            int64_t count) {
    const Pass pass = {*ensemble, inputs, {activations, count}, .parts = parts_for(*ensemble, count)};
    run_tasks(forward_rows, &pass, ensemble->members * pass.parts);
}

/* Goes back through the first `rows` of a forward pass over `count`. `gradients` has room for those
 * of all their activations, and ends in that of the outputs. Stores those of the `weights` if asked,
 * and each member's `input_gradient` unless that is null. */
EXPORTED void dense_backward(const Ensemble *ensemble, const float *inputs, float *activations,
                             int64_t count, float *gradients, int64_t rows, bool weights,
                             float *input_gradient) {
    const Pass pass = {*ensemble,         inputs,         {activations, count},
                       {gradients, rows}, input_gradient, parts_for(*ensemble, rows)};
    run_tasks(backward_rows, &pass, ensemble->members * pass.parts);
    if (weights)
        run_tasks(store_gradients, &pass, ensemble->members * pass.parts);
}
