// The matmul whose inputs stay in float32. Each weight is widened exactly as it is read.
//
// Each output is one chain of additions in the order of its inputs. So a row's result does not
// depend, even in its last bit, on the other rows or on the number of threads.
#pragma once

#include "matrix.h"
#include "thread_pool.h"

#define BLOCK (16 * STRIP)       // rows that share one reading of the weights
#define BLOCK_FLOATS (48 << 10)  // how much of those rows a core's cache is trusted to hold
#define MAX_DEPTH 1024           // inputs in a slice whose weights are widened once for all rows
#define ITEM_WEIGHTS (16 << 10)  // the least work for one item, with a single strip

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
    const char *upcoming;  // weights to prefetch, at `prefetch_stride` bytes for each line
    int64_t prefetch_stride;
} Slice;

// Writes a strip's sums. After the last input, it adds the bias and the residual to them.
static OUTLINED void store_sums(const MatmulJob *p, const Slice *slice, int num_rows,
                                vec sums[][2]) {
    const Matrix *m = &p->matrix;
    int is_last = slice->stop == m->in_features;
    for (int r = 0; r < num_rows; r++)
        UNROLL for (int h = 0; h < 2; h++) {
            int64_t column = slice->column + h * LANES, count = m->out_features - column;
            int64_t at = (slice->row + r) * m->out_features + column;
            vec sum = sums[r][h];
            if (is_last && m->bias) sum += load(m->bias + column, count);
            if (is_last && p->residual) sum += load(p->residual + at, count);
            store(p->out + at, sum, count);
        }
}

static OUTLINED void load_sums(const MatmulJob *p, int64_t row, int64_t first, int num_rows,
                               vec sums[][2]) {
    int64_t width = p->matrix.out_features;
    for (int r = 0; r < num_rows; r++)
        for (int64_t h = 0, column = first; h < 2; h++, column += LANES)
            sums[r][h] = load(p->out + (row + r) * width + column, width - column);
}

// Passing the sums by way of a copy lets the compiler keep them in registers until then.
INLINE void finish_strip(const MatmulJob *p, Slice slice, int num_rows, vec sums[][2]) {
    vec copy[STRIP][2];
    UNROLL for (int r = 0; r < num_rows; r++) copy[r][0] = sums[r][0], copy[r][1] = sums[r][1];
    store_sums(p, &slice, num_rows, copy);
}

// Adds input k to the sums. Also stores its weights in `widened`, unless that is null.
INLINE void add_input(vec sums[STRIP][2], const float *rows, int num_rows, int64_t stride,
                      int64_t k, vec low, vec high, vec **widened) {
    if (*widened) *(*widened)++ = low, *(*widened)++ = high;
    UNROLL for (int r = 0; r < num_rows; r++) {
        sums[r][0] += rows[r * stride + k] * low;
        sums[r][1] += rows[r * stride + k] * high;
    }
}

INLINE void matmul_strip(const MatmulJob *p, Slice slice, int num_rows, int format, vec *widened) {
    const Matrix *m = &p->matrix;
    const float *rows = p->rows + slice.row * m->in_features;
    int64_t k = slice.start;
    vec sums[STRIP][2] = {}, earlier[STRIP][2];
    if (k) {
        load_sums(p, slice.row, slice.column, num_rows, earlier);
        UNROLL for (int r = 0; r < num_rows; r++)
            sums[r][0] = earlier[r][0], sums[r][1] = earlier[r][1];
    }

    if (!is_quantized(format)) {
        UNROLL_TWICE for (; k < slice.stop; k++) {
            __builtin_prefetch(slice.upcoming, 0, 2);
            vec low = widen(slice.weights, 0, format), high = widen(slice.weights, 1, format);
            add_input(sums, rows, num_rows, m->in_features, k, low, high, &widened);
            slice.weights += line_bytes(format), slice.upcoming += slice.prefetch_stride;
        }
    } else {
        for (int64_t number = k / m->group_size; k < slice.stop; number++) {
            Group group = load_group(m, slice.column / PANEL, number, format);
            for (int64_t stop = min(slice.stop, (number + 1) * m->group_size); k < stop;) {
                prefetch(slice.upcoming, line_bytes(format));
                ivec lows = ((const ivec *)slice.weights)[0];
                ivec highs = ((const ivec *)slice.weights)[1];
                ROLLED for (int64_t end = min(stop, k + inputs_per_line(format)); k < end; k++) {
                    vec low = dequantize(lows, &group, 0, format);
                    vec high = dequantize(highs, &group, 1, format);
                    add_input(sums, rows, num_rows, m->in_features, k, low, high, &widened);
                    lows >>= code_bits(format), highs >>= code_bits(format);
                }
                slice.weights += line_bytes(format), slice.upcoming += slice.prefetch_stride;
            }
        }
    }
    finish_strip(p, slice, num_rows, sums);
}

