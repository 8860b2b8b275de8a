// Norms and rotates a projection's heads, and writes its keys and values to their pages.
#pragma once

#include "attention.h"

typedef struct {
    const float *cos, *sin;                // a `Rotation`, shaped like the heads
    const float *query_scale, *key_scale;  // of the heads' norms; or null
    double eps;
} Turn;

typedef struct {
    const Cache *cache;
    const Batch *batch;
    const Turn *turn;
    float *heads;
} Turning;

static void turn_head(float *head, const float *cos, const float *sin, int64_t dim) {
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

static void turn_token(const void *job, int64_t token) {
    const Turning *t = job;
    const Cache *c = t->cache;
    const Span *span = span_of(t->batch, token);
    const int32_t *pages = t->batch->pages + span->first_page;
    int64_t dim = c->head_dim, at = token * (c->num_heads + 2 * c->num_kv_heads) * dim;
    for (int64_t kv_head = -c->num_heads; kv_head < c->num_kv_heads; kv_head++, at += dim) {
        float *head = t->heads + at;  // a query, until `kv_head` reaches zero
        const float *scale = kv_head < 0 ? t->turn->query_scale : t->turn->key_scale;
        if (scale) norm_row(head, scale, t->turn->eps, dim, head);
        turn_head(head, t->turn->cos + at, t->turn->sin + at, dim);
        if (kv_head < 0) continue;
        float *key = key_at(c, pages, kv_head, span->start + token - span->first_token);
        memcpy(key, head, dim * sizeof *key);
        memcpy(key + c->page_size * dim, head + c->num_kv_heads * dim, dim * sizeof *key);
    }
}

// `heads` is [tokens, query, key and value heads, head_dim], and is turned in place.
EXPORT void turn_and_attend(const Cache *cache, const Batch *batch, const Turn *turn, float *heads,
                            float *out) {
    share_out(turn_token, &(Turning){cache, batch, turn, heads}, batch->num_tokens);
    int64_t num_heads = cache->num_heads + 2 * cache->num_kv_heads;
    attend(cache, batch, heads, num_heads * cache->head_dim, out);
}
