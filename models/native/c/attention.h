// Attention straight from the pages.
//
// A vector's lanes are queries: those of consecutive tokens that share a key head. Keys and values
// are read one number at a time, where they lie, and softmax never looks across lanes. Keys are
// taken in blocks at fixed positions, so a query's result does not depend on its neighbours.
#pragma once

#include "rows.h"

#define KEY_BLOCK 48
#define SUMS 12  // vectors of sums in registers at once

// One layer's keys and values.
typedef struct {
    float *pool;  // [pages, kv heads, keys then values, page_size, head_dim]
    int64_t page_size, num_heads, num_kv_heads, head_dim;
    int64_t window, block;  // a `Reach`; zero for none
    int64_t is_causal;
    double scale;
} Cache;

// Consecutive tokens of one sequence.
typedef struct {
    int32_t first_token, length, start, first_page, window_lag;
} Span;

// Up to PANEL of the queries that a span has for each key head, which go token by token.
typedef struct {
    int32_t span, first_query;
} Tile;

typedef struct {
    const Span *spans;
    const Tile *tiles;
    const int32_t *pages;
    int64_t num_spans, num_tiles, num_tokens;
} Batch;

typedef struct {
    Cache cache;
    const Batch *batch;
    const float *queries;  // [tokens, query_stride], which begin with [heads, head_dim]
    int64_t query_stride;
    float *out;  // [tokens, heads, head_dim]
} Attending;

// The key at a position. Its value is `page_size * head_dim` further on.
INLINE float *key_at(const Cache *c, const int32_t *pages, int64_t head, uint32_t position) {
    uint32_t size = c->page_size;
    int64_t shelf = (pages[position / size] * c->num_kv_heads + head) * 2;
    return c->pool + (shelf * size + position % size) * c->head_dim;
}

static int32_t earliest_key(const Cache *c, const Span *span, int32_t position) {
    if (c->window) return max(0, position - span->window_lag - c->window + 1);
    return c->block ? position - position % c->block : 0;
}

INLINE void fetch(const float *numbers, int64_t count) {
    for (int64_t i = 0; i < count; i += CACHE_LINE / 4) __builtin_prefetch(numbers + i, 0, 2);
}

// In what follows, each key or dimension has `n` vectors of queries: one or two.

INLINE void score(const float **keys, const vec *queries, int64_t head_dim, int n, vec *scores) {
    vec sums[SUMS] = {};
    for (int64_t d = 0; d < head_dim; d++)
        UNROLL for (int i = 0; i < SUMS; i++) sums[i] += keys[i / n][d] * queries[d * n + i % n];
    UNROLL for (int i = 0; i < SUMS; i++) scores[i] = sums[i];
}

// Adds weighted values to `count` dimensions of the result, which fades first.
INLINE void blend(const float **keys, int num_keys, int64_t offset, const vec *weights,
                  const vec *fade, int count, int n, vec *result) {
    vec sums[SUMS];
    UNROLL for (int i = 0; i < count * n; i++) sums[i] = result[i] * fade[i % n];
    for (int k = 0; k < num_keys; k++)
        UNROLL for (int i = 0; i < count * n; i++)
            sums[i] += keys[k][offset + i / n] * weights[k * n + i % n];
    UNROLL for (int i = 0; i < count * n; i++) result[i] = sums[i];
}

