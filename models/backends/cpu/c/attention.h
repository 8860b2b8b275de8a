// Paged attention, as two small matmuls whose cost is in proportion to the number of queries. A
// vector's lanes are keys while scoring, and dimensions while summing values. Keys are taken in
// blocks at fixed positions, so a query's result does not depend on the rest of the batch.
#pragma once

#include "elementwise.h"
#include "kv_format.h"

#define TILE (8 * STRIP)    // queries that share one reading of the keys and values
#define RUNS (128 / LANES)  // vectors of keys in a block
#define WIDE (LANES / 4)    // vectors of sums for each query of a strip

// One layer's keys and values.
typedef struct {
    // [pages, kv heads, 2, ...]: keys as [head_dim, page_size], then values as [page_size,
    // head_dim]. Whole vectors are read, so one more must fit after the pool's end.
    char *pool;
    int64_t format, page_stride, page_size, num_heads, num_kv_heads, head_dim;
    int64_t latent_size;    // if not zero, only keys are stored, and they begin with the values
    int64_t window, block;  // an `AttentionRange`; zero means none
    int64_t is_bidirectional;
    double scale;
    int64_t is_shared;  // another layer stores the keys and values, and this one has only queries
} Cache;

// Consecutive tokens of one sequence.
typedef struct {
    int32_t first_token, length, start, first_page, window_lag;
} Span;

// Up to TILE of the queries that a span has for each key head, which go token by token.
typedef struct {
    int32_t span, first_query;
} Tile;

typedef struct {
    Span *spans;
    const Tile *tiles;
    const int32_t *pages;
    int64_t num_spans, num_tiles, num_tokens;
    const int32_t *latest_keys;  // for each token, in bidirectional layers; null if all are causal
} Batch;

// Element n of a query's row is added to its score for the key n positions back.
typedef struct {
    const float *rows;  // [tokens, heads, extent], or null
    int64_t extent;
} RelativeBias;

typedef struct {
    Cache cache;
    const Batch *batch;
    RelativeBias bias;
    const float *queries;  // [tokens, query_stride], which begin with [heads, head_dim]
    int64_t query_stride;
    float *out;  // [tokens, heads, value_dim]
    int64_t tile_items;  // the items that share a tile's strips
} AttentionJob;

// Up to a vector of consecutive keys, within one page.
typedef struct {
    char *keys, *values;
    int32_t position, count;
} KeyRun;

// The online softmax of one query.
typedef struct {
    vec sum, weights[RUNS];
    float max_score, rescale;
    int32_t earliest, position, latest;
    RelativeBias bias;  // from this query's own row on
} Softmax;

INLINE int64_t value_dim(const Cache *c) { return c->latent_size ? c->latent_size : c->head_dim; }

static KeyRun run_from(const Cache *c, const int32_t *pages, int64_t head, uint32_t position) {
    uint32_t size = c->page_size, slot = position % size;
    int64_t dim = c->head_dim, first = pages[position / size] * c->page_stride;
    char *keys = element(c->pool, first + head * 2 * size * dim, c->format);
    return (KeyRun){element(keys, slot, c->format), element(keys, (size + slot) * dim, c->format),
                    position, min(LANES, size - slot)};
}

static int32_t earliest_key(const Cache *c, const Span *span, int32_t position) {
    int32_t window_end = span->window_lag ? span->start - span->window_lag : position;
    if (c->window) return max(0, window_end - c->window + 1);
    return c->block ? position - position % c->block : 0;
}

// With `prefetches`, it also prefetches the same runs' values.
INLINE void score(const Cache *c, const KeyRun *runs, int first, const float *queries, int height,
                  int prefetches, int format, Softmax *softmax) {
    vec sums[STRIP][WIDE] = {};
    int64_t dim = c->head_dim, size = c->page_size;
    UNROLL_TWICE for (int64_t d = 0; d < dim; d++) {
        vec keys[WIDE];  // loaded first, so that one query at a time needs a register
        UNROLL for (int w = 0; w < WIDE; w++) {
            char *own = runs[first + w].keys;
            if (prefetches) __builtin_prefetch(element(own, (dim + d) * size, format), 0, 2);
            keys[w] = load_elements(own, d * size, format);
        }
        UNROLL for (int q = 0; q < height; q++)
            UNROLL for (int w = 0; w < WIDE; w++) sums[q][w] += queries[d * STRIP + q] * keys[w];
    }
    UNROLL for (int q = 0; q < height; q++)
        UNROLL for (int w = 0; w < WIDE; w++) softmax[q].weights[first + w] = sums[q][w];
}

static OUTLINED void add_bias(Softmax *s, const KeyRun *runs, int num_runs) {
    for (int r = 0; r < num_runs; r++) {
        int32_t distance = s->position - runs[r].position;  // of the run's first key
        int64_t stop = min(LANES, distance + 1);
        for (int64_t k = max(0, distance - s->bias.extent + 1); k < stop; k++)
            ((float *)s->weights)[r * LANES + k] += s->bias.rows[distance - k] * (float)M_LOG2E;
    }
}

