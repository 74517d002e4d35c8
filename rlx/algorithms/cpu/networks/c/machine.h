/* What the kernels need of the machine: its vector instructions. And some arithmetic. */

#pragma once

#include <stdint.h>

/* Not -march=native, since a cluster's nodes need not be alike. Elsewhere than on x86, 16 bytes is
 * the width that every machine has; PORTABLE lets the tests try that on x86. */
#if defined(__x86_64__) && !defined(PORTABLE)
#define LANES 8
#define VECTORISED __attribute__((target("avx2,fma")))
#define IS_SUPPORTED (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#else
#define LANES 4
#define VECTORISED
#define IS_SUPPORTED 1
#endif

/* Only what is inlined gets the instructions of its caller. */
#define INLINE static inline __attribute__((always_inline))

/* For Python to call. All else is hidden. */
#define EXPORTED __attribute__((visibility("default")))

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

typedef struct {
    int64_t start, count;
} Range;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t pieces(int64_t length, int64_t size) { return (length + size - 1) / size; }

/* One of so many `parts` of about equal size. */
INLINE Range part_of(int64_t length, int64_t part, int64_t parts) {
    const int64_t start = length * part / parts;
    return (Range){start, length * (part + 1) / parts - start};
}

/* Written so that a NaN stays one. */
INLINE float relu(float value) { return value < 0 ? 0 : value; }