INLINE void attend_tile(const Attending *a, Tile tile, int64_t head, int num_queries, int n) {
    const Cache *c = &a->cache;
    const Span *span = &a->batch->spans[tile.span];
    const int32_t *pages = a->batch->pages + span->first_page;
    int64_t dim = c->head_dim, group = c->num_heads / c->num_kv_heads;
    int64_t to_value = c->page_size * dim;

    vec queries[dim * n], result[dim * n], peak[2] = {-1e30f, -1e30f}, mass[2] = {};
    int32_t earliest[PANEL], latest[PANEL];
    float *outs[PANEL], scale = c->scale * M_LOG2E;
    memset(result, 0, sizeof result);
    for (int lane = 0; lane < n * LANES; lane++) {
        int64_t query = tile.first_query + min(lane, num_queries - 1);  // spare lanes repeat it
        int64_t token = span->first_token + query / group;
        int64_t at = (head * group + query % group) * dim;
        int32_t position = span->start + query / group;
        earliest[lane] = earliest_key(c, span, position);
        latest[lane] = c->is_causal ? position : span->start + span->length - 1;
        outs[lane] = a->out + token * c->num_heads * dim + at;
        const float *given = a->queries + token * a->query_stride + at;
        for (int64_t d = 0; d < dim; d++)
            ((float *)queries)[d * n * LANES + lane] = given[d] * scale;
    }

    int32_t last = latest[num_queries - 1];
    for (int32_t start = earliest[0], stop; start <= last; start = stop) {
        stop = min(start - start % KEY_BLOCK + KEY_BLOCK, last + 1);
        int num_keys = stop - start;
        const float *keys[KEY_BLOCK];
        vec weights[KEY_BLOCK * 2], fade[2];
        for (int k = 0; k < num_keys; k += SUMS / n) {
            for (int i = k; i < k + SUMS / n; i++) {
                // Past the end, the last key again: an unwritten slot might hold a NaN.
                keys[i] = key_at(c, pages, head, min(start + i, last));
                if (tile.first_query) continue;  // the span's first tile has been to memory
                fetch(keys[i] + to_value, dim);
                fetch(key_at(c, pages, head, min(stop + i, last)), dim);
            }
            score(keys + k, queries, dim, n, weights + k * n);
        }

        int is_all_visible = earliest[num_queries - 1] <= start && stop - 1 <= latest[0];
        for (int h = 0; h < n; h++) {
            ivec from = ((ivec *)earliest)[h], to = ((ivec *)latest)[h];
            vec before = peak[h], *own = weights + h;
            for (int k = 0; k < num_keys; k++) {
                ivec is_hidden = (start + k < from) | (to < start + k);
                if (!is_all_visible) own[k * n] = choose(is_hidden, -INFINITY, own[k * n]);
                peak[h] = larger(peak[h], own[k * n]);
            }
            fade[h] = power_of_two(before - peak[h]);
            mass[h] *= fade[h];
            for (int k = 0; k < num_keys; k++) {
                own[k * n] = power_of_two(own[k * n] - peak[h]);
                mass[h] += own[k * n];
            }
        }

        int64_t d = 0;
        UNROLL for (int size = 0; size < 3; size++)
            for (int count = (int[]){SUMS / n, 4, 1}[size]; d + count <= dim; d += count)
                blend(keys, num_keys, to_value + d, weights, fade, count, n, result + d * n);
    }

    for (int64_t i = 0; i < dim * n; i++) result[i] /= mass[i % n];
    for (int lane = 0; lane < num_queries; lane++)
        for (int64_t d = 0; d < dim; d++) outs[lane][d] = ((float *)result)[d * n * LANES + lane];
}

static void attend_item(const void *job, int64_t item) {
    const Attending *a = job;
    Tile tile = a->batch->tiles[item % a->batch->num_tiles];
    int64_t head = item / a->batch->num_tiles, group = a->cache.num_heads / a->cache.num_kv_heads;
    int num_queries = min(PANEL, a->batch->spans[tile.span].length * group - tile.first_query);
    if (num_queries > LANES) attend_tile(a, tile, head, num_queries, 2);
    else attend_tile(a, tile, head, num_queries, 1);
}

// The batch's own keys and values must be in the cache.
EXPORT void attend(const Cache *cache, const Batch *batch, const float *queries,
                   int64_t query_stride, float *out) {
    share_out(attend_item, &(Attending){*cache, batch, queries, query_stride, out},
              batch->num_tiles * cache->num_kv_heads);
}
