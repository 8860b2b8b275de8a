// The matmul that rounds its inputs to int8, for weights that are integers too.
//
// Each block of a row's inputs has its own scale. A block's integer sum is exact, and the blocks
// are added in order. So here too, a row's result depends on neither other rows nor the threads.
#pragma once

#include <stdlib.h>

#include "dot_product.h"
#include "matmul_float.h"

#define INPUT_BLOCK 32  // every group of weights is a whole number of these
#define INT8_STRIP (LANES == 16 ? STRIP : 4)  // a row needs both integer and float sums
#define PREFETCH_AHEAD 4096  // bytes, for a single strip

typedef float block_floats __attribute__((ext_vector_type(INPUT_BLOCK), aligned(4)));
typedef int32_t block_ints __attribute__((ext_vector_type(INPUT_BLOCK), aligned(4)));
typedef int8_t block_bytes __attribute__((ext_vector_type(INPUT_BLOCK), aligned(4)));

typedef struct {
    int32_t codes[INPUT_BLOCK / 4];  // four in each
    int32_t correction;  // minus their sum; for 8-bit weights, times WEIGHT_OFFSET
    float scale;
} InputBlock;

typedef struct {
    MatmulJob job;
    InputBlock *blocks;  // [rows, num_blocks]
    int64_t num_blocks;
} Int8Job;

// Magnitudes are ordered as their bits are, and integers are quicker to compare.
INLINE float largest_magnitude(block_floats values) {
    return __builtin_bit_cast(float, __builtin_reduce_max((block_ints)values & INT32_MAX));
}

INLINE void quantize_block(block_floats inputs, int format, InputBlock *block) {
    float largest = largest_magnitude(inputs);
    if (SUMS_PAIRS && format == INT8) {
        block_floats pair_sums;
        pair_sums.lo = pair_sums.hi = inputs.even + inputs.odd;
        largest = fmaxf(largest, largest_magnitude(pair_sums));
    }
    block_floats scaled = inputs * (127 / (largest > 1e-30f ? largest : 1e-30f));
    block_ints codes = __builtin_convertvector(__builtin_elementwise_rint(scaled), block_ints);
    block_bytes bytes = __builtin_convertvector(codes, block_bytes);
    // A word of 4-bit weights is unpacked into its even inputs and then its odd ones.
#define EVEN_THEN_ODD(n) n, n + 2, n + 4, n + 6, n + 1, n + 3, n + 5, n + 7
    if (format == INT4)
        bytes = __builtin_shufflevector(bytes, bytes, EVEN_THEN_ODD(0), EVEN_THEN_ODD(8),
                                        EVEN_THEN_ODD(16), EVEN_THEN_ODD(24));
    memcpy(block->codes, &bytes, sizeof block->codes);
    block->correction = -__builtin_reduce_add(codes) * (format == INT8 ? WEIGHT_OFFSET : 1);
    block->scale = largest * (1.0f / 127);
}

static void quantize_item(const void *job, int64_t item) {
    const Int8Job *p = job;
    int64_t width = p->job.matrix.in_features, end = min((item + 1) * STRIP, p->job.num_rows);
    for (int64_t row = item * STRIP; row < end; row++)
        for (int64_t n = 0; n < p->num_blocks; n++) {
            const float *from = p->job.rows + row * width + n * INPUT_BLOCK;
            float padded[INPUT_BLOCK];
            if ((n + 1) * INPUT_BLOCK > width)
                from = memcpy(memset(padded, 0, sizeof padded), from, width % INPUT_BLOCK * 4);
            block_floats inputs = *(const block_floats *)from;
            quantize_block(inputs, p->job.matrix.format, p->blocks + row * p->num_blocks + n);
        }
}

// The weights of a block's inputs 4n to 4n + 3, as `dot4` takes them.
INLINE ivec unpack(const ivec *lines, int n, int half, int format) {
    if (format == INT8) return lines[2 * n + half] ^ (WEIGHT_OFFSET ? 0 : (int32_t)0x80808080);
    ivec words = lines[n / 2 * 2 + half];
    return (n % 2 ? words >> 4 : words) & 0x0F0F0F0F;
}

