/* An LSTM layer's forward and backward pass through time. lstm.h describes the arguments.
 *
 * Each step must wait for the one before it, and then reads all the recurrent weights. So a task
 * takes a group of sequences through their steps together, which reads the weights once for all of
 * them. No sequence is padded, and no result depends on the grouping.
 */

#include <string.h>

#include "common.h"
#include "matmul.h"
#include "threads.h"

/* The most sequences in a group, and the most rows in one product. */
#define MAX_ROWS 48
/* With fewer sequences, a step's time goes into reading the weights, so a split gains nothing. */
#define MIN_SEQUENCES_PER_GROUP 3

typedef struct {
    const LstmPass *passes;
    Sequences sequences;
    int64_t groups; /* of each member */
} Job;

typedef struct {
    float *input_to_gates, *hidden_to_gates, *gates_to_hidden;
} PackedWeights;

static PackedWeights packed_weights(const LstmLayer *layer) {
    float *second = layer->packed + packed_size(layer->inputs, 4 * layer->units);
    float *third = second + packed_size(layer->units, 4 * layer->units);
    return (PackedWeights){layer->packed, second, third};
}

int64_t lstm_packed_size(int64_t inputs, int64_t units) {
    return packed_size(inputs, 4 * units) + packed_size(units, 4 * units) +
           packed_size(4 * units, units);
}

static void pack_layer(const void *layers, int64_t member) {
    const LstmLayer *layer = (const LstmLayer *)layers + member;
    const PackedWeights packed = packed_weights(layer);
    const int64_t inputs = layer->inputs, units = layer->units;
    pack(packed.input_to_gates, transposed(layer->weight_ih, inputs), inputs, 4 * units);
    pack(packed.hidden_to_gates, transposed(layer->weight_hh, units), units, 4 * units);
    pack(packed.gates_to_hidden, row_major(layer->weight_hh, units), 4 * units, units);
}

void lstm_pack(const LstmLayer *layers, int64_t members) {
    parallel_for(pack_layer, layers, members);
}

static Job make_job(const LstmPass *passes, int64_t members, const Sequences *sequences) {
    const int64_t for_threads =
        min(ceil_div(thread_count(), members), ceil_div(sequences->count, MIN_SEQUENCES_PER_GROUP));
    return (Job){passes, *sequences, max(for_threads, ceil_div(sequences->count, MAX_ROWS))};
}

static Sequences group_of(const Job *job, int64_t task) {
    const Range range = split_range(job->sequences.count, task % job->groups, job->groups);
    return (Sequences){job->sequences.bounds + range.start, range.count};
}

static int64_t longest(Sequences group) {
    int64_t length = 0;
    for (int64_t i = 0; i < group.count; i++)
        length = max(length, group.bounds[i + 1] - group.bounds[i]);
    return length;
}

/* Lists the row that each sequence has at `step`, and returns how many are long enough. */
static int64_t rows_at(int64_t *rows, Sequences group, int64_t step) {
    int64_t count = 0;
    for (int64_t i = 0; i < group.count; i++)
        if (group.bounds[i] + step < group.bounds[i + 1])
            rows[count++] = group.bounds[i] + step;
    return count;
}

INLINE float sigmoid(float x) { return 1 / (2 + fast_expm1(-x)); }

/* Applies the activations to one row's gates in place, and computes its new state. */
INLINE void cell_forward(float *restrict gates, const float *restrict cell_before,
                         float *restrict cell, float *restrict hidden, int64_t units) {
    float *input = gates, *forget = gates + units;
    float *candidate = gates + 2 * units, *output = gates + 3 * units;
    for (int64_t i = 0; i < 2 * units; i++)
        gates[i] = sigmoid(gates[i]);
    for (int64_t i = 0; i < units; i++)
        candidate[i] = fast_tanh(candidate[i]);
    for (int64_t i = 0; i < units; i++)
        output[i] = sigmoid(output[i]);
    for (int64_t i = 0; i < units; i++) {
        cell[i] = forget[i] * cell_before[i] + input[i] * candidate[i];
        hidden[i] = output[i] * fast_tanh(cell[i]);
    }
}

/* Replaces one row's gates with the gradients of their inputs, and `cell_grad` with the gradient of
 * `cell_before`. */
INLINE void cell_backward(float *restrict input, float *restrict forget, float *restrict candidate,
                          float *restrict output, const float *restrict cell_before,
                          const float *restrict cell, const float *restrict hidden_grad,
                          float *restrict cell_grad, int64_t units) {
    for (int64_t unit = 0; unit < units; unit++) {
        const float i = input[unit], f = forget[unit], g = candidate[unit], o = output[unit];
        const float squashed = fast_tanh(cell[unit]);
        const float grad = cell_grad[unit] + hidden_grad[unit] * o * (1 - squashed * squashed);
        input[unit] = grad * g * i * (1 - i);
        forget[unit] = grad * cell_before[unit] * f * (1 - f);
        candidate[unit] = grad * i * (1 - g * g);
        output[unit] = hidden_grad[unit] * squashed * o * (1 - o);
        cell_grad[unit] = grad * f;
    }
}

