/* The forward and backward pass of fully connected networks. kernels.h describes the arguments. */

#include <string.h>

#include "common.h"
#include "matmul.h"
#include "threads.h"

#define LEAKY_RELU_SLOPE 0.01f
/* Each task copies all the weights, which is not worth it for fewer rows. */
#define MIN_ROWS_PER_TASK 32
/* Rows go through all the layers in blocks of up to this many, which stay in the cache. */
#define MAX_BLOCK_ROWS 256
/* A network's inputs may be mostly zeros if they are this many: one-hot, or a CNN's features. */
#define MIN_SPARSE_INPUTS 64
/* A zero that is skipped saves too little in a product with fewer columns. */
#define MIN_SPARSE_COLUMNS 32
/* Up to this many rows or outputs, dot products beat matmul, which would mostly be copying. */
#define MAX_DOT_PRODUCT_SIZE 4
#define SUMS_AT_ONCE 4

typedef struct {
    DensePass pass;
    int64_t rows, parts; /* Each member's first `rows` are split into `parts` tasks. */
    bool input_grad;
} Job;

static Job make_job(const DensePass *pass, int64_t rows, bool input_grad) {
    const int64_t parts =
        min(ceil_div(thread_count(), pass->members), ceil_div(rows, MIN_ROWS_PER_TASK));
    return (Job){*pass, rows, parts, input_grad};
}

typedef void Product(float *result, Matrix left, Matrix right, int64_t height, int64_t depth,
                     int64_t width);

/* Returns the faster product, given whether many values of its left operand are zero. */
static Product *choose_product(bool is_sparse) { return is_sparse ? matmul : gemm; }

/* Returns the offset of a row in `activations`, and in `activation_grads`. */
static int64_t row_offset(const DensePass *pass, int64_t layer, int64_t member, int64_t row) {
    int64_t units = member * pass->layers[layer].outputs;
    for (int64_t earlier = 0; earlier < layer; earlier++)
        units += pass->members * pass->layers[earlier].outputs;
    return units * pass->batch_size + row * pass->layers[layer].outputs;
}

static const float *layer_inputs(const DensePass *pass, int64_t layer, int64_t member,
                                 int64_t row) {
    return layer ? pass->activations + row_offset(pass, layer - 1, member, row)
                 : pass->inputs + row * pass->layers[0].inputs;
}

INLINE float activation_forward(int activation, float x) {
    switch (activation) {
    case RELU:
        return relu(x);
    case TANH:
        return fast_tanh(x);
    case ELU:
        return x > 0 ? x : fast_expm1(x);
    case LEAKY_RELU:
        return x > 0 ? x : LEAKY_RELU_SLOPE * x;
    }
    return x;
}

/* Returns the gradient of an activation's input, given its output and the output's gradient. */
INLINE float activation_backward(int activation, float output, float grad) {
    switch (activation) {
    case RELU:
        return output <= 0 ? 0 : grad;
    case TANH:
        return grad * (1 - output * output);
    case ELU:
        return output > 0 ? grad : grad * (output + 1);
    case LEAKY_RELU:
        return output > 0 ? grad : LEAKY_RELU_SLOPE * grad;
    }
    return grad;
}

/* Calls `function` with the activation as a constant, so that its loops have no branch. */
#define CALL_SPECIALISED(activation, function, ...)                                                \
    ((activation) == RELU         ? function(RELU, __VA_ARGS__)                                    \
     : (activation) == TANH       ? function(TANH, __VA_ARGS__)                                    \
     : (activation) == ELU        ? function(ELU, __VA_ARGS__)                                     \
     : (activation) == LEAKY_RELU ? function(LEAKY_RELU, __VA_ARGS__)                              \
                                  : function(IDENTITY, __VA_ARGS__))

INLINE void bias_and_activation_forward(int activation, float *restrict sums,
                                        const DenseLayer layer, int64_t rows) {
    if (activation == IDENTITY && layer.outputs == 1) { /* a critic's values */
        for (int64_t row = 0; row < rows; row++)
            sums[row] += layer.bias[0];
        return;
    }
    for (int64_t row = 0; row < rows; row++, sums += layer.outputs)
        for (int64_t unit = 0; unit < layer.outputs; unit++)
            sums[unit] = activation_forward(activation, sums[unit] + layer.bias[unit]);
}

INLINE void activation_backward_all(int activation, float *restrict grad, const float *outputs,
                                    int64_t count) {
    for (int64_t i = 0; i < count; i++)
        grad[i] = activation_backward(activation, outputs[i], grad[i]);
}

/* Multiplies one vector with `count` others, which follow each other in memory. Several sums are
 * under way at once, since each addition has to wait for the one before it. */
