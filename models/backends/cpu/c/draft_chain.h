// The KV and the chain of drafts of EAGLE or Eagle-3. It mirrors `models/drafters/chain.py`.
#pragma once

#include "layer.h"
#include "sampling.h"

// A `DenseDrafter`.
typedef struct {
    const Layer *layers;
    int64_t num_layers;
    RopeConfig rope;
    const char *embeddings;  // [tokens, width]
    int64_t embedding_format;
    Matrix fc;                   // EAGLE's, over the embedding and the features
    const float *feature_scale;  // Eagle-3's norm of the features; null for EAGLE
    const float *final_scale;    // or null
    Matrix head;
    const int64_t *vocabulary;
    int64_t norm_before_residual, norm_output, holds_window;
} Drafter;

// Each has one row for each token of the batch.
typedef struct {
    float *attended, *hidden;  // the inputs of the last layer's `finish_layer`
    float *features, *joined, *layer_scratch;
    CosSinBuffers cos_sin;
    int64_t *positions;
} ChainBuffers;

static void embed(const Drafter *d, int64_t token_id, int64_t width, float *out) {
    for (int64_t i = 0, at = token_id * width; i < width; i++, at++)
        if (d->embedding_format == FLOAT32) out[i] = ((const float *)d->embeddings)[at];
        else if (d->embedding_format == FLOAT16) out[i] = ((const _Float16 *)d->embeddings)[at];
        else out[i] = __builtin_bit_cast(float, ((const uint16_t *)d->embeddings)[at] * 0x10000u);
}

// Sets the first layer's residual in `hidden`, and returns its normed input.
static const float *first_layer_inputs(const Drafter *d, const ChainBuffers *b, int64_t count,
                                       const float *features, const int64_t *token_ids) {
    const Layer *first = d->layers;
    int64_t width = first->out.out_features, row_bytes = width * sizeof(float);
    for (int64_t row = 0; row < count; row++) {
        float *embedding = b->joined + 2 * row * width, *beside = embedding + width;
        const float *own = features + row * width;
        embed(d, token_ids[row], width, embedding);
        if (!d->feature_scale) {
            memcpy(beside, own, row_bytes);
            continue;
        }
        norm_row(embedding, first->input_scale, first->eps, width, embedding);
        norm_row(own, d->feature_scale, first->eps, width, beside);
        memmove(b->hidden + row * width, d->norm_before_residual ? beside : own, row_bytes);
    }
    if (d->feature_scale) return b->joined;
    matmul(&d->fc, b->joined, count, NULL, b->hidden);
    if (!first->input_scale) return b->hidden;
    rms_norm(b->hidden, first->input_scale, first->eps, count, width, b->joined);
    return b->joined;
}

// Writes the tokens' KV, and stops before the last layer's `finish_layer`.
EXPORT void draft_attend(const Drafter *d, const Batch *batch, const ChainBuffers *b,
                         const float *features, const int64_t *token_ids) {
    int64_t count = batch->num_tokens, width = d->layers->out.out_features;
    float *heads = b->layer_scratch + 2 * count * width;
    const float *normed = first_layer_inputs(d, b, count, features, token_ids);
    compute_cos_sin(&d->rope, b->positions, count, &b->cos_sin);
    project_and_attend(d->layers, batch, &b->cos_sin, normed, heads, b->attended);
    for (const Layer *layer = d->layers + 1; layer < d->layers + d->num_layers; layer++) {
        finish_layer(layer - 1, count, b->attended, b->hidden, b->layer_scratch, b->hidden);
        rms_norm(b->hidden, layer->input_scale, layer->eps, count, width, b->joined);
        project_and_attend(layer, batch, &b->cos_sin, b->joined, heads, b->attended);
    }
}

// `batch` and the positions are those of each sequence's first draft, and are moved on from there.
// `logits` is room for one row for each sequence, and `drafts` is [num_drafts, sequences].
EXPORT void draft_chain(const Drafter *d, const Batch *batch, const ChainBuffers *b,
                        const SamplingParams *sampling, int64_t num_drafts, float *logits,
                        int64_t *drafts) {
    const Layer *last = d->layers + d->num_layers - 1;
    int64_t count = batch->num_tokens, width = last->out.out_features;
    for (int64_t n = 0;; n++, drafts += count) {
        finish_layer(last, count, b->attended, b->hidden, b->layer_scratch, b->hidden);
        if (d->final_scale)
            rms_norm(b->hidden, d->final_scale, last->eps, count, width, b->features);
        const float *normed = d->final_scale ? b->features : b->hidden;
        matmul(&d->head, normed, count, NULL, logits);
        sample(logits, count, d->head.out_features, d->vocabulary, sampling, n, drafts);
        if (n + 1 == num_drafts) return;

        draft_attend(d, batch, b, d->norm_output ? normed : b->hidden, drafts);
        for (Span *span = batch->spans; span < batch->spans + count; span++)
            span->start++, span->window_lag += d->holds_window;
        for (int64_t at = 0; at < count * NUM_AXES; at++) b->positions[at]++;
    }
}
