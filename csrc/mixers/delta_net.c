/* Gated DeltaNet. The twin of this file is engine/mixers/delta_net.py.
 *
 * A chunk of tokens goes through each projection at once. Then each strip of a head's state stays in
 * the processor's cache while the whole chunk passes through it. A layer's state is floats:
 *   memories   [value_heads][value_dim / 16][key_dim][16]
 *   history    [taps - 1][channels]     the convolution's last inputs */
#include <math.h>
#include <string.h>

#include "kernels/matrix.h"
#include "os.h"
#include "timeline.h"

#define UNIT_LENGTH_EPS 1e-6f

struct pt_delta_net {
    const pt_decoder *decoder;
    const pt_kernels *kernels;
    pt_delta_net_shape shape;
    size_t mapped_bytes;
    size_t keys, values, channels; /* of all heads; the channels are queries, keys and values */
    size_t stride;                 /* from one token's channels to the next */
    float *projected;              /* [taps - 1 + max_tokens, stride] */
    float *convolved;              /* [max_tokens, stride] */
    float *gates;                  /* [max_tokens, values], and then the gated outputs */
    float *strengths, *decays;     /* [max_tokens, value_heads padded] */
    void *scratch;

    const pt_delta_net_weights *weights;
    float *memories;
    size_t first, tokens; /* the rows of the segment */
};

static pt_delta_net *lay_out(pt_arena *arena, const pt_delta_net_shape *s) {
    pt_delta_net *placed = pt_take(arena, sizeof *placed);
    pt_delta_net n = {.shape = *s, .keys = s->key_heads * s->key_dim, .values = s->value_heads * s->value_dim};
    const size_t per_token = s->max_tokens * sizeof(float);
    n.channels = 2 * n.keys + n.values;
    n.stride = n.channels + 16; /* 16 staggers the cache sets */
    n.projected = pt_take(arena, (s->taps - 1 + s->max_tokens) * n.stride * sizeof(float));
    n.convolved = pt_take(arena, per_token * n.stride);
    n.gates = pt_take(arena, per_token * n.values);
    n.strengths = pt_take(arena, per_token * pt_padded(s->value_heads));
    n.decays = pt_take(arena, per_token * pt_padded(s->value_heads));
    n.scratch = pt_take(arena, pt_multiply_bytes(n.values > s->hidden ? n.values : s->hidden, s->max_tokens));
    n.mapped_bytes = arena->used;
    if (placed) *placed = n;
    return placed;
}

size_t pt_delta_net_bytes(const pt_delta_net_shape *shape, size_t threads) {
    (void)threads;
    pt_arena arena = {0};
    lay_out(&arena, shape);
    return arena.used;
}

pt_delta_net *pt_delta_net_create(const pt_decoder *decoder, const pt_delta_net_shape *shape) {
    if (shape->max_tokens > PT_BATCH_TOKENS) return NULL;
    pt_arena arena = {.base = pt_os_map(pt_delta_net_bytes(shape, 0))};
    if (!arena.base) return NULL;
    pt_delta_net *n = lay_out(&arena, shape);
    n->decoder = decoder;
    n->kernels = pt_cpu_kernels(decoder->cpu);
    return n;
}

void pt_delta_net_destroy(pt_delta_net *n) {
    if (n) pt_os_unmap(n, n->mapped_bytes);
}

/* The convolution and its SiLU, for some channels of one token. */
static float *convolve(const pt_delta_net *n, size_t token, size_t first, size_t count) {
    float *restrict out = n->convolved + token * n->stride + first;
    memset(out, 0, count * sizeof *out);
    for (size_t tap = 0; tap < n->shape.taps; tap++) {
        const float *x = n->projected + (token + tap) * n->stride + first;
        const float *weights = n->weights->convolution + tap * n->channels + first;
        for (size_t i = 0; i < count; i++) out[i] += weights[i] * x[i];
    }
    n->kernels->activate(PT_SILU, out, count);
    return out;
}

/* An item is a head of the queries, or then of the keys. A key gets a length of 1, and a query
 * 1 / sqrt(key_dim). */
static void prepare_heads(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_delta_net *n = context;
    const size_t dim = n->shape.key_dim;
    for (size_t t = n->first; t < n->first + n->tokens; t++) {
        for (size_t head = begin; head < end; head++) {
            float *x = convolve(n, t, head * dim, dim);
            const float scale = 1 / (head < n->shape.key_heads ? (float)dim : sqrtf((float)dim));
            n->kernels->normalise(x, dim, UNIT_LENGTH_EPS / (float)dim, x);
            for (size_t i = 0; i < dim; i++) x[i] *= scale;
        }
    }
}