INLINE void dot_products(float *results, int64_t result_stride, const float *vector,
                         const float *others, int64_t count, int64_t length) {
    const int64_t tail = length / LANES * LANES;
    for (int64_t first = 0; first < count; first += SUMS_AT_ONCE) {
        const float *other[SUMS_AT_ONCE];
        for (int k = 0; k < SUMS_AT_ONCE; k++)
            other[k] = others + min(first + k, count - 1) * length;
        Vector sums[SUMS_AT_ONCE] = {{0}};
        for (int64_t i = 0; i < tail; i += LANES)
            for (int k = 0; k < SUMS_AT_ONCE; k++)
                sums[k] += *(const Vector *)(vector + i) * *(const Vector *)(other[k] + i);
        float totals[SUMS_AT_ONCE] = {0};
        for (int k = 0; k < SUMS_AT_ONCE; k++)
            for (int lane = 0; lane < LANES / 2; lane++)
                totals[k] += sums[k][lane] + sums[k][lane + LANES / 2];
        for (int64_t i = tail; i < length; i++)
            for (int k = 0; k < SUMS_AT_ONCE; k++)
                totals[k] += vector[i] * other[k][i];
        for (int k = 0; k < SUMS_AT_ONCE; k++)
            results[min(first + k, count - 1) * result_stride] = totals[k];
    }
}

/* Adds up the rows of `columns` columns of a matrix, whose rows have `width` values. */
INLINE void add_rows(float *restrict sums, const float *matrix, int64_t rows, int64_t columns,
                     int64_t width) {
    memset(sums, 0, columns * sizeof *sums);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            sums[column] += matrix[row * width + column];
}

/* Gives the sums of `add_rows`, but keeps them in registers. That suits many short rows. */
INLINE void sum_rows(float *restrict sums, const float *matrix, int64_t rows, int64_t columns,
                     int64_t width) {
    int64_t column = 0;
    for (; column + SUMS_AT_ONCE * LANES <= columns; column += SUMS_AT_ONCE * LANES) {
        Vector totals[SUMS_AT_ONCE] = {{0}};
        for (int64_t row = 0; row < rows; row++)
            for (int k = 0; k < SUMS_AT_ONCE; k++)
                totals[k] += ((const Vector *)(matrix + row * width + column))[k];
        for (int k = 0; k < SUMS_AT_ONCE; k++)
            ((Vector *)(sums + column))[k] = totals[k];
    }
    if (columns - column < LANES) {
        for (; column < columns; column++) {
            sums[column] = 0;
            for (int64_t row = 0; row < rows; row++)
                sums[column] += matrix[row * width + column];
        }
        return;
    }
    add_rows(sums + column, matrix + column, rows, columns - column, width);
}

VECTORISED static void forward_block(const Job *job, int64_t member, Range rows) {
    const DensePass *pass = &job->pass;
    for (int64_t index = 0; index < pass->depth; index++) {
        const DenseLayer layer = pass->layers[member * pass->depth + index];
        const float *inputs = layer_inputs(pass, index, member, rows.start);
        float *sums = pass->activations + row_offset(pass, index, member, rows.start);
        if (pass->is_acting && pass->batch_size <= MAX_DOT_PRODUCT_SIZE) {
            for (int64_t row = 0; row < rows.count; row++)
                dot_products(sums + row * layer.outputs, 1, inputs + row * layer.inputs,
                             layer.weight, layer.outputs, layer.inputs);
        } else if (layer.outputs <= MAX_DOT_PRODUCT_SIZE) {
            for (int64_t unit = 0; unit < layer.outputs; unit++)
                dot_products(sums + unit, layer.outputs, layer.weight + unit * layer.inputs, inputs,
                             rows.count, layer.inputs);
        } else {
            Product *product = choose_product(index ? pass->layers[index - 1].activation == RELU
                                                    : layer.inputs >= MIN_SPARSE_INPUTS);
            product(sums, row_major(inputs, layer.inputs), transposed(layer.weight, layer.inputs),
                    rows.count, layer.inputs, layer.outputs);
        }
        CALL_SPECIALISED(layer.activation, bias_and_activation_forward, sums, layer, rows.count);
    }
}

VECTORISED static void backward_block(const Job *job, int64_t member, Range rows) {
    const DensePass *pass = &job->pass;
    for (int64_t index = pass->depth - 1; index >= 0; index--) {
        const DenseLayer layer = pass->layers[member * pass->depth + index];
        const int64_t offset = row_offset(pass, index, member, rows.start);
        float *grad = pass->activation_grads + offset;
        CALL_SPECIALISED(layer.activation, activation_backward_all, grad,
                         pass->activations + offset, rows.count * layer.outputs);
        if (!index && !job->input_grad)
            break;
        float *layer_input_grad =
            index ? pass->activation_grads + row_offset(pass, index - 1, member, rows.start)
                  : pass->input_grad + (member * pass->batch_size + rows.start) * layer.inputs;
        Product *product = choose_product(layer.activation == RELU);
        product(layer_input_grad, row_major(grad, layer.outputs),
                row_major(layer.weight, layer.inputs), rows.count, layer.outputs, layer.inputs);
    }
}

