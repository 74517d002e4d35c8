/* The forward and backward pass of fully connected networks.
 *
 * An ensemble is some networks of one shape that get the same inputs. All their activations lie in
 * one array, by (layer, member, row, unit), and so do the gradients of those.
 */

#include <stdbool.h>
#include <string.h>

#include "exponential.h"
#include "machine.h"
#include "product.h"
#include "threads.h"

enum { IDENTITY, RELU, TANH, ELU, LEAKY_RELU };

#define LEAK 0.01f
/* Each task copies all the weights, which fewer rows would not repay. */
#define FEWEST_ROWS 32
/* For no more rows or outputs than this, `multiply` would mostly be copying. */
#define FEW 4

/* As in torch, `weight` has a row for each output. */
typedef struct {
    const float *weight, *bias;
    float *weight_gradient, *bias_gradient;
    int64_t inputs, outputs, activation;
} Layer;

/* An ensemble, and its memory for a batch of `count` rows. */
typedef struct {
    const Layer *layers; /* (member, layer) */
    int64_t members, depth, count;
    int64_t is_acting; /* Only then may a row's rounding depend on the number of rows. */
    float *inputs, *activations, *gradients, *input_gradient;
} Pass;

typedef struct {
    Pass pass;
    int64_t rows, parts; /* The work on each member's first `rows` is cut into `parts`. */
    bool reaches_inputs;
} Job;

static Job job_for(const Pass *pass, int64_t rows, bool reaches_inputs) {
    const int64_t parts = least(pieces(thread_count(), pass->members), pieces(rows, FEWEST_ROWS));
    return (Job){*pass, rows, parts, reaches_inputs};
}

/* The place of a row among the activations, or among their gradients. */
static int64_t place(const Pass *pass, int64_t layer, int64_t member, int64_t row) {
    int64_t before = member * pass->layers[layer].outputs;
    for (int64_t earlier = 0; earlier < layer; earlier++)
        before += pass->members * pass->layers[earlier].outputs;
    return before * pass->count + row * pass->layers[layer].outputs;
}

static const float *inputs_at(const Pass *pass, int64_t layer, int64_t member, int64_t row) {
    return layer ? pass->activations + place(pass, layer - 1, member, row)
                 : pass->inputs + row * pass->layers[0].inputs;
}

INLINE float activate(int activation, float x) {
    switch (activation) {
    case RELU:
        return relu(x);
    case TANH:
        return hyperbolic_tangent(x);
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

INLINE float dot(const float *left, const float *right, int64_t length) {
    Vector sums = {0};
    int64_t at = 0;
    for (; at + LANES <= length; at += LANES)
        sums += *(const Vector *)(left + at) * *(const Vector *)(right + at);
    float sum = 0;
    for (int lane = 0; lane < LANES / 2; lane++)
        sum += sums[lane] + sums[lane + LANES / 2];
    for (; at < length; at++)
        sum += left[at] * right[at];
    return sum;
}

VECTORISED static void forward_rows(const void *whole, int64_t task) {
    const Job *job = whole;
    const Pass *pass = &job->pass;
    const int64_t member = task / job->parts;
    const Range rows = part_of(job->rows, task % job->parts, job->parts);
    for (int64_t index = 0; index < pass->depth; index++) {
        const Layer layer = pass->layers[member * pass->depth + index];
        const float *inputs = inputs_at(pass, index, member, rows.start);
        float *sums = pass->activations + place(pass, index, member, rows.start);
        if (layer.outputs <= FEW || (pass->is_acting && pass->count <= FEW)) {
            for (int64_t row = 0; row < rows.count; row++, inputs += layer.inputs)
                for (int64_t unit = 0; unit < layer.outputs; unit++)
                    sums[row * layer.outputs + unit] =
                        dot(inputs, layer.weight + unit * layer.inputs, layer.inputs);
        } else {
            multiply(sums, by_rows(inputs, layer.inputs), transposed(layer.weight, layer.inputs),
                     rows.count, layer.inputs, layer.outputs);
        }
        WITH_CONSTANT(layer.activation, activate_rows, sums, layer, rows.count);
    }
}

VECTORISED static void backward_rows(const void *whole, int64_t task) {
    const Job *job = whole;
    const Pass *pass = &job->pass;
    const int64_t member = task / job->parts;
    const Range rows = part_of(job->rows, task % job->parts, job->parts);
    for (int64_t index = pass->depth - 1; index >= 0; index--) {
        const Layer layer = pass->layers[member * pass->depth + index];
        const int64_t own = place(pass, index, member, rows.start);
        float *gradient = pass->gradients + own;
        WITH_CONSTANT(layer.activation, undo_rows, gradient, pass->activations + own, layer,
                      rows.count);
        if (!index && !job->reaches_inputs)
            break;
        float *below =
            index ? pass->gradients + place(pass, index - 1, member, rows.start)
                  : pass->input_gradient + (member * pass->count + rows.start) * layer.inputs;
        multiply(below, by_rows(gradient, layer.outputs), by_rows(layer.weight, layer.inputs),
                 rows.count, layer.outputs, layer.inputs);
    }
}

/* Stores the gradients of the weights of some of each layer's outputs. */
VECTORISED static void store_gradients(const void *whole, int64_t task) {
    const Job *job = whole;
    const Pass *pass = &job->pass;
    const int64_t member = task / job->parts;
    for (int64_t index = 0; index < pass->depth; index++) {
        const Layer layer = pass->layers[member * pass->depth + index];
        const Range own = part_of(layer.outputs, task % job->parts, job->parts);
        const float *gradient = pass->gradients + place(pass, index, member, 0) + own.start;
        multiply(layer.weight_gradient + own.start * layer.inputs,
                 transposed(gradient, layer.outputs),
                 by_rows(inputs_at(pass, index, member, 0), layer.inputs), own.count, job->rows,
                 layer.inputs);
        float *restrict sums = memset(layer.bias_gradient + own.start, 0, 4 * own.count);
        for (int64_t row = 0; row < job->rows; row++, gradient += layer.outputs)
            for (int64_t unit = 0; unit < own.count; unit++)
                sums[unit] += gradient[unit];
    }
}

/* Fills in the activations. The outputs are the last of them. */
EXPORTED void dense_forward(const Pass *pass) {
    const Job job = job_for(pass, pass->count, false);
    run_tasks(forward_rows, &job, pass->members * job.parts);
}

/* Goes back through the first `rows` of a forward pass, from the gradient of their outputs. Stores
 * those of the `weights` if asked, and each member's of the `inputs` if asked. */
EXPORTED void dense_backward(const Pass *pass, int64_t rows, bool weights, bool inputs) {
    const Job job = job_for(pass, rows, inputs);
    run_tasks(backward_rows, &job, pass->members * job.parts);
    if (weights)
        run_tasks(store_gradients, &job, pass->members * job.parts);
}
