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

static void silu_and_mul_row(const void *job, int64_t row) {
    const RowJob *r = job;
    const float *gates = r->in + row * 2 * r->width, *ups = gates + r->width;
    for (int64_t i = 0, left = r->width; left > 0; i += LANES, left -= LANES) {
        vec x = load(gates + i, left);
        store(r->out + row * r->width + i, x * sigmoid(x) * load(ups + i, left), left);
    }
}

// Each row of `in` is `width` gates and then `width` values. out = silu(gates) * values.
EXPORT void silu_and_mul(const float *in, int64_t num_rows, int64_t width, float *out) {
    parallel_for(silu_and_mul_row, &(RowJob){.in = in, .out = out, .width = width}, num_rows);
}

static void gelu_row(const void *job, int64_t row) {
    const RowJob *r = job;
    for (int64_t at = row * r->width, left = r->width; left > 0; at += LANES, left -= LANES) {
        vec x = load(r->in + at, left);
        vec inner = (x + 0.044715f * x * x * x) * (float)(M_2_SQRTPI * M_SQRT2);
        store(r->out + at, x * sigmoid(inner), left);
    }
}

// GELU in its tanh form, by way of (1 + tanh(u)) / 2 = sigmoid(2u). `out` may be `in`.
EXPORT void gelu(const float *in, int64_t num_rows, int64_t width, float *out) {
    parallel_for(gelu_row, &(RowJob){.in = in, .out = out, .width = width}, num_rows);
}
