// Whole dense decoder layers in one call.
//
// For each token, `scratch` has room for twice the model's width, and for the widest of the
// mixers' and the MLPs' own inputs and outputs together.
#pragma once

#include "delta_net.h"
#include "matmul.h"
#include "rope.h"

typedef struct {
    Matrix qkv, out, gate_up, down;
    const float *input_scale, *mlp_scale;  // the first is null if the input has no norm
    double eps;
    HeadNormParams head_norms;
    Cache cache;
    Matrix output_gate;  // of the attention; it has no outputs in a layer without one
} Layer;

// From the normed input to the attention's output.
static void project_and_attend(const Layer *layer, const Batch *batch, const CosSinBuffers *cos_sin,
                               const float *normed, float *heads, float *attended) {
    matmul(&layer->qkv, normed, batch->num_tokens, NULL, heads);
    rope_and_attend(&layer->cache, batch, &layer->head_norms, cos_sin, heads, attended);
    int64_t width = layer->output_gate.out_features;
    if (!width) return;
    matmul(&layer->output_gate, normed, batch->num_tokens, NULL, heads);
    for (int64_t i = 0, left = batch->num_tokens * width; left > 0; i += LANES, left -= LANES)
        store(attended + i, load(attended + i, left) * sigmoid(load(heads + i, left)), left);
}

// The output projection and the MLP. `out` may be `residual`, and `attended` may lie in `scratch`
// after the room for the two hidden states.
static void finish_layer(const Layer *layer, int64_t count, const float *attended,
                         const float *residual, float *scratch, float *out) {
    int64_t width = layer->out.out_features;
    float *normed = scratch, *middle = normed + count * width, *wide = middle + count * width;
    float *gated = wide + count * layer->gate_up.out_features;
    matmul(&layer->out, attended, count, residual, middle);
    rms_norm(middle, layer->mlp_scale, layer->eps, count, width, normed);
    matmul(&layer->gate_up, normed, count, NULL, wide);
    silu_and_mul(wide, count, layer->down.in_features, gated);
    matmul(&layer->down, gated, count, middle, out);
}

EXPORT void run_layers(const Layer *layers, int64_t num_layers, const Batch *batch,
                       const CosSinBuffers *cos_sin, const float *hidden, float *scratch,
                       float *out) {
    int64_t count = batch->num_tokens, width = layers->out.out_features;
    for (const Layer *layer = layers; layer < layers + num_layers; layer++, hidden = out) {
        float *heads = scratch + 2 * count * width;
        float *attended = heads + count * layer->qkv.out_features;
        const float *scale = layer->input_scale, *normed = scale ? scratch : hidden;
        if (scale) rms_norm(hidden, scale, layer->eps, count, width, scratch);
        project_and_attend(layer, batch, cos_sin, normed, heads, attended);
        finish_layer(layer, count, attended, hidden, scratch, out);
    }
}

typedef struct {
    Layer dense;  // its `qkv` also gives the output gates, and it has no cache
    Matrix ba;
    DeltaNet net;
} DeltaLayer;

EXPORT void run_delta_layers(const DeltaLayer *layers, int64_t num_layers, const StateBatch *batch,
                             int64_t count, const float *hidden, float *rows, float *scratch,
                             float *out) {
    int64_t width = layers->dense.out.out_features;
    for (const DeltaLayer *layer = layers; layer < layers + num_layers; layer++, hidden = out) {
        const Layer *dense = &layer->dense;
        float *qkvz = scratch + 2 * count * width, *ba = qkvz + count * dense->qkv.out_features;
        float *mixed = ba + count * layer->ba.out_features;
        rms_norm(hidden, dense->input_scale, dense->eps, count, width, scratch);
        matmul(&dense->qkv, scratch, count, NULL, qkvz);
        matmul(&layer->ba, scratch, count, NULL, ba);
        delta_net(&layer->net, batch, qkvz, ba, rows, mixed);
        finish_layer(dense, count, mixed, hidden, scratch, out);
    }
}
