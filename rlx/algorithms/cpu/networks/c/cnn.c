/* The forward and backward pass of SB3's NatureCNN. kernels.h describes the arguments.
 *
 * Game frames are repetitive: walls, background and sprites recur within an image and from one
 * image to the next. A convolution gives equal results for equal pieces of its input, so each piece
 * needs to be multiplied only once. Take the first layer, with an 8x8 kernel and a stride of 4:
 *
 * 1. The image is cut into 4x4 *patches*, which do not overlap. A hash table gives equal patches
 *    the same id (patches.c). In a batch of Atari frames, about one patch in five is new.
 * 2. The kernel always covers 2x2 patches, so a patch lies under each of the kernel's quarters in
 *    turn. One matrix product multiplies each new patch by all four quarters. The results are the
 *    patch's *partials* (partial sums).
 * 3. An output is the bias plus four partials, one from each patch that the kernel covers.
 *
 * A patch of the next layer consists of a few such outputs. It is therefore determined by the ids
 * of the patches beneath it, its *window*. Equal windows are again computed once, and so on.
 *
 * In the backward pass, the gradient of a partial is the sum of the gradients of all the outputs
 * that used it. Two more products then give the gradients of the weights and of the patches.
 * Nothing is approximated: only the order of the additions differs from an ordinary convolution's.
 */

#include <stdlib.h>
#include <string.h>

#include "common.h"
#include "matmul.h"
#include "patches.h"
#include "threads.h"

/* Index N_CONV stands for the linear layer. */
struct Cnn {
    CnnWeights weights[N_CONV + 1];
    Patches patches;
    /* A convolution has a row for each distinct patch, and the linear layer for each image. */
    Table inputs[N_CONV + 1], partials[N_CONV], features;
};

static inline int64_t outputs_per_window(Size window, int layer) {
    return (window.height - CONV[layer].kernel_size + 1) *
           (window.width - CONV[layer].kernel_size + 1);
}

Cnn *cnn_create(const CnnWeights *weights, int64_t channels, int64_t height, int64_t width,
                int64_t n_features) {
    Cnn *cnn = calloc(1, sizeof *cnn);
    if (!cnn)
        return NULL;
    memcpy(cnn->weights, weights, sizeof cnn->weights);
    patches_init(&cnn->patches, channels, (Size){height, width});
    cnn->inputs[0].width = channels * CONV[0].stride * CONV[0].stride;
    for (int layer = 0; layer < N_CONV; layer++) {
        const int64_t kernel_size = CONV[layer].kernel_size, outputs = CONV[layer].channels;
        cnn->partials[layer].width = kernel_size * kernel_size * outputs;
        cnn->inputs[layer + 1].width =
            outputs_per_window(cnn->patches.windows[layer], layer) * outputs;
    }
    cnn->features.width = n_features;
    return cnn;
}

void cnn_free(Cnn *cnn) {
    patches_free(&cnn->patches);
    for (int layer = 0; layer < N_CONV; layer++) {
        free(cnn->inputs[layer].rows);
        free(cnn->partials[layer].rows);
    }
    free(cnn->inputs[N_CONV].rows);
    free(cnn->features.rows);
    free(cnn);
}

/* ---- Step 3: from partials to a convolution's outputs, and back ---- */

typedef struct {
    float *partials;        /* (patch, kernel y, kernel x, channel) */
    float *outputs;         /* (window, y, x, channel) */
    const int32_t *windows; /* (window, y, x) */
    int64_t window_count;
    Size window;
    int layer;
} Sums;

#define OUTPUTS_PER_TASK 64
/* The number of channels of every layer is a multiple of this. */
#define CHANNEL_GROUP 32

#define FOR_EACH_OUTPUT(y, x, window, kernel_size)                                                 \
    for (int64_t y = 0; y + (kernel_size) <= (window).height; y++)                                 \
        for (int64_t x = 0; x + (kernel_size) <= (window).width; x++)

typedef struct {
    Sums sums;
    const float *bias;
    int64_t windows_per_task, patches;
} SumJob;

