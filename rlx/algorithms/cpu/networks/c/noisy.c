/* The noisy layers of Rainbow. layers.h describes the arguments. */

#include "common.h"

VECTORISED void noisy_forward(const NoisyLayer *argument) {
    const NoisyLayer layer = *argument;
    for (int64_t i = 0; i < layer.inputs + layer.outputs; i++)
        layer.noise[i] = copysignf(sqrtf(fabsf(layer.noise[i])), layer.noise[i]);
    for (int64_t unit = 0; unit < layer.outputs; unit++) {
        const float unit_noise = layer.noise[layer.inputs + unit];
        const int64_t start = unit * layer.inputs;
        float *restrict noisy_weight = layer.noisy_weight + start;
        for (int64_t i = 0; i < layer.inputs; i++)
            noisy_weight[i] =
                layer.weight[start + i] + layer.weight_std[start + i] * unit_noise * layer.noise[i];
        layer.noisy_bias[unit] = layer.bias[unit] + layer.bias_std[unit] * unit_noise;
    }
}

VECTORISED void noisy_backward(const NoisyLayer *argument) {
    const NoisyLayer layer = *argument;
    for (int64_t unit = 0; unit < layer.outputs; unit++) {
        const float unit_noise = layer.noise[layer.inputs + unit];
        const int64_t start = unit * layer.inputs;
        float *restrict std_grad = layer.weight_std_grad + start;
        for (int64_t i = 0; i < layer.inputs; i++)
            std_grad[i] = layer.weight_grad[start + i] * unit_noise * layer.noise[i];
        layer.bias_std_grad[unit] = layer.bias_grad[unit] * unit_noise;
    }
}
