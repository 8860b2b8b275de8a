// The KV cache's elements in BFLOAT16, FLOAT16 or FLOAT32. They are widened as they are loaded.
#pragma once

#include "matrix.h"

#define FLOAT16_MAX 65504.0f

typedef uint16_t svec __attribute__((ext_vector_type(LANES), aligned(2)));

INLINE int64_t element_bytes(int format) { return format == FLOAT32 ? 4 : 2; }

INLINE char *element(char *first, int64_t index, int format) {
    return first + index * element_bytes(format);
}

INLINE vec load_elements(char *first, int64_t index, int format) {
    const char *from = element(first, index, format);
    if (format != BFLOAT16) return widen(from, 0, format);
    return (vec)(__builtin_convertvector(*(const svec *)from, ivec) << 16);
}

// Rounds to the nearest, with ties to even.
INLINE uint16_t to_bfloat16(float x) {
    uint32_t bits = __builtin_bit_cast(uint32_t, x);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Saturates, since one infinite key would turn all of a sequence's later scores into NaN.
INLINE _Float16 to_float16(float x) {
    return x > FLOAT16_MAX ? FLOAT16_MAX : x < -FLOAT16_MAX ? -FLOAT16_MAX : x;
}

// Writes `count` elements, which are `stride` apart.
INLINE void store_elements(char *first, int64_t stride, const float *from, int64_t count,
                           int format) {
    if (format == BFLOAT16)
        for (int64_t n = 0; n < count; n++) ((uint16_t *)first)[n * stride] = to_bfloat16(from[n]);
    else if (format == FLOAT16)
        for (int64_t n = 0; n < count; n++) ((_Float16 *)first)[n * stride] = to_float16(from[n]);
    else if (stride > 1)
        for (int64_t n = 0; n < count; n++) ((float *)first)[n * stride] = from[n];
    else
        memcpy(first, from, count * sizeof *from);
}
