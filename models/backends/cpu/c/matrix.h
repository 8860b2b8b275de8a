// A weight matrix in memory, and how its values are widened to float32.
//
// A matrix is stored in panels of PANEL outputs. A panel is a list of lines, and a line has each of
// those outputs' weights for one input. In a quantised format, a line has a 32-bit word for each
// output instead, which holds the codes of 4 or 8 inputs with the first in its lowest bits.
#pragma once

#include "vector.h"

#define SCALES_AHEAD 1024  // bytes to prefetch

enum { BFLOAT16, FLOAT16, FLOAT32, INT8, FP8, INT4, FP4, NUM_FORMATS };

// A quantised weight is (the value of its code - zero point) * scale * output scale.
typedef struct {
    const char *panels;  // in bfloat16, outputs n and n + LANES share a 32-bit word
    const float *bias;   // or null
    int64_t format, in_features, out_features, panel_bytes;
    const char *scales;          // [panels, groups] lines in `scale_format`
    const uint8_t *zero_points;  // [panels, groups, PANEL], or null for the middle of the range
    const float *output_scales;  // [panels, PANEL], or null
    int64_t scale_format, group_size, num_groups;
    int64_t has_int8_inputs;  // whether `matmul` rounds the inputs, and takes integer dot products
    const struct Lora *lora;  // or null
} Matrix;

// One group's parameters, for the two halves of a panel.
typedef struct {
    vec scales[2];
    ivec zero_points[2];
} Group;

INLINE int is_quantized(int format) { return format >= INT8; }
INLINE int code_bits(int format) { return format >= INT4 ? 4 : 8; }
INLINE int inputs_per_line(int format) { return is_quantized(format) ? 32 / code_bits(format) : 1; }
INLINE int64_t line_bytes(int format) { return PANEL * (format < FLOAT32 ? 2 : 4); }

INLINE vec widen(const char *line, int half, int format) {
    if (format == FLOAT32) return ((const vec *)line)[half];
    if (format == FLOAT16) return __builtin_convertvector(((const hvec *)line)[half], vec);
    return (vec)(half ? *(const ivec *)line & -65536 : *(const ivec *)line << 16);
}

INLINE Group load_group(const Matrix *m, int64_t panel, int64_t number, int format) {
    int64_t line = panel * m->num_groups + number;
    const char *scales = m->scales + line * line_bytes(m->scale_format);
    __builtin_prefetch(scales + SCALES_AHEAD, 0, 2);
    Group group;
    UNROLL for (int h = 0; h < 2; h++) {
        group.scales[h] = widen(scales, h, m->scale_format);
        if (format == FP4 && m->output_scales)
            group.scales[h] *= ((const vec *)m->output_scales)[2 * panel + h];
        group.zero_points[h] = 1 << (code_bits(format) - 1);
        if (m->zero_points)
            group.zero_points[h] =
                __builtin_convertvector(((const bvec *)m->zero_points)[2 * line + h], ivec);
    }
    return group;
}

// The value of the small float (E4M3 or E2M1) in each word's lowest bits. Its bits go in place as
// if it were normal, and a subnormal one is then corrected. A float32 subnormal would be slow.
INLINE vec decode_float(ivec words, int exponent_bits, int mantissa_bits) {
    int num_bits = exponent_bits + mantissa_bits, bias = (1 << (exponent_bits - 1)) - 1;
    ivec fields = (words & ((1 << num_bits) - 1)) << (23 - mantissa_bits);
    vec normal = (vec)(fields + ((127 - bias) << 23)), subnormal = 2 * normal - 2.0f / (1 << bias);
    vec magnitude = choose(subnormal < normal, subnormal, normal);
    return (vec)((ivec)magnitude | (words << (31 - num_bits) & INT32_MIN));
}

// The weights whose codes are in the words' lowest bits.
INLINE vec dequantize(ivec words, const Group *group, int half, int format) {
    if (format == FP8) return decode_float(words, 4, 3) * group->scales[half];
    if (format == FP4) return decode_float(words, 2, 1) * group->scales[half];
    ivec values = (words & ((1 << code_bits(format)) - 1)) - group->zero_points[half];
    return __builtin_convertvector(values, vec) * group->scales[half];
}
