/* The forward and backward pass of SB3's NatureCNN, over one batch of images after another.
 *
 * Game frames repeat themselves: walls, background and sprites recur within an image and from one
 * image to the next. A convolution treats equal pieces of its input alike, so it need multiply each
 * only once. Take the first layer, whose 8x8 kernel moves in strides of 4:
 *
 * 1. The image is cut into 4x4 *patches*, which do not overlap. A hash table gives equal patches
 *    the same number. Of the 441 patches of an Atari frame, about one in five is new in a batch.
 * 2. The kernel always covers 2x2 patches, so a patch lies under each of its four quarters in turn.
 *    One matrix product multiplies each new patch with all four. The results are its *shares*.
 * 3. An output is the sum of four shares, one from each patch that it covers, and of the bias.
 *
 * A patch of the next layer is a few such outputs, and so is decided by the numbers of the patches
 * beneath it, its *window*. Equal windows are again computed once, and so on up.
 *
 * Going back, a share gets the sum of the gradients of all the outputs that it went into. Two more
 * products then give the gradients of the weights and of the patches. Nothing is approximated: only
 * the order of the sums differs from an ordinary convolution's.
 */

#include <stdlib.h>
#include <string.h>

#include "../machine.h"
#include "../product.h"
#include "../threads.h"
#include "shares.h"

/* Of the convolutions and then the linear layer. A matrix has a row for each input of a patch. */
typedef struct {
    float *matrix, *bias;
} Weights;

/* Remembers its work, which holds for as long as the weights stay as they are. */
typedef struct {
    Weights weights[LAYERS + 1];
    Patches patches;
    /* A row for each distinct patch of a convolution, and for each image after those. */
    Table inputs[LAYERS + 1], shares[LAYERS], features;
} Stream;

EXPORTED Stream *open_stream(const Weights *weights, int64_t channels, int64_t height,
                             int64_t width, int64_t features) {
    Stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return NULL;
    memcpy(stream->weights, weights, sizeof stream->weights);
    open_patches(&stream->patches, channels, (Size){height, width});
    stream->inputs[0].width = channels * SHAPES[0].stride * SHAPES[0].stride;
    for (int layer = 0; layer < LAYERS; layer++) {
        const int64_t reach = SHAPES[layer].reach, outputs = SHAPES[layer].channels;
        stream->shares[layer].width = reach * reach * outputs;
        stream->inputs[layer + 1].width =
            outputs_per_window(stream->patches.windows[layer], layer) * outputs;
    }
    stream->features.width = features;
    return stream;
}

EXPORTED void close_stream(Stream *stream) {
    close_patches(&stream->patches);
    for (int layer = 0; layer < LAYERS; layer++) {
        free(stream->inputs[layer].rows);
        free(stream->shares[layer].rows);
    }
    free(stream->inputs[LAYERS].rows);
    free(stream->features.rows);
    free(stream);
}

/* Rows of numbers that are each worked on alone. */
typedef struct {
    float *values;
    const float *outputs;
    int64_t count, width, lines;
} Rows;

#define ROWS_PER_TASK 64

static void transpose_row(const void *job, int64_t index) {
    const Rows rows = *(const Rows *)job;
    const int64_t columns = rows.width / rows.lines;
    const float *from = rows.outputs + index * rows.width;
    float *to = rows.values + index * rows.width;
    for (int64_t column = 0; column < columns; column++)
        for (int64_t line = 0; line < rows.lines; line++)
            *to++ = from[line * columns + column];
}

/* Each row holds a matrix of that many `lines`. */
static void transpose_rows(float *to, const float *from, int64_t count, int64_t width,
                           int64_t lines) {
    run_tasks(transpose_row, &(Rows){to, from, count, width, lines}, count);
}

VECTORISED static void switch_off(const void *job, int64_t task) {
    const Rows rows = *(const Rows *)job;
    const int64_t end = least((task + 1) * ROWS_PER_TASK, rows.count) * rows.width;
    for (int64_t index = task * ROWS_PER_TASK * rows.width; index < end; index++) {
        const float value = rows.values[index];
        rows.values[index] = rows.outputs[index] <= 0 ? 0 : value;
    }
}

/* Turns the gradient of the first `count` rows of a ReLU's outputs into that of its inputs. */
static void undo_relu(float *gradient, const Table *outputs, int64_t count) {
    const Rows rows = {gradient, outputs->rows, count, outputs->width, 1};
    run_tasks(switch_off, &rows, pieces(count, ROWS_PER_TASK));
}

/* Adds the rows that bring a table to `count`, and returns the first of them. */
static float *extend_to(Table *table, int64_t count) {
    float *added = row_at(table, table->count);
    table->count = count;
    return added;
}

/* Adds a row to `results` for each of the `inputs` that has none yet. */
static float *multiply_new(Table *results, const Table *inputs, const float *matrix) {
    const int64_t done = results->count;
    float *added = extend_to(results, inputs->count);
    multiply(added, by_rows(row_at(inputs, done), inputs->width), by_rows(matrix, results->width),
             inputs->count - done, inputs->width, results->width);
    return added;
}

static bool make_room(Stream *stream, int64_t images) {
    bool has_memory =
        reserve(stream->inputs + LAYERS, images) && reserve(&stream->features, images);
    for (int layer = 0; layer < LAYERS && has_memory; layer++) {
        const int64_t more =
            stream->patches.distinct[layer].table.count - stream->shares[layer].count;
        has_memory = reserve(stream->inputs + layer, more) && reserve(stream->shares + layer, more);
    }
    return has_memory;
}

