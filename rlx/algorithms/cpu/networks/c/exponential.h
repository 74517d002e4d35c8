#pragma once

#include <math.h>

#include "machine.h"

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

INLINE float hyperbolic_tangent(float x) {
    const float grown = exp_minus_1(2 * x);
    return grown / (grown + 2);
}
