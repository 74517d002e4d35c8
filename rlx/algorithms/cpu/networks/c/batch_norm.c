/* The layers of XQC. layers.h describes the arguments. */

#include <string.h>

#include "common.h"
#include "matmul.h"

/* Sets the mean and the biased variance of each column. */
INLINE void column_moments(float *restrict mean, float *restrict variance, const float *matrix,
                           int64_t rows, int64_t columns) {
    memset(mean, 0, columns * sizeof *mean);
    memset(variance, 0, columns * sizeof *variance);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < columns; i++)
            mean[i] += matrix[row * columns + i];
    for (int64_t i = 0; i < columns; i++)
        mean[i] /= rows;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = 0; i < columns; i++) {
            const float offset = matrix[row * columns + i] - mean[i];
            variance[i] += offset * offset;
        }
    }
    for (int64_t i = 0; i < columns; i++)
        variance[i] /= rows;
}

/* Normalises a row in place, and writes its outputs. None of them is below `floor`. */
INLINE void normalize_row(float *restrict values, float *restrict outputs, const BatchNormPass pass,
                          float floor) {
    for (int64_t i = 0; i < pass.units; i++) {
        values[i] = (values[i] - pass.mean[i]) * pass.inverse_std[i];
        const float output = values[i] * pass.scale[i] + pass.shift[i];
        outputs[i] = output < floor ? floor : output;
    }
}

VECTORISED void batch_norm_forward(const BatchNormPass *argument, bool is_training, float momentum,
                                   float eps) {
    const BatchNormPass pass = *argument;
    const int64_t rows = pass.batch_size, units = pass.units;
    if (pass.weight)
        (pass.has_sparse_inputs ? matmul : gemm)(
            pass.normalized, row_major(pass.inputs, pass.n_inputs),
            transposed(pass.weight, pass.n_inputs), rows, pass.n_inputs, units);
    else
        memcpy(pass.normalized, pass.inputs, rows * units * sizeof(float));

    float *variance = pass.inverse_std;
    if (is_training) {
        column_moments(pass.mean, variance, pass.normalized, rows, units);
        for (int64_t i = 0; i < units; i++) {
            const float unbiased = variance[i] * rows / (rows - 1);
            pass.running_mean[i] += momentum * (pass.mean[i] - pass.running_mean[i]);
            pass.running_var[i] += momentum * (unbiased - pass.running_var[i]);
        }
    } else {
        memcpy(pass.mean, pass.running_mean, units * sizeof(float));
        memcpy(variance, pass.running_var, units * sizeof(float));
    }
    for (int64_t i = 0; i < units; i++)
        pass.inverse_std[i] = 1 / sqrtf(variance[i] + eps);
    for (int64_t row = 0; row < rows; row++)
        normalize_row(pass.normalized + row * units, pass.outputs + row * units, pass,
                      pass.weight ? 0 : -INFINITY);
}

INLINE void add_parameter_grads(float *restrict scale_grad, float *restrict shift_grad,
                                const float *grad, const float *normalized, int64_t units) {
    for (int64_t i = 0; i < units; i++) {
        scale_grad[i] += grad[i] * normalized[i];
        shift_grad[i] += grad[i];
    }
}

/* Turns the gradient of a row's outputs into that of its values before normalisation. In training,
 * each value also moves the batch's mean and variance, which `share` of the two sums accounts for.
 */
INLINE void normalize_row_backward(float *restrict grad, const float *normalized,
                                   const BatchNormPass pass, bool was_training) {
    const float share = 1.0f / pass.batch_size;
    for (int64_t i = 0; i < pass.units; i++) {
        if (was_training)
            grad[i] -= share * (pass.shift_grad[i] + normalized[i] * pass.scale_grad[i]);
        grad[i] *= pass.scale[i] * pass.inverse_std[i];
    }
}

VECTORISED void batch_norm_backward(const BatchNormPass *argument, bool was_training) {
    const BatchNormPass pass = *argument;
    const int64_t rows = pass.batch_size, units = pass.units;
    float *grad = pass.output_grad;
    for (int64_t i = 0; pass.weight && i < rows * units; i++) {
        const float value = grad[i];
        grad[i] = pass.outputs[i] <= 0 ? 0 : value;
    }
    if (was_training) {
        memset(pass.scale_grad, 0, units * sizeof(float));
        memset(pass.shift_grad, 0, units * sizeof(float));
        for (int64_t start = 0; start < rows * units; start += units)
            add_parameter_grads(pass.scale_grad, pass.shift_grad, grad + start,
                                pass.normalized + start, units);
        for (int64_t start = 0; start < rows * units; start += units)
            normalize_row_backward(grad + start, pass.normalized + start, pass, true);
    } else {
        for (int64_t start = 0; start < rows * units; start += units)
            normalize_row_backward(grad + start, pass.normalized + start, pass, false);
    }

    if (!pass.weight) {
        memcpy(pass.input_grad, grad, rows * units * sizeof(float));
        return;
    }
    /* Only with running statistics does the gradient keep the zeros of the ReLU. */
    (was_training ? gemm : matmul)(pass.input_grad, row_major(grad, units),
                                   row_major(pass.weight, pass.n_inputs), rows, units,
                                   pass.n_inputs);
    if (was_training)
        gemm(pass.weight_grad, transposed(grad, units), row_major(pass.inputs, pass.n_inputs),
             units, rows, pass.n_inputs);
}

VECTORISED void normalize_rows(float *matrix, int64_t rows, int64_t columns) {
    for (float *row = matrix; row < matrix + rows * columns; row += columns) {
        const float factor = 1 / sqrtf(dot(row, row, columns));
        for (int64_t i = 0; i < columns; i++)
            row[i] *= factor;
    }
}