/* gates = biases + inputs @ weight_ih.T, for all the steps of a group at once. */
INLINE void start_gates(const LstmPass *pass, Sequences group) {
    const LstmLayer *layer = pass->layer;
    const int64_t width = 4 * layer->units, end = group.bounds[group.count];
    for (int64_t start = group.bounds[0]; start < end; start += MAX_ROWS) {
        int64_t rows[MAX_ROWS];
        const int64_t count = min(MAX_ROWS, end - start);
        for (int64_t i = 0; i < count; i++) {
            rows[i] = start + i;
            float *restrict gates = pass->gates + rows[i] * width;
            for (int64_t gate = 0; gate < width; gate++)
                gates[gate] = layer->bias_ih[gate] + layer->bias_hh[gate];
        }
        add_packed_product(pass->gates, pass->inputs, packed_weights(layer).input_to_gates, rows,
                           count, layer->inputs, width);
    }
}

VECTORISED static void forward_group(const void *argument, int64_t task) {
    const Job *job = argument;
    const LstmPass *pass = job->passes + task / job->groups;
    const Sequences group = group_of(job, task);
    const int64_t units = pass->layer->units, length = longest(group);
    const float *weights = packed_weights(pass->layer).hidden_to_gates;
    start_gates(pass, group);
    for (int64_t step = 0; step < length; step++) {
        int64_t rows[MAX_ROWS];
        const int64_t count = rows_at(rows, group, step);
        for (int64_t i = 0; step && i < count; i++) {
            const int64_t at = rows[i] * units;
            memcpy(pass->hidden_before + at, pass->hidden + at - units, units * sizeof(float));
            memcpy(pass->cell_before + at, pass->cell + at - units, units * sizeof(float));
        }
        add_packed_product(pass->gates, pass->hidden_before, weights, rows, count, units,
                           4 * units);
        for (int64_t i = 0; i < count; i++) {
            const int64_t at = rows[i] * units;
            cell_forward(pass->gates + 4 * at, pass->cell_before + at, pass->cell + at,
                         pass->hidden + at, units);
        }
    }
}

VECTORISED static void backward_group(const void *argument, int64_t task) {
    const Job *job = argument;
    const LstmPass *pass = job->passes + task / job->groups;
    const Sequences group = group_of(job, task);
    const int64_t units = pass->layer->units;
    const float *weights = packed_weights(pass->layer).gates_to_hidden;
    for (int64_t i = 1; i <= group.count; i++)
        memset(pass->cell_grad + (group.bounds[i] - 1) * units, 0, units * sizeof(float));
    for (int64_t step = longest(group) - 1; step >= 0; step--) {
        int64_t rows[MAX_ROWS];
        const int64_t count = rows_at(rows, group, step);
        for (int64_t i = 0; i < count; i++) {
            const int64_t at = rows[i] * units;
            float *gates = pass->gates + 4 * at, *cell_grad = pass->cell_grad + at;
            cell_backward(gates, gates + units, gates + 2 * units, gates + 3 * units,
                          pass->cell_before + at, pass->cell + at, pass->hidden_grad + at,
                          cell_grad, units);
            if (step)
                memcpy(cell_grad - units, cell_grad, units * sizeof(float));
            rows[i]--;
        }
        /* The gates of a row add to the gradient of the hidden state in the row before it. */
        if (step)
            add_packed_product(pass->hidden_grad, pass->gates + 4 * units, weights, rows, count,
                               4 * units, units);
    }
}

VECTORISED static void compute_weight_grads(const LstmPass *pass, int64_t batch_size) {
    const LstmLayer *layer = pass->layer;
    const int64_t inputs = layer->inputs, units = layer->units, width = 4 * units;
    const Matrix grad = transposed(pass->gates, width);
    matmul(layer->weight_ih_grad, grad, row_major(pass->inputs, inputs), width, batch_size, inputs);
    matmul(layer->weight_hh_grad, grad, row_major(pass->hidden_before, units), width, batch_size,
           units);
    float *restrict sums = memset(layer->bias_ih_grad, 0, width * sizeof(float));
    for (int64_t row = 0; row < batch_size; row++)
        for (int64_t gate = 0; gate < width; gate++)
            sums[gate] += pass->gates[row * width + gate];
    memcpy(layer->bias_hh_grad, sums, width * sizeof(float));
}

void lstm_forward(const LstmPass *passes, int64_t members, const Sequences *sequences) {
    const Job job = make_job(passes, members, sequences);
    parallel_for(forward_group, &job, members * job.groups);
}

void lstm_backward(const LstmPass *passes, int64_t members, const Sequences *sequences,
                   bool input_grad) {
    const Job job = make_job(passes, members, sequences);
    const int64_t batch_size = sequences->bounds[sequences->count];
    parallel_for(backward_group, &job, members * job.groups);
    for (const LstmPass *pass = passes; pass < passes + members; pass++) {
        const int64_t inputs = pass->layer->inputs, width = 4 * pass->layer->units;
        compute_weight_grads(pass, batch_size);
        if (input_grad)
            matmul(pass->input_grad, row_major(pass->gates, width),
                   row_major(pass->layer->weight_ih, inputs), batch_size, width, inputs);
    }
}
