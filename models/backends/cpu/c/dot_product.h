// Dot products of four bytes in each lane, with the best instruction that the target has.
#pragma once

#include "vector.h"

typedef int8_t byte_vec __attribute__((ext_vector_type(4 * LANES), aligned(4)));
typedef int16_t short_vec __attribute__((ext_vector_type(2 * LANES), aligned(4)));

#if defined(__x86_64__)
#include <immintrin.h>
#if LANES == 16 && defined(__AVX512BW__)
#define X86(operation) _mm512_##operation
typedef __m512i x86_vec;
#elif LANES == 8
#define X86(operation) _mm256_##operation
typedef __m256i x86_vec;
#endif
#endif

// `dot4` adds to each sum the products of that lane's four weights and the four `inputs`. A
// weight's byte holds its value plus WEIGHT_OFFSET. No input may be -128.
#if defined(X86) && (defined(__AVX512VNNI__) || (LANES == 8 && defined(__AVXVNNI__)))

#define WEIGHT_OFFSET 128  // VNNI multiplies unsigned bytes by signed ones
INLINE ivec dot4(ivec sums, ivec weights, int32_t inputs) {
    return (ivec)X86(dpbusd_epi32)((x86_vec)sums, (x86_vec)weights, (x86_vec)(ivec)inputs);
}

#elif defined(X86)

#define WEIGHT_OFFSET 0
// Pairs of products are summed in 16 bits, which offset weights would overflow. So the unsigned
// factor is the weight's magnitude, and its sign moves to the input.
INLINE ivec dot4(ivec sums, ivec weights, int32_t inputs) {
    byte_vec w = (byte_vec)weights, x = (byte_vec)(ivec)inputs;
#if LANES == 8
    x86_vec with_sign = X86(sign_epi8)((x86_vec)x, (x86_vec)w);
#else
    x86_vec with_sign = (x86_vec)(w < 0 ? -x : x);
#endif
    x86_vec pairs = X86(maddubs_epi16)(X86(abs_epi8)((x86_vec)w), with_sign);
    return sums + (ivec)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
}

#elif defined(__ARM_FEATURE_DOTPROD)

#include <arm_neon.h>
#define WEIGHT_OFFSET 0
INLINE ivec dot4(ivec sums, ivec weights, int32_t inputs) {
    typedef union { ivec whole; int32x4_t parts[LANES / 4]; } Registers;
    Registers s = {sums}, w = {weights};
    UNROLL for (int n = 0; n < LANES / 4; n++)
        s.parts[n] = vdotq_s32(s.parts[n], (int8x16_t)w.parts[n], (int8x16_t)vdupq_n_s32(inputs));
    return s.whole;
}

#else

#define WEIGHT_OFFSET 0
INLINE ivec dot4(ivec sums, ivec weights, int32_t inputs) {
    short_vec w = (short_vec)weights, x = (short_vec)(ivec)inputs;
    ivec pairs = (ivec)((w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8));
    return sums + (pairs << 16 >> 16) + (pairs >> 16);
}

#endif
