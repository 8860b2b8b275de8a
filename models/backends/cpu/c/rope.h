// Applies the head norms and RoPE to the QKV projection, and writes the keys and values to pages.
#pragma once

#include "attention.h"
#include "cos_sin.h"

#define ITEM_TOKENS 16  // neighbours' keys share cache lines, so one thread should write them

typedef struct {
    const float *query_scale, *key_scale;  // null in a model that has none
    double eps;
    const float *value_scale;  // may be null by itself
} HeadNormParams;

typedef struct {
    const Cache *cache;
    const Batch *batch;
    const HeadNormParams *norms;
    const CosSinBuffers *cos_sin;
    float *heads;
} RopeJob;

static void rotate_head(float *head, const float *cos, const float *sin, int64_t dim) {
    for (int64_t low = 0, high = dim / 2; high < dim; low += LANES, high += LANES) {
        int64_t left = dim - high;
        vec a = load(head + low, left), b = load(head + high, left);
        store(head + low, a * load(cos + low, left) + b * load(sin + low, left), left);
        store(head + high, b * load(cos + high, left) + a * load(sin + high, left), left);
    }
}

static const Span *span_of(const Batch *batch, int64_t token) {
    const Span *span = batch->spans;
    for (int64_t count = batch->num_spans; count > 1; count -= count / 2)
        if (span[count / 2].first_token <= token) span += count / 2;
    return span;
}

static void store_kv(const Cache *c, const Batch *batch, int64_t token, int64_t head,
                     const float *key, const float *value) {
    const Span *span = span_of(batch, token);
    int64_t position = span->start + token - span->first_token;
    KeyRun run = run_from(c, batch->pages + span->first_page, head, position);
    store_elements(run.keys, c->page_size, key, c->head_dim, c->format);
    if (!c->latent_size) store_elements(run.values, 1, value, c->head_dim, c->format);
}

// Norms and rotates the head that begins at this offset in the batch.
static void norm_and_rotate(const RopeJob *t, int64_t at, const float *scale) {
    int64_t dim = t->cache->head_dim;
    if (scale) norm_row(t->heads + at, scale, t->norms->eps, dim, t->heads + at);
    rotate_head(t->heads + at, t->cos_sin->cos + at, t->cos_sin->sin + at, dim);
}

INLINE int64_t num_new_kv_heads(const Cache *c) { return c->is_shared ? 0 : c->num_kv_heads; }

// The elements of a token's QKV projection.
INLINE int64_t qkv_size(const Cache *c) {
    return (c->num_heads + 2 * num_new_kv_heads(c)) * c->head_dim;
}

static void rope_token(const RopeJob *t, int64_t token) {
    const Cache *c = t->cache;
    int64_t dim = c->head_dim, at = token * qkv_size(c);
    for (int64_t head = 0; head < c->num_heads; head++, at += dim)
        norm_and_rotate(t, at, t->norms->query_scale);
    for (int64_t head = 0; head < num_new_kv_heads(c); head++, at += dim) {
        float *value = t->heads + at + c->num_kv_heads * dim;
        norm_and_rotate(t, at, t->norms->key_scale);
        if (t->norms->value_scale)
            norm_row(value, t->norms->value_scale, t->norms->eps, dim, value);
        store_kv(c, t->batch, token, head, t->heads + at, value);
    }
}

static void rope_item(const void *job, int64_t item) {
    const RopeJob *t = job;
    int64_t end = min((item + 1) * ITEM_TOKENS, t->batch->num_tokens);
    for (int64_t token = item * ITEM_TOKENS; token < end; token++) rope_token(t, token);
}

// `heads` is [tokens, query, key and value heads, head_dim], and is rotated in place.
EXPORT void rope_and_store(const Cache *cache, const Batch *batch, const HeadNormParams *norms,
                           const CosSinBuffers *cos_sin, float *heads) {
    parallel_for(rope_item, &(RopeJob){cache, batch, norms, cos_sin, heads},
                 divide_up(batch->num_tokens, ITEM_TOKENS));
}

EXPORT void rope_and_attend(const Cache *cache, const Batch *batch, const HeadNormParams *norms,
                            const CosSinBuffers *cos_sin, float *heads, float *out) {
    rope_and_store(cache, batch, norms, cos_sin, heads);
    attend(cache, batch, (RelativeBias){}, heads, qkv_size(cache), out);
}

typedef struct {
    const Cache *cache;
    const Batch *batch;
    const float *keys, *values;
} StoreJob;

static void store_item(const void *job, int64_t item) {
    const StoreJob *s = job;
    int64_t end = min((item + 1) * ITEM_TOKENS, s->batch->num_tokens);
    for (int64_t head = 0; head < s->cache->num_kv_heads; head++)
        for (int64_t token = item * ITEM_TOKENS; token < end; token++) {
            int64_t at = (token * s->cache->num_kv_heads + head) * s->cache->head_dim;
            store_kv(s->cache, s->batch, token, head, s->keys + at, s->values + at);
        }
}

// Attention without RoPE. The queries, keys and values are each [tokens, heads, head_dim].
EXPORT void store_and_attend(const Cache *cache, const Batch *batch, const RelativeBias *bias,
                             const float *queries, const float *keys, const float *values,
                             float *out) {
    parallel_for(store_item, &(StoreJob){cache, batch, keys, values},
                 divide_up(batch->num_tokens, ITEM_TOKENS));
    attend(cache, batch, *bias, queries, cache->num_heads * cache->head_dim, out);
}
