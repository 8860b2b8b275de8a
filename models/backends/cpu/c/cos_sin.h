// The cosines and sines by which each token's heads are turned.
#pragma once

#include "thread_pool.h"

#define NUM_AXES 4  // of a position. The first is the token's index.

// A `RotarySpec`, for a layer's heads.
typedef struct {
    const float *frequencies;  // [head_dim / 2]
    const int64_t *axes;       // of each frequency
    int64_t num_heads, num_kv_heads, head_dim;
    double scale, growth_rate;
    int64_t growth_period, growth_offset;
} Rotary;

// Each is [tokens, query, key and value heads, head_dim].
typedef struct {
    float *cos, *sin;
} Rotation;

typedef struct {
    const Rotary *rotary;
    const int64_t *positions;
    const Rotation *rotation;
} Rotating;

static void rotate_token(const void *job, int64_t token) {
    const Rotating *r = job;
    const Rotary *spec = r->rotary;
    const int64_t *position = r->positions + token * NUM_AXES;
    int64_t dim = spec->head_dim, half = dim / 2, num_turned = spec->num_heads + spec->num_kv_heads;
    float cosines[dim], sines[dim];
    for (int64_t d = 0; d < half; d++) {
        float angle = position[spec->axes[d]] * spec->frequencies[d];
        cosines[d] = cosines[half + d] = cosf(angle);
        sines[d] = -(sines[half + d] = sinf(angle));
    }

    int64_t periods = (position[0] + spec->growth_offset) / spec->growth_period;
    float growth = 1 + spec->growth_rate * log1pf(periods);
    for (int64_t head = 0; head < num_turned + spec->num_kv_heads; head++) {
        int64_t at = (token * (num_turned + spec->num_kv_heads) + head) * dim;
        float scale = head < spec->num_heads ? spec->scale * growth : spec->scale;
        for (int64_t d = 0, left = dim; left > 0; d += LANES, left -= LANES) {
            vec cos = load(cosines + d, left) * scale, sin = load(sines + d, left) * scale;
            store(r->rotation->cos + at + d, head < num_turned ? cos : 1, left);
            store(r->rotation->sin + at + d, head < num_turned ? sin : 0, left);
        }
    }
}

// `positions` is [tokens, NUM_AXES].
EXPORT void find_rotation(const Rotary *rotary, const int64_t *positions, int64_t num_tokens,
                          const Rotation *rotation) {
    share_out(rotate_token, &(Rotating){rotary, positions, rotation}, num_tokens);
}