static pt_delta_token prepare_token(const pt_delta_net *n, size_t token, size_t head) {
    const pt_delta_net_shape *s = &n->shape;
    const size_t key_head = s->tiled_heads ? head % s->key_heads : head / (s->value_heads / s->key_heads);
    const size_t at = token * pt_padded(s->value_heads) + head;
    const float *query = n->convolved + token * n->stride + key_head * s->key_dim;
    const float step = n->decays[at] + n->weights->step_biases[head];
    const float exponent = n->weights->rates[head] * (step > 20 ? step : log1pf(expf(step)));
    return (pt_delta_token){
        .query = query,
        .key = query + n->keys,
        .value = convolve(n, token, 2 * n->keys + head * s->value_dim, s->value_dim),
        .decay = exponent < -60 ? 0 : expf(exponent), /* a denormal would be slow */
        .strength = 1 / (1 + expf(-n->strengths[at])),
    };
}

static void gate_output(const pt_delta_net *n, size_t token, size_t head) {
    const size_t dim = n->shape.value_dim;
    float *output = n->convolved + token * n->stride + 2 * n->keys + head * dim;
    float *gates = n->gates + token * n->values + head * dim;
    n->kernels->normalise(output, dim, n->decoder->norm_eps, output);
    if (n->shape.sigmoid_gate) n->kernels->sigmoid(gates, dim);
    else n->kernels->activate(PT_SILU, gates, dim);
    for (size_t i = 0; i < dim; i++) gates[i] *= output[i] * n->weights->output_norm[i];
}

/* An item is a value head. */
static void scan_heads(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_delta_net *n = context;
    const size_t key_dim = n->shape.key_dim, value_dim = n->shape.value_dim;
    pt_delta_token tokens[PT_BATCH_TOKENS];
    for (size_t head = begin; head < end; head++) {
        for (size_t t = 0; t < n->tokens; t++) tokens[t] = prepare_token(n, n->first + t, head);
        for (size_t col = 0; col < value_dim; col += PT_DELTA_COLS) {
            n->kernels->delta_rule(n->memories + (head * value_dim + col) * key_dim, key_dim, tokens, n->tokens);
            for (size_t t = 0; t < n->tokens; t++) tokens[t].value += PT_DELTA_COLS;
        }
        for (size_t t = 0; t < n->tokens; t++) gate_output(n, n->first + t, head);
    }
}

/* Its history takes the rows before its own, which earlier segments have finished with. */
static void scan_segment(pt_delta_net *n, const pt_segment *segment) {
    const pt_delta_net_shape *s = &n->shape;
    const size_t remembered = s->taps - 1, channel_bytes = n->channels * sizeof(float);
    float *history = (float *)segment->state + n->values * s->key_dim, *rows = n->projected + n->first * n->stride;
    n->memories = segment->state;
    n->tokens = segment->tokens;
    for (size_t i = 0; i < remembered; i++) memcpy(rows + i * n->stride, history + i * n->channels, channel_bytes);
    for (size_t i = 0; i < remembered; i++)
        memcpy(history + i * n->channels, rows + (n->tokens + i) * n->stride, channel_bytes);
    pt_parallel(n->decoder->cpu, 2 * s->key_heads, prepare_heads, n);
    pt_parallel(n->decoder->cpu, s->value_heads, scan_heads, n);
}

void pt_delta_net_run(pt_delta_net *n, const pt_delta_net_weights *w, size_t row, const pt_segment *segments,
                      size_t count) {
    const uint64_t begin = pt_span_begin();
    const pt_decoder *d = n->decoder;
    const pt_delta_net_shape *s = &n->shape;
    const size_t tokens = pt_segment_tokens(segments, count);
    const float *x = d->normed + row * s->hidden;
    float *fresh = n->projected + (s->taps - 1) * n->stride;
    n->weights = w;

    pt_multiply(d->cpu, &w->query, x, &w->norm, tokens, n->scratch, fresh, n->stride);
    pt_multiply(d->cpu, &w->key, x, &w->norm, tokens, n->scratch, fresh + n->keys, n->stride);
    pt_multiply(d->cpu, &w->value, x, &w->norm, tokens, n->scratch, fresh + 2 * n->keys, n->stride);
    pt_multiply(d->cpu, &w->gate, x, &w->norm, tokens, n->scratch, n->gates, n->values);
    pt_multiply(d->cpu, &w->strength, x, &w->norm, tokens, n->scratch, n->strengths, pt_padded(s->value_heads));
    pt_multiply(d->cpu, &w->decay, x, &w->norm, tokens, n->scratch, n->decays, pt_padded(s->value_heads));
    n->first = 0;
    for (size_t i = 0; i < count; n->first += segments[i++].tokens) scan_segment(n, &segments[i]);
    const size_t stride = pt_padded(s->hidden);
    pt_multiply(d->cpu, &w->out, n->gates, NULL, tokens, n->scratch, d->block_output + row * stride, stride);
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}
