// The compiler's portable vectors, which become AVX-512, AVX2, NEON or SSE as the target allows.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

// Every matmul keeps two vectors of sums for each of a few rows, which fills AVX2's registers.
#define PANEL (2 * LANES)
#define STRIP 6  // those rows
#define CACHE_LINE 64

#define EXPORT __attribute__((visibility("default")))
// Called with constant sizes, such a function is a template: its loops unroll into registers.
#define INLINE static inline __attribute__((always_inline))
#define OUTLINED __attribute__((noinline))  // shared by the templates, which then compile sooner
#define RARE static __attribute__((cold, noinline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define UNROLL_TWICE _Pragma("clang loop unroll_count(2)")
#define ROLLED _Pragma("clang loop unroll(disable)")

typedef float vec __attribute__((ext_vector_type(LANES), aligned(4)));
typedef int32_t ivec __attribute__((ext_vector_type(LANES), aligned(4)));
typedef _Float16 hvec __attribute__((ext_vector_type(LANES), aligned(2)));
typedef uint8_t bvec __attribute__((ext_vector_type(LANES), aligned(1)));

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE void prefetch(const char *from, int64_t num_bytes) {
    ROLLED for (int64_t at = 0; at < num_bytes; at += CACHE_LINE)
        __builtin_prefetch(from + at, 0, 2);
}

// The first `count` lanes, or all of them. The rest are read as zeros, and are not written.
RARE vec load_some(const float *from, int64_t count) {
    vec lanes = 0;
    memcpy(&lanes, from, max(count, 0) * sizeof *from);
    return lanes;
}

RARE void store_some(float *to, vec lanes, int64_t count) {
    memcpy(to, &lanes, max(count, 0) * sizeof *to);
}

INLINE vec load(const float *from, int64_t count) {
    return count >= LANES ? *(const vec *)from : load_some(from, count);
}

INLINE void store(float *to, vec lanes, int64_t count) {
    if (count >= LANES) *(vec *)to = lanes;
    else store_some(to, lanes, count);
}

INLINE vec choose(ivec where, vec yes, vec no) { return where ? yes : no; }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

INLINE float total(vec lanes) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += lanes[i];
    return sum;
}

// 2^x for x <= 0, within 2 ulp. It is exactly 1 at 0, and exactly 0 below -126.
INLINE vec power_of_two(vec x) {
    // Adding it leaves the nearest integer in the low bits, with an exponent's bias.
    const float rounder = 0x1.8p23f + 127;
    vec shifted = x + rounder, f = x - (shifted - rounder);
    vec series = 1.5353362e-4f * f + 1.3398874e-3f;
    series = series * f + 9.6184374e-3f;
    series = series * f + 5.5503325e-2f;
    series = series * f + 2.4022648e-1f;
    series = series * f + 6.9314720e-1f;
    series = series * f + 1;
    return choose(x < -126, 0, series * (vec)((ivec)shifted << 23));
}

INLINE vec sigmoid(vec x) {
    vec small = power_of_two(__builtin_elementwise_abs(x) * (float)-M_LOG2E);
    return choose(x < 0, small, 1) / (1 + small);
}