static void for_each_block(void function(const Job *, int64_t, Range), const Job *job,
                           int64_t task) {
    const Range rows = split_range(job->rows, task % job->parts, job->parts);
    const int64_t blocks = ceil_div(rows.count, MAX_BLOCK_ROWS);
    for (int64_t index = 0; index < blocks; index++) {
        const Range block = split_range(rows.count, index, blocks);
        function(job, task / job->parts, (Range){rows.start + block.start, block.count});
    }
}

static void forward_task(const void *job, int64_t task) {
    for_each_block(forward_block, job, task);
}

static void backward_task(const void *job, int64_t task) {
    for_each_block(backward_block, job, task);
}

/* Computes what some rows give to the weight and bias gradients of some units of a layer. */
VECTORISED static void compute_weight_grads(const DensePass *pass, int64_t index, int64_t member,
                                            Range rows, Range units, float *weight_grad,
                                            float *bias_grad) {
    const DenseLayer layer = pass->layers[member * pass->depth + index];
    const float *grad =
        pass->activation_grads + row_offset(pass, index, member, rows.start) + units.start;
    Product *product =
        choose_product(layer.activation == RELU && layer.inputs >= MIN_SPARSE_COLUMNS);
    product(weight_grad + units.start * layer.inputs, transposed(grad, layer.outputs),
            row_major(layer_inputs(pass, index, member, rows.start), layer.inputs), units.count,
            rows.count, layer.inputs);
    sum_rows(bias_grad + units.start, grad, rows.count, units.count, layer.outputs);
}

/* Each task computes the gradients of some of the units of every layer, from all rows. */
static void weight_grads_task(const void *argument, int64_t task) {
    const Job *job = argument;
    const DensePass *pass = &job->pass;
    const int64_t member = task / job->parts;
    for (int64_t index = 0; index < pass->depth; index++) {
        const DenseLayer layer = pass->layers[member * pass->depth + index];
        const Range units = split_range(layer.outputs, task % job->parts, job->parts);
        compute_weight_grads(pass, index, member, (Range){0, job->rows}, units, layer.weight_grad,
                             layer.bias_grad);
    }
}

/* Each task backpropagates some shards of the rows, and gives each its own weight gradients. The
 * rows are then still in the cache, and no thread reads the rows of another. */
static void backward_shards_task(const void *argument, int64_t task) {
    const Job *job = argument;
    const DensePass *pass = &job->pass;
    const int64_t member = task / job->parts;
    const Range shards = split_range(pass->shards, task % job->parts, job->parts);
    for (int64_t shard = shards.start; shard < shards.start + shards.count; shard++) {
        const Range rows = split_range(job->rows, shard, pass->shards);
        backward_block(job, member, rows);
        float *grads = pass->shard_grads + (member * pass->shards + shard) * pass->n_parameters;
        for (int64_t index = 0; index < pass->depth; index++) {
            const DenseLayer layer = pass->layers[index];
            float *bias_grad = grads + layer.outputs * layer.inputs;
            compute_weight_grads(pass, index, member, rows, (Range){0, layer.outputs}, grads,
                                 bias_grad);
            grads = bias_grad + layer.outputs;
        }
    }
}

VECTORISED static void add_up_shards(const DensePass *pass) {
    for (int64_t member = 0; member < pass->members; member++) {
        const float *grads = pass->shard_grads + member * pass->shards * pass->n_parameters;
        for (int64_t index = 0; index < pass->depth; index++) {
            const DenseLayer layer = pass->layers[member * pass->depth + index];
            const int64_t n_weights = layer.outputs * layer.inputs;
            add_rows(layer.weight_grad, grads, pass->shards, n_weights, pass->n_parameters);
            add_rows(layer.bias_grad, grads + n_weights, pass->shards, layer.outputs,
                     pass->n_parameters);
            grads += n_weights + layer.outputs;
        }
    }
}

VECTORISED static void add_up_input_grads(const DensePass *pass, int64_t rows) {
    const int64_t inputs = pass->layers[0].inputs;
    float *restrict sums = pass->input_grad;
    for (int64_t member = 1; member < pass->members; member++)
        for (int64_t i = 0; i < rows * inputs; i++)
            sums[i] += sums[member * pass->batch_size * inputs + i];
}

void dense_forward(const DensePass *pass) {
    const Job job = make_job(pass, pass->batch_size, false);
    parallel_for(forward_task, &job, pass->members * job.parts);
}

void dense_backward(const DensePass *pass, int64_t rows, bool weight_grads, bool input_grad) {
    const Job job = make_job(pass, rows, input_grad);
    const int64_t tasks = pass->members * job.parts;
    if (weight_grads && pass->shards > 1 && rows == pass->batch_size) {
        parallel_for(backward_shards_task, &job, tasks);
        add_up_shards(pass);
    } else {
        parallel_for(backward_task, &job, tasks);
        if (weight_grads)
            parallel_for(weight_grads_task, &job, tasks);
    }
    if (input_grad && pass->members > 1)
        add_up_input_grads(pass, rows);
}