/* Returns the partial that the output at (y, x) takes from kernel position (dy, dx). */
INLINE Vector *find_partial(Sums sums, int64_t window, int64_t y, int64_t x, int64_t dy,
                            int64_t dx) {
    const int64_t kernel_size = CONV[sums.layer].kernel_size;
    const int64_t line = window * sums.window.height + y + dy;
    const int64_t patch = sums.windows[line * sums.window.width + x + dx];
    const int64_t position = dy * kernel_size + dx;
    return (Vector *)(sums.partials +
                      (patch * kernel_size * kernel_size + position) * CONV[sums.layer].channels);
}

VECTORISED static void sum_partials_task(const void *argument, int64_t task) {
    const SumJob job = *(const SumJob *)argument;
    const Sums sums = job.sums;
    const int64_t kernel_size = CONV[sums.layer].kernel_size, channels = CONV[sums.layer].channels;
    const int64_t first = task * job.windows_per_task;
    float *outputs = sums.outputs + first * outputs_per_window(sums.window, sums.layer) * channels;
    const int64_t end = min(first + job.windows_per_task, sums.window_count);
    for (int64_t window = first; window < end; window++) {
        FOR_EACH_OUTPUT (y, x, sums.window, kernel_size) {
            for (int64_t group = 0; group < channels;
                 group += CHANNEL_GROUP, outputs += CHANNEL_GROUP) {
                Vector total[CHANNEL_GROUP / LANES];
                for (int index = 0; index < CHANNEL_GROUP / LANES; index++)
                    total[index] = ((const Vector *)(job.bias + group))[index];
                for (int64_t dy = 0; dy < kernel_size; dy++) {
                    for (int64_t dx = 0; dx < kernel_size; dx++) {
                        const Vector *terms =
                            find_partial(sums, window, y, x, dy, dx) + group / LANES;
                        for (int index = 0; index < CHANNEL_GROUP / LANES; index++)
                            total[index] += terms[index];
                    }
                }
                for (int index = 0; index < CHANNEL_GROUP / LANES; index++)
                    ((Vector *)outputs)[index] = total[index];
                for (int channel = 0; channel < CHANNEL_GROUP; channel++)
                    outputs[channel] = relu(outputs[channel]);
            }
        }
    }
}

/* Each task takes one position in the kernel, so no two threads add to the same partial. */
VECTORISED static void sum_partials_backward_task(const void *argument, int64_t position) {
    const SumJob job = *(const SumJob *)argument;
    const Sums sums = job.sums;
    const int64_t kernel_size = CONV[sums.layer].kernel_size, channels = CONV[sums.layer].channels;
    for (int64_t patch = 0; patch < job.patches; patch++)
        memset(sums.partials + (patch * kernel_size * kernel_size + position) * channels, 0,
               4 * channels);
    const Vector *terms = (const Vector *)sums.outputs;
    for (int64_t window = 0; window < sums.window_count; window++) {
        FOR_EACH_OUTPUT (y, x, sums.window, kernel_size) {
            Vector *total =
                find_partial(sums, window, y, x, position / kernel_size, position % kernel_size);
            for (int64_t index = 0; index < channels / LANES; index++)
                total[index] += *terms++;
        }
    }
}

/* Sets each output to the ReLU of the bias plus the output's partials. */
static void sum_partials_forward(Sums sums, const float *bias) {
    const int64_t windows_per_task =
        ceil_div(OUTPUTS_PER_TASK, outputs_per_window(sums.window, sums.layer));
    const SumJob job = {sums, .bias = bias, .windows_per_task = windows_per_task};
    parallel_for(sum_partials_task, &job, ceil_div(sums.window_count, windows_per_task));
}

/* The reverse: from the outputs' gradients to the partials' gradients, for the first `patches`. */
static void sum_partials_backward(Sums sums, int64_t patches) {
    const SumJob job = {sums, .patches = patches};
    parallel_for(sum_partials_backward_task, &job,
                 CONV[sums.layer].kernel_size * CONV[sums.layer].kernel_size);
}

/* ---- Operations on the rows of a table ---- */

typedef struct {
    float *to;
    const float *from;
    int64_t count, width, lines;
} RowJob;

