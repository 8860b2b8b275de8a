// The gated delta net. It mirrors `models/backends/reference/delta_net.py`.
//
// The first pass convolves each head's inputs into rows, and the second runs each value head's
// matrix over them. A replayed token takes the same code as any other, and so gives the same bits.
#pragma once

#include "elementwise.h"

// A matrix's columns do not affect each other. So it is stored in tiles of this many, and one tile
// stays in the L1 cache for all of a span's tokens.
#define STATE_COLUMNS 32
#define STATE_VECTORS (STATE_COLUMNS / LANES)
#define UNIT_EPS 1e-6f
#define MIN_LOG_DECAY -46  // a smaller decay counts as 0, since subnormal products are slow

typedef struct {
    int64_t num_key_heads, num_value_heads, key_dim, value_dim, kernel_size;
    const float *taps, *decay_rates, *decay_biases, *norm_scale;
    double eps;
    float *matrices, *inputs;  // a `StatePool`'s
    int64_t max_drafts;
} DeltaNet;

// A `PackedSpan`.
typedef struct {
    int32_t first_token, length, first_row, source, num_replayed, num_drafts;
    int32_t first_snapshot, num_snapshots;
} StateSpan;

typedef struct {
    int32_t num_tokens, slot;
} Snapshot;

typedef struct {
    const StateSpan *spans;
    const Snapshot *snapshots;
    int64_t num_spans;
} StateBatch;

typedef struct {
    const DeltaNet *net;
    const StateBatch *batch;
    const float *qkvz, *ba;
    float *rows, *out;  // a row has the queries, keys, values, write strengths and decays
    int64_t key_size, value_size, num_channels, input_size;
} DeltaJob;

static float *stored_input(const DeltaJob *j, int64_t slot, int64_t index, int64_t channel) {
    int64_t slot_rows = j->net->kernel_size - 1 + j->net->max_drafts;
    return j->net->inputs + (slot * slot_rows + index) * j->input_size + channel;
}

// A span's inputs are counted from the first that its convolution reads. Null stands for zeros.
static const float *span_input(const DeltaJob *j, const StateSpan *span, int64_t index,
                               int64_t channel) {
    int64_t own = index - (j->net->kernel_size - 1) - span->num_replayed;
    if (own < 0) return span->source < 0 ? NULL : stored_input(j, span->source, index, channel);
    int64_t token = span->first_token + own;
    if (channel < j->num_channels)
        return j->qkvz + token * (j->num_channels + j->value_size) + channel;
    return j->ba + token * 2 * j->net->num_value_heads + channel - j->num_channels;
}

static void convolve(const DeltaJob *j, const StateSpan *span, int64_t index, int64_t channel,
                     int64_t width, float *out) {
    memset(out, 0, width * sizeof *out);
    for (int64_t tap = 0; tap < j->net->kernel_size; tap++) {
        const float *in = span_input(j, span, index + tap, channel);
        const float *taps = j->net->taps + tap * j->num_channels + channel;
        for (int64_t i = 0, left = width; in && left > 0; i += LANES, left -= LANES)
            store(out + i, load(in + i, left) * load(taps + i, left) + load(out + i, left), left);
    }
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        vec x = load(out + i, left);
        store(out + i, x * sigmoid(x), left);
    }
}

static void scale_to_length(float *head, int64_t width, float length) {
    vec squares = 0;
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        vec x = load(head + i, left);
        squares += x * x;
    }
    float factor = length / sqrtf(total(squares) + UNIT_EPS);
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES)
        store(head + i, load(head + i, left) * factor, left);
}

// From the logits to the write strengths and the decays.
static void activate_ba(const DeltaNet *net, const float *ba, float *out) {
    for (int64_t head = 0, count = net->num_value_heads; head < count; head++) {
        float a = ba[count + head] + net->decay_biases[head];
        float log_decay = -net->decay_rates[head] * (fmaxf(a, 0) + log1pf(expf(-fabsf(a))));
        out[head] = 1 / (1 + expf(-ba[head]));
        out[count + head] = log_decay < MIN_LOG_DECAY ? 0 : expf(log_decay);
    }
}

// The span's own slot, which may be its source, comes last. There inputs only move to the front.
static void store_inputs(const DeltaJob *j, const StateSpan *span, int64_t channel, int64_t width) {
    const Snapshot *first = j->batch->snapshots + span->first_snapshot;
    for (const Snapshot *s = first, *last = first + span->num_snapshots - 1; s <= last; s++)
        for (int64_t i = 0; i < j->net->kernel_size - 1 + (s == last) * span->num_drafts; i++) {
            const float *in = span_input(j, span, s->num_tokens + i, channel);
            float *to = stored_input(j, s->slot, i, channel);
            if (in) memcpy(to, in, width * sizeof *to);
            else memset(to, 0, width * sizeof *to);
        }
}

// A span has one part for each query, key and value head, and one for all of b and a.
INLINE int64_t num_parts(const DeltaNet *net) {
    return 2 * net->num_key_heads + net->num_value_heads + 1;
}