// Turns scores into weights. Masked lanes are dropped, since an unwritten slot may hold a NaN.
static void softmax_block(Softmax *s, const KeyRun *runs, int num_runs) {
    if (s->bias.rows) add_bias(s, runs, num_runs);
    ivec lanes;
    UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    vec max_scores = s->max_score;
    for (int r = 0; r < num_runs; r++) {
        int32_t from = s->earliest - runs[r].position;
        int32_t stop = min(runs[r].count, s->latest + 1 - runs[r].position);
        if (from > 0 || stop < LANES)
            s->weights[r] = choose((lanes < from) | (lanes >= stop), -INFINITY, s->weights[r]);
        max_scores = larger(max_scores, s->weights[r]);
    }
    int has_new_max = __builtin_reduce_or(max_scores > s->max_score);
    float max_score = has_new_max ? __builtin_reduce_max(max_scores) : s->max_score;
    s->rescale = max_score > s->max_score ? power_of_two(s->max_score - max_score)[0] : 1;
    s->max_score = max_score;
    vec sum = s->sum * s->rescale;
    for (int r = 0; r < num_runs; r++) {
        s->weights[r] = power_of_two(s->weights[r] - max_score);
        sum += s->weights[r];
    }
    s->sum = sum;
}

// Rescales `width` vectors of each result, from vector `first` on, and adds the weighted values to
// them. With `prefetches`, it also prefetches the keys of the runs that follow.
INLINE void accumulate_values(const Cache *c, const KeyRun *runs, int num_runs,
                              const Softmax *softmax, int height, int prefetches, int format,
                              int64_t first, int width, vec *results) {
    int64_t dim = value_dim(c), stride = divide_up(dim, LANES);
    vec sums[STRIP][WIDE];
    UNROLL for (int q = 0; q < height; q++)
        UNROLL for (int w = 0; w < width; w++)
            sums[q][w] = results[q * stride + first + w] * softmax[q].rescale;
    for (int r = 0; r < num_runs; r++) {
        char *upcoming = element(runs[num_runs + r].values, -c->page_size * c->head_dim, format);
        for (int64_t k = 0, at = first * LANES; k < runs[r].count; k++, at += dim) {
            vec values[WIDE];
            UNROLL for (int w = 0; w < width; w++) {
                if (prefetches) __builtin_prefetch(element(upcoming, at + w * LANES, format), 0, 2);
                values[w] = load_elements(runs[r].values, at + w * LANES, format);
            }
            UNROLL for (int q = 0; q < height; q++)
                UNROLL for (int w = 0; w < width; w++)
                    sums[q][w] += ((const float *)softmax[q].weights)[r * LANES + k] * values[w];
        }
    }
    UNROLL for (int q = 0; q < height; q++)
        UNROLL for (int w = 0; w < width; w++) results[q * stride + first + w] = sums[q][w];
}

INLINE void attend_strip(const Cache *c, const KeyRun *runs, int num_runs, const float *queries,
                         int height, int prefetches, int format, Softmax *softmax, vec *results) {
    for (int r = 0; r < num_runs; r += WIDE)
        score(c, runs, r, queries, height, prefetches, format, softmax);
    for (int q = 0; q < height; q++) softmax_block(softmax + q, runs, num_runs);
    int64_t at = 0, end = divide_up(value_dim(c), LANES);
    for (; at + WIDE <= end; at += WIDE)
        accumulate_values(c, runs, num_runs, softmax, height, prefetches, format, at, WIDE,
                          results);
    for (; at < end; at++)
        accumulate_values(c, runs, num_runs, softmax, height, prefetches, format, at, 1, results);
}

// Lists the runs from the one that holds `position` to the end of its block, and returns their
// number. The list goes on into the next block, and past `last` repeats its final run.
static int list_runs(const Cache *c, const int32_t *pages, int64_t head, uint32_t position,
                     int32_t last, KeyRun runs[2 * RUNS]) {
    uint32_t size = c->page_size, slot = position % size;
    int64_t first_run = position / size * divide_up(size, LANES) + slot / LANES;
    int count = 0;
    for (position -= slot % LANES; count < 2 * RUNS && position <= last; count++) {
        runs[count] = run_from(c, pages, head, position);
        runs[count].count = min(runs[count].count, last + 1 - position);
        position += runs[count].count;
    }
    for (int r = count; r < 2 * RUNS; r++) runs[r] = runs[count - 1];
    return min(count, RUNS - first_run % RUNS);
}

// A latent cache has no values, so they are transposed out of the keys, once for a whole tile.
INLINE void transpose_latents(const Cache *c, KeyRun *runs, int num_runs, int format,
                              char *values) {
    int64_t dim = c->latent_size, size = c->page_size, num_bytes = element_bytes(format);
    for (KeyRun *run = runs; run < runs + num_runs; run++) {
        run->values = values;
        for (int64_t k = 0; k < run->count; k++)
            for (int64_t d = 0; d < dim; d++, values += num_bytes)
                memcpy(values, element(run->keys, d * size + k, format), num_bytes);
    }
}

// One item's queries, and what they have gathered so far.
typedef struct {
    const float *queries;  // [strips, head_dim, STRIP]
    int count, first_height;
    Softmax *softmax;
    vec *results;
    float *latents;  // room for a block's
} Strips;