#define ROWS_PER_TASK 64

static void transpose_row(const void *job, int64_t index) {
    const RowJob rows = *(const RowJob *)job;
    const int64_t columns = rows.width / rows.lines;
    const float *from = rows.from + index * rows.width;
    float *to = rows.to + index * rows.width;
    for (int64_t column = 0; column < columns; column++)
        for (int64_t line = 0; line < rows.lines; line++)
            *to++ = from[line * columns + column];
}

/* Each row holds a matrix with `lines` lines, which is transposed. */
static void transpose_rows(float *to, const float *from, int64_t count, int64_t width,
                           int64_t lines) {
    parallel_for(transpose_row, &(RowJob){to, from, count, width, lines}, count);
}

VECTORISED static void relu_backward_task(const void *job, int64_t task) {
    const RowJob rows = *(const RowJob *)job;
    const int64_t end = min((task + 1) * ROWS_PER_TASK, rows.count) * rows.width;
    for (int64_t index = task * ROWS_PER_TASK * rows.width; index < end; index++) {
        const float grad = rows.to[index], output = rows.from[index];
        rows.to[index] = output <= 0 ? 0 : grad;
    }
}

/* Turns the gradient of a ReLU's outputs into the gradient of its inputs, for `count` rows. */
static void relu_backward(float *grad, const Table *outputs, int64_t count) {
    const RowJob rows = {grad, outputs->rows, count, outputs->width, 1};
    parallel_for(relu_backward_task, &rows, ceil_div(count, ROWS_PER_TASK));
}

/* ---- The forward pass ---- */

/* Grows a table to `count` rows, for which it has room. Returns the first new row. */
static float *extend_to(Table *table, int64_t count) {
    float *added = table_row(table, table->count);
    table->count = count;
    return added;
}

/* Multiplies the rows of `inputs` that have no row in `results` yet. Returns the first new row. */
static float *matmul_new_rows(Table *results, const Table *inputs, const float *matrix) {
    const int64_t done = results->count;
    float *added = extend_to(results, inputs->count);
    matmul(added, row_major(table_row(inputs, done), inputs->width),
           row_major(matrix, results->width), inputs->count - done, inputs->width, results->width);
    return added;
}

/* Makes room in every table for the new patches and for `images` more images. */
static bool reserve_rows(Cnn *cnn, int64_t images) {
    bool has_memory =
        table_reserve(cnn->inputs + N_CONV, images) && table_reserve(&cnn->features, images);
    for (int layer = 0; layer < N_CONV && has_memory; layer++) {
        const int64_t more = cnn->patches.distinct[layer].table.count - cnn->partials[layer].count;
        has_memory =
            table_reserve(cnn->inputs + layer, more) && table_reserve(cnn->partials + layer, more);
    }
    return has_memory;
}

/* Adds the new patches of pixels to the first layer's inputs, scaled to [0, 1]. */
VECTORISED static void scale_pixels(Table *inputs, const Table *patches) {
    const uint8_t *restrict pixels = table_row(patches, inputs->count);
    const int64_t count = (patches->count - inputs->count) * inputs->width;
    float *restrict scaled = extend_to(inputs, patches->count);
    for (int64_t index = 0; index < count; index++)
        scaled[index] = pixels[index] / 255.0f;
}