INLINE Slice below(Slice slice, int height, int format) {
    int64_t num_lines = (slice.stop - slice.start) / inputs_per_line(format);
    slice.row += height, slice.upcoming += slice.prefetch_stride * num_lines;
    return slice;
}

// The strips are of even height.
INLINE void matmul_strips(const MatmulJob *p, Slice slice, int64_t num_rows, int format) {
    for (int64_t num_strips = divide_up(num_rows, STRIP); num_strips; num_strips--) {
        int height = divide_up(num_rows, num_strips);
        UNROLL for (int known = 1; known <= STRIP; known++)
            if (height == known) matmul_strip(p, slice, known, format, NULL);
        slice = below(slice, height, format), num_rows -= height;
    }
}

static OUTLINED void float32_strips(const MatmulJob *p, Slice slice, int64_t rows) {
    matmul_strips(p, slice, rows, FLOAT32);
}

// Widening competes with multiplying for a core's ports, so with this many rows the first strip
// does it for all.
INLINE int shares_widening(int64_t num_rows, int format) {
    return format != FLOAT32 && num_rows >= (is_quantized(format) ? 2 : 8) * STRIP;
}

// Each strip fetches its part of the next panel from memory.
INLINE void matmul_panel(const MatmulJob *p, Slice slice, int64_t num_rows, int format) {
    slice.prefetch_stride = divide_up(line_bytes(format), divide_up(num_rows, STRIP));
    if (format == FLOAT32) return float32_strips(p, slice, num_rows);
    if (!shares_widening(num_rows, format)) return matmul_strips(p, slice, num_rows, format);
    _Alignas(CACHE_LINE) vec widened[2 * MAX_DEPTH];
    matmul_strip(p, slice, STRIP, format, widened);
    slice = below(slice, STRIP, format), slice.weights = (const char *)widened;
    slice.prefetch_stride = divide_up(slice.prefetch_stride, inputs_per_line(format));
    float32_strips(p, slice, num_rows - STRIP);
}

// Widening integer codes takes a lone row longer than reading them does. So here a code is masked
// where it lies in its word, and the scale makes up for that. With 16-bit scales every step is
// exact, so the weights are `dequantize`'s. Two panels give four independent sums.
INLINE void matmul_lone_row(const MatmulJob *p, int64_t panel, int format) {
    const Matrix *m = &p->matrix;
    const char *line = m->panels + panel * m->panel_bytes;
    const int bits = code_bits(format), per_line = inputs_per_line(format);
    const unsigned mask = (1 << bits) - 1;
    vec sums[2][2] = {}, scales[8][4], offsets[4];
    for (int64_t number = 0, k = 0; k < m->in_features; number++) {
        UNROLL for (int v = 0; v < 4; v++) {
            Group group = load_group(m, panel + v / 2, number, format);
            vec scale = group.scales[v % 2];
            offsets[v] = -scale * __builtin_convertvector(group.zero_points[v % 2], vec);
            UNROLL for (int i = 0; i < per_line; i++)
                scales[i][v] = i + 1 < per_line ? scale / (float)(1 << i * bits) : scale;
        }
        int64_t stop = min(m->in_features, (number + 1) * m->group_size);
        for (; k < stop; k += per_line, line += line_bytes(format)) {
            prefetch(line + 2 * m->panel_bytes, line_bytes(format));
            prefetch(line + 3 * m->panel_bytes, line_bytes(format));
            UNROLL for (int i = 0; i < per_line; i++)
                UNROLL for (int v = 0; v < 4; v++) {
                    ivec words = ((const ivec *)(line + v / 2 * m->panel_bytes))[v % 2];
                    ivec codes = words & (int)(mask << i * bits);
                    if (i + 1 == per_line) codes = words >> i * bits & (int)mask;  // off the sign
                    vec weights = __builtin_convertvector(codes, vec) * scales[i][v] + offsets[v];
                    sums[v / 2][v % 2] += p->rows[k + i] * weights;
                }
        }
    }
    UNROLL for (int n = 0; n < 2; n++)
        finish_strip(p, (Slice){0, (panel + n) * PANEL, 0, m->in_features}, 1, sums + n);
}

