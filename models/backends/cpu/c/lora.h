// Adds each row's own LoRA update to the result of a matmul.
//
// With few rows, the cost is that of reading the adapters from memory. So an item gathers all the
// rows of one adapter, wherever they lie in their block, and takes them through both A and B.
#pragma once

#include "matrix.h"
#include "thread_pool.h"

#define LORA_BLOCK (8 * STRIP)  // rows
#define LORA_AHEAD 2048         // bytes to prefetch

// The outputs from `start` on become gains * (W x + scale * B A x) + bias.
//
// A usual rank would leave half of a panel empty. So a panel of A has only LANES ranks: first their
// weights for the first half of the inputs, and then those for the last half.
typedef struct {
    Matrix a, b;         // in one format, which is not quantised; empty in an unused place
    const float *gains;  // or null
    double scale;
    int64_t start;
} LoraUpdate;

typedef struct {
    const int32_t *ids;     // each row's adapter, or 0; the last holds for any further rows
    const int32_t *active;  // the adapters among them
    int64_t num_ids, num_active;
} LoraBatch;

typedef struct Lora {
    const LoraBatch *batch;
    const LoraUpdate *updates;  // [num_adapters, num_updates]; adapter 1 comes first
    int64_t num_adapters, num_updates;
} Lora;

typedef struct {
    const Matrix *matrix;
    const float *rows, *residual;
    float *out;
    int64_t num_rows;
} LoraJob;

// The second half of the panel's outputs takes its inputs from `offset` on.
INLINE void multiply_panel(const Matrix *m, int64_t panel, const float *rows[], int num_rows,
                           int64_t offset, int format, vec sums[STRIP][2]) {
    const char *line = m->panels + panel * m->panel_bytes;
    UNROLL for (int r = 0; r < num_rows; r++) sums[r][0] = sums[r][1] = 0;
    UNROLL_TWICE for (int64_t k = 0; k < m->in_features; k++, line += line_bytes(format)) {
        prefetch(line + LORA_AHEAD, line_bytes(format));
        vec low = widen(line, 0, format), high = widen(line, 1, format);
        UNROLL for (int r = 0; r < num_rows; r++)
            sums[r][0] += rows[r][k] * low, sums[r][1] += rows[r][offset + k] * high;
    }
}

// Adds to a row's outputs, from the update's own `column` on. The gains must leave alone what the
// matmul has added to W x. This also takes the outputs that do not fill a vector.
static OUTLINED void add_with_gains(const LoraJob *j, const LoraUpdate *u, int64_t row,
                                    int64_t column, vec change) {
    const Matrix *m = j->matrix;
    int64_t count = u->b.out_features - column, at = row * m->out_features + u->start + column;
    vec sum = load(j->out + at, count) + change;
    if (u->gains) {
        vec added = 0;
        if (m->bias) added += load(m->bias + u->start + column, count);
        if (j->residual) added += load(j->residual + at, count);
        sum = load(u->gains + column, count) * (sum - added) + added;
    }
    store(j->out + at, sum, count);
}

INLINE void update_strip(const LoraJob *j, const LoraUpdate *u, const int64_t *rows, int num_rows,
                         int format) {
    int64_t rank_panels = divide_up(u->a.out_features, PANEL), width = u->b.out_features;
    int64_t num_inputs = j->matrix->in_features, last_half = num_inputs - u->a.in_features;
    vec reduced[STRIP][rank_panels], sums[STRIP][2];
    const float *inputs[STRIP];
    UNROLL for (int r = 0; r < num_rows; r++) inputs[r] = j->rows + rows[r] * num_inputs;
    for (int64_t panel = 0; panel < rank_panels; panel++) {
        multiply_panel(&u->a, panel, inputs, num_rows, last_half, format, sums);
        UNROLL for (int r = 0; r < num_rows; r++)
            reduced[r][panel] = (sums[r][0] + sums[r][1]) * (float)u->scale;
    }

    UNROLL for (int r = 0; r < num_rows; r++) inputs[r] = (const float *)reduced[r];
    for (int64_t column = 0; column < width; column += PANEL) {
        multiply_panel(&u->b, column / PANEL, inputs, num_rows, 0, format, sums);
        if (!u->gains && column + PANEL <= width) {
            UNROLL for (int r = 0; r < num_rows; r++) {
                vec *out = (vec *)(j->out + rows[r] * j->matrix->out_features + u->start + column);
                out[0] += sums[r][0], out[1] += sums[r][1];
            }
            continue;
        }
        UNROLL for (int r = 0; r < num_rows; r++)
            UNROLL for (int h = 0; h < 2; h++)
                add_with_gains(j, u, rows[r], column + h * LANES, sums[r][h]);
    }
}

// An item is one update of one adapter, for a block of rows.
static void lora_item(const void *job, int64_t item) {
    const LoraJob *j = job;
    const Lora *lora = j->matrix->lora;
    const LoraBatch *batch = lora->batch;
    int64_t id = batch->active[item / lora->num_updates % batch->num_active];
    if (id > lora->num_adapters) return;
    const LoraUpdate *u = lora->updates + (id - 1) * lora->num_updates + item % lora->num_updates;
    if (!u->a.panels) return;

    int64_t first = item / lora->num_updates / batch->num_active * LORA_BLOCK;
    int64_t rows[LORA_BLOCK], count = 0;
    for (int64_t row = first; row < min(first + LORA_BLOCK, j->num_rows); row++)
        if (batch->ids[min(row, batch->num_ids - 1)] == id) rows[count++] = row;
    for (int64_t done = 0, num_strips = divide_up(count, STRIP); num_strips; num_strips--) {
        int height = divide_up(count - done, num_strips);
        UNROLL for (int format = 0; format <= FLOAT32; format++)
            UNROLL for (int known = 1; known <= STRIP; known++)
                if (u->a.format == format && height == known)
                    update_strip(j, u, rows + done, known, format);
        done += height;
    }
}

// `out` holds the result of the matmul with these arguments.
static void add_lora(const Matrix *matrix, const float *rows, int64_t num_rows,
                     const float *residual, float *out) {
    int64_t block_items = matrix->lora->batch->num_active * matrix->lora->num_updates;
    parallel_for(lora_item, &(LoraJob){matrix, rows, residual, out, num_rows},
                 divide_up(num_rows, LORA_BLOCK) * block_items);
}