bool cnn_forward(Cnn *cnn, const uint8_t *images, int64_t count, float *features) {
    Table channels_last = {.width = cnn->inputs[N_CONV].width};
    if (!patches_add_images(&cnn->patches, images, count) || !reserve_rows(cnn, count) ||
        !table_reserve(&channels_last, count))
        return false;

    scale_pixels(cnn->inputs, &cnn->patches.distinct[0].table);
    for (int layer = 0; layer < N_CONV; layer++) {
        const Table *windows = layer_windows(&cnn->patches, layer);
        Table *partials = cnn->partials + layer, *next = cnn->inputs + layer + 1;
        matmul_new_rows(partials, cnn->inputs + layer, cnn->weights[layer].matrix);
        const int64_t done = next->count;
        float *added = extend_to(next, windows->count);
        const bool is_last = layer == N_CONV - 1;
        sum_partials_forward((Sums){partials->rows, is_last ? channels_last.rows : added,
                                    table_row(windows, done), windows->count - done,
                                    cnn->patches.windows[layer], layer},
                             cnn->weights[layer].bias);
        /* The linear layer expects the channels first. */
        if (is_last)
            transpose_rows(added, channels_last.rows, count, next->width,
                           next->width / CONV[layer].channels);
    }
    free(channels_last.rows);

    const CnnWeights linear = cnn->weights[N_CONV];
    float *outputs = matmul_new_rows(&cnn->features, cnn->inputs + N_CONV, linear.matrix);
    for (int64_t image = 0; image < count; image++)
        for (int64_t unit = 0; unit < cnn->features.width; unit++, outputs++)
            *features++ = *outputs = relu(*outputs + linear.bias[unit]);
    return true;
}

/* ---- The backward pass ---- */

/* Backpropagates `count` rows through a layer's product and the ReLU before it. The bias gradient
 * sums only the first `n_biases` columns, which hold exactly one partial of every output. */
static void layer_backward(const Cnn *cnn, int layer, const Table *grad, int64_t count,
                           int64_t n_biases, CnnWeights weight_grads, float *input_grad) {
    const Table *inputs = cnn->inputs + layer;
    const Matrix rows = row_major(grad->rows, grad->width);
    const float one = 1;
    matmul(weight_grads.matrix, transposed(inputs->rows, inputs->width), rows, inputs->width, count,
           grad->width);
    const Matrix row_of_ones = {&one, .row_stride = 1, .column_stride = 0};
    matmul(weight_grads.bias, row_of_ones, rows, 1, count, n_biases);
    if (!layer)
        return;
    matmul(input_grad, rows, transposed(cnn->weights[layer].matrix, grad->width), count,
           grad->width, inputs->width);
    relu_backward(input_grad, inputs, count);
}

/* Returns how many patches the first `count` windows use. They are the first in their table. */
static int64_t count_used_patches(const Table *windows, int64_t count) {
    int32_t last = 0;
    for (const int32_t *patch = windows->rows; patch < (int32_t *)table_row(windows, count);
         patch++)
        last = *patch > last ? *patch : last;
    return last + 1;
}

/* Replaces a table with an empty one that has room for `count` rows. */
static bool table_reset(Table *table, int64_t count, int64_t width) {
    free(table->rows);
    *table = (Table){.width = width};
    return table_reserve(table, count);
}

bool cnn_backward(const Cnn *cnn, float *feature_grad, int64_t count,
                  const CnnWeights *weight_grads) {
    const int64_t features = cnn->features.width, flattened = cnn->inputs[N_CONV].width;
    Table product_grad = {0}, input_grad = {0};
    bool has_memory =
        table_reset(&product_grad, count, flattened) && table_reset(&input_grad, count, flattened);
    if (has_memory) {
        relu_backward(feature_grad, &cnn->features, count);
        layer_backward(cnn, N_CONV, &(Table){.rows = feature_grad, .width = features}, count,
                       features, weight_grads[N_CONV], product_grad.rows);
        transpose_rows(input_grad.rows, product_grad.rows, count, flattened,
                       CONV[N_CONV - 1].channels);
    }
    for (int layer = N_CONV - 1; layer >= 0 && has_memory; layer--) {
        const Table *windows = layer_windows(&cnn->patches, layer);
        const int64_t patches = count_used_patches(windows, count);
        if (!(has_memory = table_reset(&product_grad, patches, cnn->partials[layer].width)))
            break;
        sum_partials_backward((Sums){product_grad.rows, input_grad.rows, windows->rows, count,
                                     cnn->patches.windows[layer], layer},
                              patches);
        if (!(has_memory = table_reset(&input_grad, layer ? patches : 0, cnn->inputs[layer].width)))
            break;
        layer_backward(cnn, layer, &product_grad, patches, CONV[layer].channels,
                       weight_grads[layer], input_grad.rows);
        count = patches;
    }
    free(product_grad.rows);
    free(input_grad.rows);
    return has_memory;
}