INLINE void int8_strip(const Int8Job *p, Slice slice, int num_rows, int format) {
    const Matrix *m = &p->job.matrix;
    const InputBlock *blocks = p->blocks + slice.row * p->num_blocks;
    int64_t block_bytes = INPUT_BLOCK / inputs_per_line(format) * line_bytes(format);
    int64_t group_blocks = divide_up(m->group_size, INPUT_BLOCK), stride = p->num_blocks;
    vec sums[STRIP][2] = {};
    for (int64_t number = 0, at = 0; at < p->num_blocks; number++) {
        Group group = load_group(m, slice.column / PANEL, number, format);
        for (int64_t end = min(p->num_blocks, at + group_blocks); at < end; at++) {
            prefetch(slice.upcoming, slice.prefetch_stride);
            const InputBlock *inputs = blocks + at;  // those of row r are r * stride further
            const ivec *lines = (const ivec *)slice.weights;
            ivec dots[STRIP][2];
            UNROLL for (int r = 0; r < num_rows; r++)
                dots[r][0] = dots[r][1] = format == INT8 ? inputs[r * stride].correction : 0;
            UNROLL for (int n = 0; n < INPUT_BLOCK / 4; n++) {
                ivec weights[2] = {unpack(lines, n, 0, format), unpack(lines, n, 1, format)};
                UNROLL for (int r = 0; r < num_rows; r++)
                    UNROLL for (int h = 0; h < 2; h++) {
                        int32_t codes = inputs[r * stride].codes[n];
                        dots[r][h] = format == INT8 ? dot4(dots[r][h], weights[h], codes)
                                                    : dot4_nibbles(dots[r][h], weights[h], codes);
                    }
            }
            UNROLL for (int r = 0; r < num_rows; r++)
                UNROLL for (int h = 0; h < 2; h++) {
                    const InputBlock *block = inputs + r * stride;
                    ivec dot = dots[r][h];
                    if (format == INT4)
                        dot = nibble_sums(dot) + block->correction * group.zero_points[h];
                    vec scales = block->scale * group.scales[h];
                    sums[r][h] += __builtin_convertvector(dot, vec) * scales;
                }
            slice.weights += block_bytes, slice.upcoming += slice.prefetch_stride;
        }
    }
    finish_strip(&p->job, slice, num_rows, sums);
}

// An item is a few panels for a block of rows. Each strip fetches its part of the next panel.
static void matmul_int8_item(const void *job, int64_t item) {
    const Int8Job *p = job;
    const Matrix *m = &p->job.matrix;
    int64_t row = item / p->job.block_items * p->job.block_rows;
    int64_t num_rows = min(p->job.block_rows, p->job.num_rows - row);
    int64_t first = item % p->job.block_items * p->job.item_panels;
    int64_t end = min(first + p->job.item_panels, divide_up(m->out_features, PANEL));
    int64_t num_strips = divide_up(num_rows, INT8_STRIP);
    int64_t stride = divide_up(m->panel_bytes / p->num_blocks, num_strips);
    for (int64_t panel = first; panel < end; panel++) {
        const char *weights = m->panels + panel * m->panel_bytes;
        int64_t ahead = num_strips == 1 ? PREFETCH_AHEAD : m->panel_bytes;
        Slice slice = {row, panel * PANEL, 0, m->in_features, weights, weights + ahead, stride};
        for (int64_t left = num_strips; left; left--) {
            int height = divide_up(row + num_rows - slice.row, left);
            UNROLL for (int known = 1; known <= INT8_STRIP; known++) {
                if (height == known && m->format == INT8) int8_strip(p, slice, known, INT8);
                if (height == known && m->format == INT4) int8_strip(p, slice, known, INT4);
            }
            slice.row += height, slice.upcoming += stride * p->num_blocks;
        }
    }
}

static void matmul_int8(const Matrix *matrix, const float *rows, int64_t num_rows,
                        const float *residual, float *out) {
    int64_t num_blocks = divide_up(matrix->in_features, INPUT_BLOCK);
    int64_t even_share = divide_up(num_rows, divide_up(num_rows, BLOCK));
    int64_t block_rows = divide_up(even_share, INT8_STRIP) * INT8_STRIP;
    int64_t item_panels = divide_up(2 * ITEM_WEIGHTS, matrix->in_features * PANEL);
    int64_t block_items = divide_up(divide_up(matrix->out_features, PANEL), item_panels);
    Int8Job job = {{*matrix, rows, residual, out, num_rows, block_rows, item_panels, block_items},
                   malloc(num_rows * num_blocks * sizeof(InputBlock)), num_blocks};
    if (!job.blocks) abort();
    parallel_for(quantize_item, &job, divide_up(num_rows, STRIP));
    parallel_for(matmul_int8_item, &job, divide_up(num_rows, block_rows) * block_items);
    free(job.blocks);
}
