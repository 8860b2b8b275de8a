// Norms and activations, which treat each token's row on its own.
#pragma once

#include "thread_pool.h"

#define ITEM_ROWS 8

typedef struct {
    const float *in, *scale, *shift;
    float *out, eps;
    int64_t num_rows, width;
} RowJob;

static void norm_row(const float *in, const float *scale, float eps, int64_t width, float *out) {
    vec squares = 0;
    for (int64_t i = 0; i < width; i += LANES) {
        vec x = load(in + i, width - i);
        squares += x * x;
    }
    float factor = 1 / sqrtf(total(squares) / width + eps);
    for (int64_t i = 0; i < width; i += LANES)
        store(out + i, load(in + i, width - i) * factor * load(scale + i, width - i), width - i);
}

static void norm_item(const void *job, int64_t item) {
    const RowJob *r = job;
    for (int64_t row = item * ITEM_ROWS; row < min((item + 1) * ITEM_ROWS, r->num_rows); row++)
        norm_row(r->in + row * r->width, r->scale, r->eps, r->width, r->out + row * r->width);
}

EXPORT void rms_norm(const float *in, const float *scale, double eps, int64_t num_rows,
                     int64_t width, float *out) {
    parallel_for(norm_item, &(RowJob){in, scale, NULL, out, eps, num_rows, width},
                 divide_up(num_rows, ITEM_ROWS));
}

typedef struct {
    RowJob norm;
    const float *residual;
    float factor;
} ResidualJob;

static void norm_and_add_item(const void *job, int64_t item) {
    const ResidualJob *j = job;
    const RowJob *r = &j->norm;
    norm_item(r, item);
    int64_t end = min((item + 1) * ITEM_ROWS, r->num_rows) * r->width;
    for (int64_t at = item * ITEM_ROWS * r->width; at < end; at += LANES) {
        vec sum = load(j->residual + at, end - at) + load(r->out + at, end - at);
        store(r->out + at, sum * j->factor, end - at);
    }
}

// out = (residual + norm(in)) * factor. `factor` may be null.
EXPORT void norm_and_add(const float *residual, const float *in, const float *scale, double eps,
                         const float *factor, int64_t num_rows, int64_t width, float *out) {
    RowJob norm = {in, scale, NULL, out, eps, num_rows, width};
    parallel_for(norm_and_add_item, &(ResidualJob){norm, residual, factor ? *factor : 1},
                 divide_up(num_rows, ITEM_ROWS));
}

static void layer_norm_row(const void *job, int64_t row) {
    const RowJob *r = job;
    const float *in = r->in + row * r->width;
    float *out = r->out + row * r->width;
    vec sums = 0;
    for (int64_t i = 0, left = r->width; left > 0; i += LANES, left -= LANES)
        sums += load(in + i, left);
    float mean = total(sums) / r->width;
    for (int64_t i = 0, left = r->width; left > 0; i += LANES, left -= LANES)
        store(out + i, load(in + i, left) - mean, left);
    norm_row(out, r->scale, r->eps, r->width, out);
    for (int64_t i = 0, left = r->width; left > 0; i += LANES, left -= LANES)
        store(out + i, load(out + i, left) + load(r->shift + i, left), left);
}

EXPORT void layer_norm(const float *in, const float *scale, const float *shift, double eps,
                       int64_t num_rows, int64_t width, float *out) {
    parallel_for(layer_norm_row, &(RowJob){in, scale, shift, out, eps, num_rows, width}, num_rows);
}

INLINE vec silu_of(vec x) { return x * sigmoid(x); }

// GELU in its tanh form, by way of (1 + tanh(u)) / 2 = sigmoid(2u).
INLINE vec gelu_of(vec x) {
    return x * sigmoid((x + 0.044715f * x * x * x) * (float)(M_2_SQRTPI * M_SQRT2));
}

INLINE void gate_row(const RowJob *r, int64_t row, vec activation(vec)) {
    const float *gates = r->in + row * 2 * r->width, *ups = gates + r->width;
    for (int64_t i = 0, left = r->width; left > 0; i += LANES, left -= LANES) {
        vec gated = activation(load(gates + i, left)) * load(ups + i, left);
        store(r->out + row * r->width + i, gated, left);
    }
}

static void silu_and_mul_row(const void *job, int64_t row) { gate_row(job, row, silu_of); }
static void gelu_and_mul_row(const void *job, int64_t row) { gate_row(job, row, gelu_of); }

// Each row of `in` is `width` gates and then `width` values. out = silu(gates) * values.
EXPORT void silu_and_mul(const float *in, int64_t num_rows, int64_t width, float *out) {
    parallel_for(silu_and_mul_row, &(RowJob){.in = in, .out = out, .width = width}, num_rows);
}

EXPORT void gelu_and_mul(const float *in, int64_t num_rows, int64_t width, float *out) {
    parallel_for(gelu_and_mul_row, &(RowJob){.in = in, .out = out, .width = width}, num_rows);
}

static void gelu_row(const void *job, int64_t row) {
    const RowJob *r = job;
    for (int64_t at = row * r->width, left = r->width; left > 0; at += LANES, left -= LANES)
        store(r->out + at, gelu_of(load(r->in + at, left)), left);
}

// `out` may be `in`.
EXPORT void gelu(const float *in, int64_t num_rows, int64_t width, float *out) {
    parallel_for(gelu_row, &(RowJob){.in = in, .out = out, .width = width}, num_rows);
}

typedef struct {
    float *logits, cap;
    int64_t width;
} CapJob;

static void soft_cap_row(const void *job, int64_t row) {
    const CapJob *c = job;
    float *logits = c->logits + row * c->width, slope = 2 / c->cap;
    for (int64_t i = 0, left = c->width; left > 0; i += LANES, left -= LANES)
        store(logits + i, (2 * sigmoid(load(logits + i, left) * slope) - 1) * c->cap, left);
}

// logits = cap * tanh(logits / cap).
EXPORT void soft_cap(float *logits, int64_t num_rows, int64_t width, double cap) {
    parallel_for(soft_cap_row, &(CapJob){logits, cap, width}, num_rows);
}