INLINE int is_lone_row(const Matrix *m, int64_t num_rows) {
    int is_integer = m->format == INT8 || m->format == INT4;
    return num_rows == 1 && is_integer && m->scale_format != FLOAT32 && m->in_features % 8 == 0;
}

// An item is a few panels for a block of rows.
static void matmul_float_item(const void *job, int64_t item) {
    const MatmulJob *p = job;
    const Matrix *m = &p->matrix;
    int64_t row = item / p->block_items * p->block_rows;
    int64_t num_rows = min(p->block_rows, p->num_rows - row);
    int64_t first = item % p->block_items * p->item_panels;
    int64_t end = min(first + p->item_panels, divide_up(m->out_features, PANEL));
    for (; is_lone_row(m, p->num_rows) && first + 2 <= end; first += 2)
        if (m->format == INT4) matmul_lone_row(p, first, INT4);
        else matmul_lone_row(p, first, INT8);
    int64_t num_slices = divide_up(num_rows * m->in_features, BLOCK_FLOATS);
    if (shares_widening(num_rows, m->format))
        num_slices = max(num_slices, divide_up(m->in_features, MAX_DEPTH));
    int64_t per_line = inputs_per_line(m->format);
    int64_t depth = divide_up(divide_up(m->in_features, num_slices), per_line) * per_line;
    for (int64_t start = 0; start < m->in_features; start += depth)
        for (int64_t panel = first; panel < end; panel++) {
            const char *weights =
                m->panels + panel * m->panel_bytes + start / per_line * line_bytes(m->format);
            Slice slice = {row,     panel * PANEL, start, min(start + depth, m->in_features),
                           weights, weights + m->panel_bytes};
            UNROLL for (int format = 0; format < NUM_FORMATS; format++)
                if (m->format == format) matmul_panel(p, slice, num_rows, format);
        }
}

static void matmul_float(const Matrix *matrix, const float *rows, int64_t num_rows,
                         const float *residual, float *out) {
    int64_t num_blocks = divide_up(num_rows, BLOCK);
    int64_t num_panels = divide_up(matrix->out_features, PANEL);
    int64_t block_rows = divide_up(divide_up(num_rows, num_blocks), STRIP) * STRIP;
    // Rows that do not fit the cache are read again for each item, so then items are larger.
    int64_t item_panels = min(num_rows, block_rows) * matrix->in_features > BLOCK_FLOATS
                              ? min(12, divide_up(num_panels, thread_pool.num_workers + 1))
                              : divide_up(ITEM_WEIGHTS, matrix->in_features * PANEL);
    item_panels += is_lone_row(matrix, num_rows) && item_panels % 2;
    int64_t block_items = divide_up(num_panels, item_panels);
    MatmulJob job = {*matrix, rows, residual, out, num_rows, block_rows, item_panels, block_items};
    parallel_for(matmul_float_item, &job, divide_up(num_rows, block_rows) * block_items);
}