VECTORISED static void scale_pixels(Table *inputs, const Table *patches) {
    const uint8_t *restrict pixels = row_at(patches, inputs->count);
    const int64_t count = (patches->count - inputs->count) * inputs->width;
    float *restrict scaled = extend_to(inputs, patches->count);
    for (int64_t index = 0; index < count; index++)
        scaled[index] = pixels[index] / 255.0f;
}

/* Fills in the `features` of the next `count` images. Returns false if memory has run out. */
EXPORTED bool convolve_forward(Stream *stream, const uint8_t *images, int64_t count,
                               float *features) {
    Table by_place = {.width = stream->inputs[LAYERS].width};
    if (!add_images(&stream->patches, images, count) || !make_room(stream, count) ||
        !reserve(&by_place, count))
        return false;

    scale_pixels(stream->inputs, &stream->patches.distinct[0].table);
    for (int layer = 0; layer < LAYERS; layer++) {
        const Table *windows = windows_over(&stream->patches, layer);
        Table *shares = stream->shares + layer, *next = stream->inputs + layer + 1;
        multiply_new(shares, stream->inputs + layer, stream->weights[layer].matrix);
        const int64_t done = next->count;
        float *added = extend_to(next, windows->count);
        const bool is_last = layer == LAYERS - 1;
        sum_shares((Sums){shares->rows, is_last ? by_place.rows : added, row_at(windows, done),
                          windows->count - done, stream->patches.windows[layer], layer},
                   stream->weights[layer].bias);
        /* The linear layer expects the channels first. */
        if (is_last)
            transpose_rows(added, by_place.rows, count, next->width,
                           next->width / SHAPES[layer].channels);
    }
    free(by_place.rows);

    const Weights linear = stream->weights[LAYERS];
    float *outputs = multiply_new(&stream->features, stream->inputs + LAYERS, linear.matrix);
    for (int64_t image = 0; image < count; image++)
        for (int64_t unit = 0; unit < stream->features.width; unit++, outputs++)
            *features++ = *outputs = relu(*outputs + linear.bias[unit]);
    return true;
}

/* Given the gradient of `count` rows of a layer's products, stores those of its weights, and that
 * of its inputs before their ReLU. Every output has one share among the first `biases` columns. */
static void undo_product(const Stream *stream, int layer, const Table *gradient, int64_t count,
                         int64_t biases, Weights result, float *of_inputs) {
    const Table *inputs = stream->inputs + layer;
    const Matrix rows = by_rows(gradient->rows, gradient->width);
    const float one = 1;
    multiply(result.matrix, transposed(inputs->rows, inputs->width), rows, inputs->width, count,
             gradient->width);
    const Matrix row_of_ones = {&one, .down = 1, .across = 0};
    multiply(result.bias, row_of_ones, rows, 1, count, biases);
    if (!layer)
        return;
    multiply(of_inputs, rows, transposed(stream->weights[layer].matrix, gradient->width), count,
             gradient->width, inputs->width);
    undo_relu(of_inputs, inputs, count);
}

/* The patches that the first `count` windows use are the first in their own table too. */
static int64_t patches_under(const Table *windows, int64_t count) {
    int32_t last = 0;
    for (const int32_t *patch = windows->rows; patch < (int32_t *)row_at(windows, count); patch++)
        last = *patch > last ? *patch : last;
    return last + 1;
}

static bool renew(Table *table, int64_t count, int64_t width) {
    free(table->rows);
    *table = (Table){.width = width};
    return reserve(table, count);
}

/* Stores the `gradients` of the weights, given that of the features of the first `count` images,
 * which is used up. Returns false if memory has run out. */
EXPORTED bool convolve_backward(const Stream *stream, float *gradient, int64_t count,
                                const Weights *gradients) {
    const int64_t features = stream->features.width, flattened = stream->inputs[LAYERS].width;
    Table of_products = {0}, of_inputs = {0};
    bool has_memory = renew(&of_products, count, flattened) && renew(&of_inputs, count, flattened);
    if (has_memory) {
        undo_relu(gradient, &stream->features, count);
        undo_product(stream, LAYERS, &(Table){.rows = gradient, .width = features}, count, features,
                     gradients[LAYERS], of_products.rows);
        transpose_rows(of_inputs.rows, of_products.rows, count, flattened,
                       SHAPES[LAYERS - 1].channels);
    }
    for (int layer = LAYERS - 1; layer >= 0 && has_memory; layer--) {
        const Table *windows = windows_over(&stream->patches, layer);
        const int64_t patches = patches_under(windows, count);
        if (!(has_memory = renew(&of_products, patches, stream->shares[layer].width)))
            break;
        spread_to_shares((Sums){of_products.rows, of_inputs.rows, windows->rows, count,
                                stream->patches.windows[layer], layer},
                         patches);
        if (!(has_memory = renew(&of_inputs, layer ? patches : 0, stream->inputs[layer].width)))
            break;
        undo_product(stream, layer, &of_products, patches, SHAPES[layer].channels, gradients[layer],
                     of_inputs.rows);
        count = patches;
    }
    free(of_products.rows);
    free(of_inputs.rows);
    return has_memory;
}
