/* Vector instructions, and the small functions that all kernels use. */

#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

/* The library exports the functions of these headers, and nothing else. */
#pragma GCC visibility push(default)
#include "../avx512.h"
#include "../kernels.h"
#include "../layers.h"
#include "../lstm.h"
#include "../normalization.h"
#pragma GCC visibility pop

/* -march=native is not used, because a cluster's nodes may have different CPUs. Outside x86, every
 * CPU has 16-byte vectors. The tests define PORTABLE to try that build on x86. */
#if defined(__x86_64__) && !defined(PORTABLE)
#define USES_X86_VECTORS
#define CPU_IS_SUPPORTED (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
/* The tests define EMULATE_AVX512 to compile the code that has 16 lanes for AVX2. */
#ifdef EMULATE_AVX512
#define CPU_HAS_AVX512 1
#define AVX512_TARGET "avx2,fma"
#else
#define CPU_HAS_AVX512 __builtin_cpu_supports("avx512f")
#define AVX512_TARGET "avx2,fma,avx512f"
#endif
#ifdef WANTS_AVX512
#define LANES 16
#define VECTORISED __attribute__((target(AVX512_TARGET)))
#else
#define LANES 8
#define VECTORISED __attribute__((target("avx2,fma")))
#endif
#else
#define LANES 4
#define VECTORISED
#define CPU_IS_SUPPORTED 1
#endif

/* A function that a VECTORISED one calls gets the vector instructions only if it is inlined. */
#define INLINE static inline __attribute__((always_inline))

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

typedef struct {
    int64_t start, count;
} Range;

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Splits `length` items into `parts` ranges of nearly equal size, and returns number `part`. */
INLINE Range split_range(int64_t length, int64_t part, int64_t parts) {
    const int64_t start = length * part / parts;
    return (Range){start, length * (part + 1) / parts - start};
}

/* The comparison is this way round so that a NaN stays a NaN. */
INLINE float relu(float value) { return value < 0 ? 0 : value; }

INLINE float clamp(float value, float low, float high) {
    value = value < low ? low : value;
    return value > high ? high : value;
}

/* The compiler vectorises a sum only if it is written with a partial sum for each lane. */
INLINE float dot(const float *left, const float *right, int64_t count) {
    Vector sums = {0};
    float total = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        sums += *(const Vector *)(left + i) * *(const Vector *)(right + i);
    for (; i < count; i++)
        total += left[i] * right[i];
    for (int lane = 0; lane < LANES; lane++)
        total += sums[lane];
    return total;
}

/* exp(x) = power * (1 + series) */
typedef struct {
    float power, series;
} Exponential;

/* exp(x) in a form that the compiler can vectorise. With x = n ln 2 + r, exp(x) is 2^n exp(r), and
 * r is small enough for a short series. */
INLINE Exponential split_exp(float x) {
    /* Adding this rounds to a whole number, and leaves n + 127 in the float's lowest bits. */
    const float rounder = 0x1.8p23f + 127;
    union {
        float value;
        uint32_t bits;
    } power = {x * (float)M_LOG2E + rounder};
    const float n = power.value - rounder, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    power.bits <<= 23;
    const float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    return (Exponential){power.value, r + r * r * (1 / 2.f + r * (1 / 6.f + r * tail))};
}

/* exp(x) - 1, for the range in which tanh and ELU vary. */
INLINE float fast_expm1(float x) {
    const Exponential parts = split_exp(x < -20 ? -20 : x > 20 ? 20 : x);
    return parts.power * parts.series + (parts.power - 1);
}

/* exp(x) for x up to 0. Far below, it stays large enough for its products not to be subnormal. */
INLINE float fast_exp(float x) {
    const Exponential parts = split_exp(x < -30 ? -30 : x);
    return parts.power * parts.series + parts.power;
}

INLINE float fast_tanh(float x) {
    const float e = fast_expm1(2 * x);
    return e / (e + 2);
}
