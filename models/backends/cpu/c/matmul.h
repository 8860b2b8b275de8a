// out = rows @ weights.T + bias + residual, with the weights as stored and every sum in float32.
//
// Each output is one chain of additions in the order of its inputs. So a row's result does not
// depend, even in its last bit, on the other rows or on the number of threads.
#pragma once

#include "thread_pool.h"

#define BLOCK (16 * STRIP)       // rows that share one reading of the weights
#define TALL (8 * STRIP)         // rows that share one widening of them, at least
#define BLOCK_FLOATS (48 << 10)  // how much of those rows a core's cache is trusted to hold
#define ITEM_WEIGHTS (16 << 10)  // the least work for one item, with a single strip

enum { BFLOAT16, FLOAT16, FLOAT32 };

typedef struct {
    // [panels, in_width, PANEL]. In bfloat16, outputs n and n + LANES share a 32-bit word.
    const char *panels;
    const float *bias;  // or null
    int64_t format, in_features, out_features;
} Matrix;

typedef struct {
    Matrix matrix;
    const float *rows, *residual;
    float *out;
    int64_t num_rows, block_rows, item_panels, block_items;
} MatmulJob;

// Some inputs of one panel, for a strip of rows.
typedef struct {
    int64_t row, column, start, stop;
    const char *weights;
    const char *upcoming;  // weights to prefetch, at `prefetch_stride` bytes for each input
    int64_t prefetch_stride;
} Slice;

INLINE int64_t line_bytes(int format) { return PANEL * (format == FLOAT32 ? 4 : 2); }

INLINE vec widen(const char *line, int half, int format) {
    if (format == FLOAT32) return ((const vec *)line)[half];
    if (format == FLOAT16) return __builtin_convertvector(((const hvec *)line)[half], vec);
    return (vec)(half ? *(const ivec *)line & -65536 : *(const ivec *)line << 16);
}

// Also stores the weights as float32 in `widened`, unless that is null.
INLINE void matmul_strip(const MatmulJob *p, Slice slice, int num_rows, int format, vec *widened) {
    const Matrix *m = &p->matrix;
    const float *rows = p->rows + slice.row * m->in_features;
    int64_t corner = slice.row * m->out_features + slice.column;
    int64_t room = m->out_features - slice.column;
    vec sums[STRIP][2];
    UNROLL for (int r = 0; r < num_rows; r++)
        UNROLL for (int h = 0; h < 2; h++) {
            int64_t at = corner + r * m->out_features + h * LANES;
            sums[r][h] = slice.start ? load(p->out + at, room - h * LANES) : 0;
        }

    _Pragma("clang loop unroll_count(2)") for (int64_t k = slice.start; k < slice.stop; k++) {
        __builtin_prefetch(slice.upcoming, 0, 2);
        vec low = widen(slice.weights, 0, format), high = widen(slice.weights, 1, format);
        if (widened) *widened++ = low, *widened++ = high;
        UNROLL for (int r = 0; r < num_rows; r++) {
            sums[r][0] += rows[r * m->in_features + k] * low;
            sums[r][1] += rows[r * m->in_features + k] * high;
        }
        slice.weights += line_bytes(format), slice.upcoming += slice.prefetch_stride;
    }

    UNROLL for (int r = 0; r < num_rows; r++)
        UNROLL for (int h = 0; h < 2; h++) {
            int64_t at = corner + r * m->out_features + h * LANES, count = room - h * LANES;
            if (slice.stop == m->in_features) {
                if (m->bias) sums[r][h] += load(m->bias + slice.column + h * LANES, count);
                if (p->residual) sums[r][h] += load(p->residual + at, count);
            }
            store(p->out + at, sums[r][h], count);
        }
}

INLINE Slice below(Slice slice, int height) {
    slice.row += height, slice.upcoming += slice.prefetch_stride * (slice.stop - slice.start);
    return slice;
}

// The strips are of even height.
INLINE void matmul_strips(const MatmulJob *p, Slice slice, int64_t num_rows, int format) {
    for (int64_t num_strips = divide_up(num_rows, STRIP); num_strips; num_strips--) {
        int height = divide_up(num_rows, num_strips);
        UNROLL for (int known = 1; known <= STRIP; known++)
            if (height == known) matmul_strip(p, slice, known, format, NULL);
        slice = below(slice, height), num_rows -= height;
    }
}

// Each strip fetches its part of the next panel from memory. Widening competes with multiplying
// for a core's ports, so in a tall block the first strip does it for all.
INLINE void matmul_panel(const MatmulJob *p, Slice slice, int64_t num_rows, int format) {
    slice.prefetch_stride = divide_up(line_bytes(format), divide_up(num_rows, STRIP));
    if (format == FLOAT32 || num_rows < TALL) return matmul_strips(p, slice, num_rows, format);
    _Alignas(CACHE_LINE) vec widened[2 * BLOCK_FLOATS / TALL];
    matmul_strip(p, slice, STRIP, format, widened);
    slice.weights = (const char *)widened;
    matmul_strips(p, below(slice, STRIP), num_rows - STRIP, FLOAT32);
}

// An item is a few panels for a block of rows.
static void matmul_item(const void *job, int64_t item) {
    const MatmulJob *p = job;
    const Matrix *m = &p->matrix;
    int64_t row = item / p->block_items * p->block_rows;
    int64_t num_rows = min(p->block_rows, p->num_rows - row);
    int64_t first = item % p->block_items * p->item_panels;
    int64_t end = min(first + p->item_panels, divide_up(m->out_features, PANEL));
    int64_t depth = divide_up(m->in_features, divide_up(num_rows * m->in_features, BLOCK_FLOATS));
    int64_t line = line_bytes(m->format);
    for (int64_t start = 0; start < m->in_features; start += depth)
        for (int64_t panel = first; panel < end; panel++) {
            const char *weights = m->panels + (panel * m->in_features + start) * line;
            Slice slice = {row,     panel * PANEL, start, min(start + depth, m->in_features),
                           weights, weights + m->in_features * line};
            UNROLL for (int format = BFLOAT16; format <= FLOAT32; format++)
                if (m->format == format) matmul_panel(p, slice, num_rows, format);
        }
}

// `residual` may be null. It must not overlap `out`.
EXPORT void matmul(const Matrix *matrix, const float *rows, int64_t num_rows,
                   const float *residual, float *out) {
    if (!num_rows) return;
    int64_t num_blocks = divide_up(num_rows, BLOCK);
    int64_t num_panels = divide_up(matrix->out_features, PANEL);
    int64_t block_rows = divide_up(divide_up(num_rows, num_blocks), STRIP) * STRIP;
    // Rows that do not fit the cache are read again for each item, so then items are larger.
    int64_t item_panels = min(num_rows, block_rows) * matrix->in_features > BLOCK_FLOATS
                              ? min(12, divide_up(num_panels, thread_pool.num_workers + 1))
                              : divide_up(ITEM_WEIGHTS, matrix->in_features * PANEL);
    int64_t block_items = divide_up(num_panels, item_panels);
    MatmulJob job = {*matrix, rows, residual, out, num_rows, block_rows, item_panels, block_items};
    parallel_for(matmul_item, &job, divide_up(num_rows, block_rows) * block_items);
}
