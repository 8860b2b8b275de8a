// Whole dense decoder layers in one call.
#pragma once

#include "matmul.h"
#include "rope.h"

typedef struct {
    Matrix qkv, out, gate_up, down;
    const float *input_scale, *mlp_scale;
    double eps;
    HeadNormParams head_norms;
    Cache cache;
} Layer;

// `out` may be `hidden`.
static void run_layer(const Layer *layer, const Batch *batch, const CosSinBuffers *cos_sin,
                      const float *hidden, float *scratch, float *out) {
    int64_t count = batch->num_tokens, width = layer->qkv.in_features;
    float *normed = scratch, *middle = normed + count * width, *wide = middle + count * width;

    float *attended = wide + count * layer->qkv.out_features;
    rms_norm(hidden, layer->input_scale, layer->eps, count, width, normed);
    matmul(&layer->qkv, normed, count, NULL, wide);
    rope_and_attend(&layer->cache, batch, &layer->head_norms, cos_sin, wide, attended);
    matmul(&layer->out, attended, count, hidden, middle);

    float *gated = wide + count * layer->gate_up.out_features;
    rms_norm(middle, layer->mlp_scale, layer->eps, count, width, normed);
    matmul(&layer->gate_up, normed, count, NULL, wide);
    silu_and_mul(wide, count, layer->down.in_features, gated);
    matmul(&layer->down, gated, count, middle, out);
}

// For each token, `scratch` has room for twice the model's width, and for the widest of the
// attentions' and the MLPs' own inputs and outputs together.
EXPORT void run_layers(const Layer *layers, int64_t num_layers, const Batch *batch,
                       const CosSinBuffers *cos_sin, const float *hidden, float *scratch,
                       float *out) {
    for (int64_t n = 0; n < num_layers; n++)
        run_layer(layers + n, batch, cos_sin, n ? out : hidden, scratch, out);
}
