// Samples a token from each row of logits, with the noise that `models/sampling.py` defines.
#pragma once

#include <stdlib.h>

#include "thread_pool.h"

// A row of each tensor of a `SamplingTensors`.
typedef struct {
    uint64_t seed;
    int64_t position, top_k;
} SamplingIntegers;

typedef struct {
    float temperature;  // zero means greedy
    float top_p, min_p_margin;
} SamplingFloats;

typedef struct {
    const SamplingIntegers *integers;
    const SamplingFloats *floats;
} SamplingParams;

typedef struct {
    const float *logits;
    SamplingParams params;
    const int64_t *vocabulary;  // the token id of each logit, or null if that is its index
    int64_t vocab_size, position_offset, *token_ids;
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

// A candidate for `top_k` and `top_p`.
typedef struct {
    float logit, weight;
} Candidate;

// The lowest logit of the fewest best candidates whose weights add up to `goal`, by quickselect.
static float select_by_weight(Candidate *c, int64_t count, double goal) {
    for (;;) {
        float pivot = c[count / 2].logit;
        int64_t num_above = 0, first_below = count;
        double above = 0, equal = 0;
        for (int64_t i = 0; i < first_below;) {
            Candidate next = c[i];
            if (next.logit > pivot)
                c[i++] = c[num_above], c[num_above++] = next, above += next.weight;
            else if (next.logit < pivot) c[i] = c[--first_below], c[first_below] = next;
            else i++, equal += next.weight;
        }
        if (above >= goal && num_above) count = num_above;
        else if (above + equal >= goal || first_below == count) return pivot;
        else c += first_below, count -= first_below, goal -= above + equal;
    }
}

// The lowest logit that `top_k`, then `top_p` and then `min_p` keep. Logits that are so far below
// the best that their noise could not make up for it are not candidates.
static float lowest_kept(const float *logits, int64_t size, float best, int64_t top_k,
                         SamplingFloats params) {
    float lowest = best - params.min_p_margin * params.temperature;
    if (!(0 < top_k && top_k < size) && params.top_p >= 1) return lowest;
    Candidate *candidates = malloc(size * sizeof *candidates);
    if (!candidates) abort();
    int64_t count = 0;
    float hopeless = best - 48 * params.temperature, kth = -INFINITY;
    for (int64_t i = 0; i < size; i++)
        candidates[count] = (Candidate){logits[i], 1}, count += logits[i] >= hopeless;
    if (0 < top_k && top_k < count) kth = select_by_weight(candidates, count, top_k);
    if (params.top_p < 1 && count) {
        int64_t num_kept = 0;
        double mass = 0;
        for (int64_t i = 0; i < count; i++) {
            if (candidates[i].logit < kth) continue;
            float weight = expf((candidates[i].logit - best) / params.temperature);
            candidates[num_kept++] = (Candidate){candidates[i].logit, weight}, mass += weight;
        }
        kth = select_by_weight(candidates, num_kept, params.top_p * mass);
    }
    free(candidates);
    return fmaxf(lowest, kth);
}

static int64_t gumbel_argmax(const SampleJob *d, int64_t row, const float *logits) {
    SamplingIntegers integers = d->params.integers[row];
    float temperature = d->params.floats[row].temperature, best = -INFINITY;
    int64_t winner = argmax(logits, d->vocab_size);
    float lowest =
        lowest_kept(logits, d->vocab_size, logits[winner], integers.top_k, d->params.floats[row]);
    int64_t position = integers.position + d->position_offset;
    uint64_t stream = split_mix(split_mix(integers.seed, 0), position);
    for (int64_t i = 0; i < d->vocab_size; i++) {
        if (logits[i] < lowest) continue;
        uint64_t bits = split_mix(stream, d->vocabulary ? d->vocabulary[i] : i);
        float logit = logits[i] / temperature;
        // The noise is under -log(uniform), which leading zeros bound. So few tokens need a log.
        if (logit + (__builtin_clzll(bits | 1) + 2) * (float)M_LN2 < best) continue;
        float uniform = fminf(fmaxf((int64_t)(bits >> 1) * 0x1p-63f, 0x1p-64f), 1 - 0x1p-24f);
        float score = logit - logf(-log1pf(-uniform));
        if (score > best) best = score, winner = i;
    }
    return winner;
}

static void sample_row(const void *job, int64_t row) {
    const SampleJob *d = job;
    const float *logits = d->logits + row * d->vocab_size;
    int64_t winner = d->params.floats[row].temperature ? gumbel_argmax(d, row, logits)
                                                       : argmax(logits, d->vocab_size);
    d->token_ids[row] = d->vocabulary ? d->vocabulary[winner] : winner;
}

// `vocabulary` may be null. `position_offset` is added to each row's position.
EXPORT void sample(const float *logits, int64_t num_rows, int64_t vocab_size,
                   const int64_t *vocabulary, const SamplingParams *params,
                   int64_t position_offset, int64_t *token_ids) {
    SampleJob job = {logits, *params, vocabulary, vocab_size, position_offset, token_ids};
    parallel_for(sample_row, &job, num_rows);
}