static void prepare_part(const void *job, int64_t item) {
    const DeltaJob *j = job;
    const DeltaNet *net = j->net;
    const StateSpan *span = j->batch->spans + item / num_parts(net);
    int64_t part = item % num_parts(net), value_head = part - 2 * net->num_key_heads;
    int64_t is_unit = value_head < 0, is_ba = value_head == net->num_value_heads;
    int64_t width = is_unit ? net->key_dim : is_ba ? 2 * net->num_value_heads : net->value_dim;
    int64_t channel = is_unit ? part * width : 2 * j->key_size + value_head * net->value_dim;
    float length = part < net->num_key_heads ? 1 / sqrtf(net->key_dim) : 1;
    for (int64_t i = 0; i < span->num_replayed + span->length; i++) {
        float *out = j->rows + (span->first_row + i) * j->input_size + channel;
        if (is_ba) activate_ba(net, span_input(j, span, i + net->kernel_size - 1, channel), out);
        else convolve(j, span, i, channel, width, out);
        if (is_unit) scale_to_length(out, width, length);
    }
    store_inputs(j, span, channel, width);
}

typedef vec TileRow[STATE_VECTORS];

// Writes one token into a tile of `width` columns, and gives what its query then reads.
static void advance_tile(const DeltaJob *j, const float *row, int64_t head, int64_t column,
                         int64_t width, TileRow *restrict tile, TileRow read) {
    const DeltaNet *net = j->net;
    const float *query = row + head / (net->num_value_heads / net->num_key_heads) * net->key_dim;
    const float *key = query + j->key_size;
    const float *value = row + 2 * j->key_size + head * net->value_dim + column;
    float strength = row[j->num_channels + head];
    float decay = row[j->num_channels + net->num_value_heads + head];
    TileRow recalled = {}, update, sums = {};
    for (int64_t d = 0; d < net->key_dim; d++)
        UNROLL for (int v = 0; v < STATE_VECTORS; v++) recalled[v] += key[d] * tile[d][v];
    UNROLL for (int v = 0; v < STATE_VECTORS; v++)
        update[v] = strength * (load(value + v * LANES, width - v * LANES) - decay * recalled[v]);
    for (int64_t d = 0; d < net->key_dim; d++)
        UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
            tile[d][v] = key[d] * update[v] + decay * tile[d][v];
            sums[v] += query[d] * tile[d][v];
        }
    UNROLL for (int v = 0; v < STATE_VECTORS; v++) read[v] = sums[v];
}

static void copy_tile(float *to, int64_t to_width, const float *from, int64_t from_width,
                      int64_t height) {
    int64_t row_bytes = min(to_width, from_width) * sizeof *to;
    if (to_width == from_width) memcpy(to, from, height * row_bytes);
    else
        for (int64_t d = 0; d < height; d++)
            memcpy(to + d * to_width, from + d * from_width, row_bytes);
}

static void run_tile(const DeltaJob *j, const StateSpan *span, int64_t head, int64_t column) {
    const DeltaNet *net = j->net;
    int64_t height = net->key_dim, width = min(STATE_COLUMNS, net->value_dim - column);
    int64_t slot_size = j->value_size * height;
    float *stored = net->matrices + (head * net->value_dim + column) * height;
    _Alignas(CACHE_LINE) TileRow tile[height], read;
    if (span->source < 0 || width < STATE_COLUMNS) memset(tile, 0, sizeof tile);
    if (span->source >= 0)
        copy_tile((float *)tile, STATE_COLUMNS, stored + span->source * slot_size, width, height);

    const Snapshot *s = j->batch->snapshots + span->first_snapshot, *end = s + span->num_snapshots;
    for (int64_t i = 0; i < span->num_replayed + span->length; i++) {
        const float *row = j->rows + (span->first_row + i) * j->input_size;
        advance_tile(j, row, head, column, width, tile, read);
        for (; s < end && s->num_tokens == i + 1; s++)
            copy_tile(stored + s->slot * slot_size, width, (float *)tile, STATE_COLUMNS, height);
        if (i < span->num_replayed) continue;
        float *out = j->out + (span->first_token + i - span->num_replayed) * j->value_size;
        memcpy(out + head * net->value_dim + column, read, width * sizeof *out);
    }
}

static void run_head(const void *job, int64_t item) {
    const DeltaJob *j = job;
    const StateSpan *span = j->batch->spans + item / j->net->num_value_heads;
    int64_t head = item % j->net->num_value_heads, dim = j->net->value_dim;
    for (int64_t column = 0; column < dim; column += STATE_COLUMNS) run_tile(j, span, head, column);
    for (int64_t token = span->first_token; token < span->first_token + span->length; token++) {
        float *out = j->out + token * j->value_size + head * dim;
        const float *qkvz = j->qkvz + token * (j->num_channels + j->value_size);
        const float *gates = qkvz + j->num_channels + head * dim;
        norm_row(out, j->net->norm_scale, j->net->eps, dim, out);
        for (int64_t i = 0, left = dim; left > 0; i += LANES, left -= LANES) {
            vec gate = load(gates + i, left);
            store(out + i, load(out + i, left) * gate * sigmoid(gate), left);
        }
    }
}

// `StateMetadata.delta_net`. `rows` is room for `input_size` floats for each row.
EXPORT void delta_net(const DeltaNet *net, const StateBatch *batch, const float *qkvz,
                      const float *ba, float *rows, float *out) {
    int64_t key_size = net->num_key_heads * net->key_dim;
    int64_t value_size = net->num_value_heads * net->value_dim;
    DeltaJob job = {net, batch, qkvz, ba, rows, out, key_size, value_size};
    job.num_channels = 2 * key_size + value_size;
    job.input_size = job.num_channels + 2 * net->num_value_heads;
    parallel_for(prepare_part, &job, batch->num_spans * num_parts(net));
    parallel_for(run_head, &job, batch->num_spans * net->num_value_heads);
}
