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

#define WEIGHT_OFFSET 128  // x86 multiplies unsigned bytes by signed ones
INLINE ivec dot4(ivec sums, ivec weights, int32_t inputs) {
    return (ivec)X86(dpbusd_epi32)((x86_vec)sums, (x86_vec)weights, (x86_vec)(ivec)inputs);
}

#elif defined(X86)

#define WEIGHT_OFFSET 128
// Without VNNI, each two neighbouring products are first added in 16 bits. So with 8-bit weights,
// the two inputs must not add up to more than 128 in magnitude.
#define SUMS_PAIRS 1
INLINE short_vec dot2(ivec weights, int32_t inputs) {
    return (short_vec)X86(maddubs_epi16)((x86_vec)weights, (x86_vec)(ivec)inputs);
}

INLINE ivec add_pairs(short_vec pairs) {
    return (ivec)X86(madd_epi16)((x86_vec)pairs, X86(set1_epi16)(1));
}

INLINE ivec dot4(ivec sums, ivec weights, int32_t inputs) {
    sums += add_pairs(dot2(weights, inputs));
    __asm__("" : "+v"(sums));  // or the compiler reorders the additions, and runs out of registers
    return sums;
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

// The same for weights from 0 to 15 with no offset, and for at most eight calls. `nibble_sums`
// gives the result.
#ifdef SUMS_PAIRS

INLINE ivec dot4_nibbles(ivec partial_sums, ivec weights, int32_t inputs) {
    return (ivec)((short_vec)partial_sums + dot2(weights, inputs));
}
INLINE ivec nibble_sums(ivec partial_sums) { return add_pairs((short_vec)partial_sums); }

#else

#define SUMS_PAIRS 0
#define dot4_nibbles dot4
INLINE ivec nibble_sums(ivec sums) { return sums; }

#endif
