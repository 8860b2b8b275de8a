// Samples a token from each row of logits, with the noise that `models/sampling.py` defines.
#pragma once

#include "thread_pool.h"

typedef struct {
    uint64_t seed;
    int64_t position;
    double temperature;  // zero means greedy
} SampleParams;

typedef struct {
    const float *logits;
    const SampleParams *params;
    int64_t vocab_size, *token_ids;
} SampleJob;

INLINE uint64_t split_mix(uint64_t state, uint64_t counter) {
    uint64_t bits = state + (counter + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

static int64_t argmax(const float *logits, int64_t count) {
    int64_t winner = 0;
    for (int64_t start = 0; start < count; start += LANES) {
        vec some = load(logits + start, count - start);
        if (!__builtin_reduce_or(some > logits[winner])) continue;
        for (int64_t i = start; i < min(start + LANES, count); i++)
            if (logits[i] > logits[winner]) winner = i;
    }
    return winner;
}

static int64_t gumbel_argmax(const float *logits, int64_t count, SampleParams params) {
    uint64_t stream = split_mix(split_mix(params.seed, 0), params.position);
    float best = -INFINITY, temperature = params.temperature;
    int64_t winner = 0;
    for (int64_t token = 0; token < count; token++) {
        uint64_t bits = split_mix(stream, token);
        float logit = logits[token] / temperature;
        // The noise is under -log(uniform), which leading zeros bound. So few tokens need a log.
        if (logit + (__builtin_clzll(bits | 1) + 2) * (float)M_LN2 < best) continue;
        float uniform = fminf(fmaxf((int64_t)(bits >> 1) * 0x1p-63f, 0x1p-64f), 1 - 0x1p-24f);
        float score = logit - logf(-log1pf(-uniform));
        if (score > best) best = score, winner = token;
    }
    return winner;
}

static void sample_row(const void *job, int64_t row) {
    const SampleJob *d = job;
    const float *logits = d->logits + row * d->vocab_size;
    SampleParams params = d->params[row];
    d->token_ids[row] = params.temperature ? gumbel_argmax(logits, d->vocab_size, params)
                                           : argmax(logits, d->vocab_size);
}

EXPORT void sample(const float *logits, const SampleParams *params, int64_t num_rows,
                   int64_t vocab_size, int64_t *token_ids) {
    parallel_for(sample_row, &(SampleJob){logits, params, vocab_size, token_ids}, num_rows);
}
