// Computes RoPE's cosines and sines for each token.
#pragma once

#include "thread_pool.h"

#define NUM_AXES 4  // of a position. The first is the token's index.

// A `RopeSpec` with its layer's head shape.
typedef struct {
    const float *frequencies;  // [head_dim / 2]
    const int64_t *axes;       // of each frequency
    int64_t num_heads, num_kv_heads, head_dim;
    double scale, scaling_rate;
    int64_t scaling_period, scaling_offset;
} RopeConfig;

// Each is [tokens, query, key and value heads, head_dim].
typedef struct {
    float *cos, *sin;
} CosSinBuffers;

typedef struct {
    const RopeConfig *rope;
    const int64_t *positions;
    const CosSinBuffers *cos_sin;
} CosSinJob;

static void cos_sin_item(const void *job, int64_t token) {
    const CosSinJob *r = job;
    const RopeConfig *spec = r->rope;
    const int64_t *position = r->positions + token * NUM_AXES;
    int64_t dim = spec->head_dim, half = dim / 2;
    int64_t num_rotated = spec->num_heads + spec->num_kv_heads;
    float cosines[dim], sines[dim];
    for (int64_t d = 0; d < half; d++) {
        float angle = position[spec->axes[d]] * spec->frequencies[d];
        cosines[d] = cosines[half + d] = cosf(angle);
        sines[d] = -(sines[half + d] = sinf(angle));
    }

    int64_t periods = (position[0] + spec->scaling_offset) / spec->scaling_period;
    float query_scale = 1 + spec->scaling_rate * log1pf(periods);
    for (int64_t head = 0; head < num_rotated + spec->num_kv_heads; head++) {
        int64_t at = (token * (num_rotated + spec->num_kv_heads) + head) * dim;
        float scale = head < spec->num_heads ? spec->scale * query_scale : spec->scale;
        for (int64_t d = 0, left = dim; left > 0; d += LANES, left -= LANES) {
            vec cos = load(cosines + d, left) * scale, sin = load(sines + d, left) * scale;
            store(r->cos_sin->cos + at + d, head < num_rotated ? cos : 1, left);
            store(r->cos_sin->sin + at + d, head < num_rotated ? sin : 0, left);
        }
    }
}

// `positions` is [tokens, NUM_AXES].
EXPORT void compute_cos_sin(const RopeConfig *rope, const int64_t *positions, int64_t num_tokens,
                            const CosSinBuffers *cos_sin) {
    parallel_for(cos_sin_item, &(CosSinJob){rope, positions, cos_sin}, num_tokens);
}