INLINE void attend_block(const Cache *c, KeyRun *runs, int num_runs, const Strips *s, int format) {
    int64_t dim = c->head_dim, stride = divide_up(value_dim(c), LANES);
    if (c->latent_size) transpose_latents(c, runs, num_runs, format, (char *)s->latents);
    int q = s->first_height;
    // One specialisation for each height.
    UNROLL for (int height = 1; height <= STRIP; height++)
        if (height == q)
            attend_strip(c, runs, num_runs, s->queries, height, 1, format, s->softmax, s->results);
    for (; q < s->count; q += STRIP)
        attend_strip(c, runs, num_runs, s->queries + divide_up(q, STRIP) * STRIP * dim, STRIP, 0,
                     format, s->softmax + q, s->results + q * stride);
}

#define ATTEND_BLOCK(FORMAT)                                                                   \
    static void attend_##FORMAT(const Cache *c, KeyRun *runs, int num_runs, const Strips *s) { \
        attend_block(c, runs, num_runs, s, FORMAT);                                            \
    }
ATTEND_BLOCK(BFLOAT16)
ATTEND_BLOCK(FLOAT16)
ATTEND_BLOCK(FLOAT32)

static void (*const attend_block_in[])(const Cache *, KeyRun *, int, const Strips *) = {
    [BFLOAT16] = attend_BFLOAT16, [FLOAT16] = attend_FLOAT16, [FLOAT32] = attend_FLOAT32};

static void attend_item(const void *job, int64_t item) {
    const AttentionJob *a = job;
    const Cache *c = &a->cache;
    int64_t part = item % a->tile_items, number = item / a->tile_items;
    Tile tile = a->batch->tiles[number % a->batch->num_tiles];
    const Span *span = &a->batch->spans[tile.span];
    const int32_t *pages = a->batch->pages + span->first_page;
    int64_t head = number / a->batch->num_tiles, group = c->num_heads / c->num_kv_heads;
    int64_t dim = c->head_dim, out_dim = value_dim(c), stride = divide_up(out_dim, LANES);
    int count = min(TILE, span->length * group - tile.first_query);
    int share = divide_up(count, a->tile_items * STRIP) * STRIP;
    tile.first_query += part * share, count = min(share, count - part * share);
    if (count <= 0) return;
    // The first strip brings each block from memory, and is as short as makes the others full.
    int first_height = (count - 1) % STRIP + 1;

    const int32_t *latest_keys = c->is_bidirectional ? a->batch->latest_keys : NULL;
    Softmax softmax[TILE];
    float queries[TILE * dim];
    float *outs[TILE], scale = c->scale * M_LOG2E;
    vec results[count * stride];
    memset(results, 0, sizeof results);
    for (int q = 0; q < count; q++) {
        int64_t query = tile.first_query + q, token = span->first_token + query / group;
        int64_t own_head = head * group + query % group, row = token * c->num_heads + own_head;
        int32_t position = span->start + query / group;
        softmax[q].sum = 0, softmax[q].max_score = -1e30f;
        softmax[q].earliest = earliest_key(c, span, position);
        softmax[q].position = position;
        softmax[q].latest = latest_keys ? latest_keys[token] : position;
        softmax[q].bias = a->bias;
        if (a->bias.rows) softmax[q].bias.rows += row * a->bias.extent;
        outs[q] = a->out + row * out_dim;
        const float *given = a->queries + token * a->query_stride + own_head * dim;
        int place = q < first_height ? q : q - first_height + STRIP;
        float *own = queries + place / STRIP * STRIP * dim + place % STRIP;
        for (int64_t d = 0; d < dim; d++) own[d * STRIP] = given[d] * scale;
    }

    KeyRun runs[2 * RUNS];
    float latents[RUNS * LANES * c->latent_size + LANES];
    Strips strips = {queries, count, first_height, softmax, results, latents};
    int32_t position = softmax[0].earliest, last = softmax[count - 1].latest;
    while (position <= last) {
        int num_runs = list_runs(c, pages, head, position, last, runs);
        attend_block_in[c->format](c, runs, num_runs, &strips);
        position = runs[num_runs - 1].position + runs[num_runs - 1].count;
    }

    for (int q = 0; q < count; q++) {
        float sum = total(softmax[q].sum);
        for (int64_t d = 0; d < out_dim; d += LANES)
            store(outs[q] + d, results[q * stride + d / LANES] / sum, out_dim - d);
    }
}

// The batch's own keys and values must be in the cache.
static void attend(const Cache *cache, const Batch *batch, RelativeBias bias, const float *queries,
                   int64_t query_stride, float *out) {
    int64_t num_tiles = batch->num_tiles * cache->num_kv_heads, size = thread_pool.num_workers + 1;
    // A few tiles that the threads cannot share evenly are halved.
    int64_t tile_items = num_tiles < 4 * size && num_tiles % size ? 2 : 1;
    AttentionJob job = {*cache, batch, bias, queries, query_stride, out, tile_items};
    parallel_for(attend_item, &job, num_tiles * tile_items);
}
