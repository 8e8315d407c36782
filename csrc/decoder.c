/* The part of a decoder layer around the FFN: norms, rotary attention, residuals and the head.
 *
 * The KV cache is kept as f16 panels, so attention is two panel products. For each KV head:
 *   keys     [context / 8][head_dim][8]     rows are positions
 *   values   [head_dim / 8][context][8]     rows are dimensions */
#include <math.h>
#include <string.h>

#include "matrix.h"
#include "os.h"
#include "timeline.h"

/* Queries that share one pass over a head's keys and values. */
#define QUERIES 8

struct pt_decoder {
    pt_cpu *cpu;
    const pt_kernels *kernels;
    pt_decoder_config config;
    size_t mapped_bytes;
    size_t context, head_dim;                 /* padded to whole panels */
    size_t keys_at, values_at, qkv_stride;    /* within one token's qkv */
    float *qkv;                               /* [max_tokens, qkv_stride] */
    float *attended;                          /* [max_tokens, heads * head_dim] */
    float *projected;                         /* [max_tokens, hidden padded] */
    float *turns;                             /* [max_tokens, head_dim]: cosines, then sines */
    size_t turns_position, turns_tokens;
    float *work;                              /* [threads, QUERIES, context + head_dim] */
    void *scratch;

    const pt_layer *layer;
    size_t position, tokens;
};

static size_t padded(size_t rows) { return pt_round_up(rows, PT_PANEL); }

size_t pt_decoder_kv_bytes(const pt_decoder_config *c) {
    return 2 * c->kv_heads * padded(c->context) * padded(c->head_dim) * sizeof(uint16_t);
}

static pt_decoder *lay_out(pt_arena *arena, const pt_decoder_config *c, size_t threads) {
    pt_decoder *placed = pt_take(arena, sizeof *placed);
    pt_decoder d = {.config = *c, .context = padded(c->context), .head_dim = padded(c->head_dim)};
    const size_t queries = c->heads * c->head_dim, per_token = c->max_tokens * sizeof(float);
    d.keys_at = padded(queries);
    d.values_at = d.keys_at + padded(c->kv_heads * c->head_dim);
    d.qkv_stride = d.values_at + padded(c->kv_heads * c->head_dim);
    d.qkv = pt_take(arena, per_token * d.qkv_stride);
    d.attended = pt_take(arena, per_token * queries);
    d.projected = pt_take(arena, per_token * padded(c->hidden));
    d.turns = pt_take(arena, per_token * c->head_dim);
    d.work = pt_take(arena, threads * QUERIES * (d.context + d.head_dim) * sizeof(float));
    d.scratch = pt_take(arena, pt_multiply_bytes(queries > c->hidden ? queries : c->hidden, c->max_tokens));
    d.mapped_bytes = arena->used;
    if (placed) *placed = d;
    return placed;
}

size_t pt_decoder_bytes(const pt_decoder_config *config, size_t threads) {
    pt_arena arena = {0};
    lay_out(&arena, config, threads);
    return arena.used;
}

pt_decoder *pt_decoder_create(pt_cpu *cpu, const pt_decoder_config *config) {
    if (config->max_tokens > PT_MAX_TOKENS) return NULL;
    pt_arena arena = {.base = pt_os_map(pt_decoder_bytes(config, pt_cpu_threads(cpu)))};
    if (!arena.base) return NULL;
    pt_decoder *d = lay_out(&arena, config, pt_cpu_threads(cpu));
    d->cpu = cpu;
    d->kernels = pt_cpu_kernels(cpu);
    return d;
}

void pt_decoder_destroy(pt_decoder *d) {
    if (d) pt_os_unmap(d, d->mapped_bytes);
}

static uint16_t *keys_of(const pt_decoder *d, size_t kv_head) {
    return d->layer->kv_cache + 2 * kv_head * d->context * d->head_dim;
}

static uint16_t *values_of(const pt_decoder *d, size_t kv_head) {
    return keys_of(d, kv_head) + d->context * d->head_dim;
}

static float *work_of(const pt_decoder *d, size_t worker, size_t query) {
    return d->work + (worker * QUERIES + query) * (d->context + d->head_dim);
}

static void find_turns(pt_decoder *d) {
    if (d->turns_position == d->position && d->turns_tokens == d->tokens) return;
    const size_t half = d->config.head_dim / 2;
    for (size_t t = 0; t < d->tokens; t++) {
        for (size_t i = 0; i < half; i++) {
            const float angle = (float)(d->position + t) * d->config.frequencies[i];
            d->turns[2 * t * half + i] = cosf(angle);
            d->turns[(2 * t + 1) * half + i] = sinf(angle);
        }
    }
    d->turns_position = d->position;
    d->turns_tokens = d->tokens;
}

static void rotate(const pt_decoder *d, size_t token, float scale, float *restrict head) {
    const size_t half = d->config.head_dim / 2;
    const float *cosines = d->turns + 2 * token * half, *sines = cosines + half;
    for (size_t i = 0; i < half; i++) {
        const float a = head[i], b = head[half + i];
        head[i] = (a * cosines[i] - b * sines[i]) * scale;
        head[half + i] = (b * cosines[i] + a * sines[i]) * scale;
    }
}

/* An item is a KV head: rotates its queries and keys, and caches its keys and values. */
static void cache_heads(void *context, size_t begin, size_t end, size_t worker) {
    const pt_decoder *d = context;
    const size_t dim = d->config.head_dim, group = d->config.heads / d->config.kv_heads;
    float *floats = work_of(d, worker, 0);
    uint16_t *halves = (void *)work_of(d, worker, 1);
    memset(floats, 0, d->head_dim * sizeof *floats);
    for (size_t head = begin; head < end; head++) {
        for (size_t t = 0; t < d->tokens; t++) {
            float *qkv = d->qkv + t * d->qkv_stride;
            const size_t position = d->position + t;
            for (size_t q = head * group; q < (head + 1) * group; q++)
                rotate(d, t, d->config.attention_scale, qkv + q * dim);

            memcpy(floats, qkv + d->keys_at + head * dim, dim * sizeof *floats);
            rotate(d, t, 1, floats);
            d->kernels->narrow(floats, d->head_dim, halves);
            uint16_t *key = keys_of(d, head) + (position - position % 8) * d->head_dim + position % 8;
            for (size_t i = 0; i < dim; i++) key[8 * i] = halves[i];

            memcpy(floats, qkv + d->values_at + head * dim, dim * sizeof *floats);
            for (size_t i = 0; i < d->head_dim; i += 8)
                d->kernels->narrow(floats + i, 8, values_of(d, head) + i * d->context + 8 * position);
        }
    }
}

static size_t items_per_head(const pt_decoder *d) {
    return (d->tokens * (d->config.heads / d->config.kv_heads) + QUERIES - 1) / QUERIES;
}

/* An item is up to QUERIES of one KV head's queries, which are ordered by token. */
static void attend_queries(void *context, size_t begin, size_t end, size_t worker) {
    const pt_decoder *d = context;
    const size_t dim = d->config.head_dim, group = d->config.heads / d->config.kv_heads;
    for (size_t item = begin; item < end; item++) {
        const size_t head = item / items_per_head(d), first = item % items_per_head(d) * QUERIES;
        const size_t count = pt_min(QUERIES, d->tokens * group - first);
        const size_t length = d->position + (first + count - 1) / group + 1;
        const void *queries[QUERIES];
        float *scores[QUERIES], *mixed[QUERIES];
        for (size_t i = 0; i < count; i++) {
            const size_t token = (first + i) / group, q = head * group + (first + i) % group;
            queries[i] = d->qkv + token * d->qkv_stride + q * dim;
            scores[i] = work_of(d, worker, i);
            mixed[i] = scores[i] + d->context;
        }
        d->kernels->product(PT_F16, (const uint8_t *)keys_of(d, head), 16 * d->head_dim,
                            padded(length) / 8, dim, queries, count, scores, 0);
        for (size_t i = 0; i < count; i++) {
            const size_t visible = d->position + (first + i) / group + 1;
            d->kernels->softmax(scores[i], visible);
            memset(scores[i] + visible, 0, (length - visible) * sizeof(float));
        }
        d->kernels->product(PT_F16, (const uint8_t *)values_of(d, head), 16 * d->context,
                            d->head_dim / 8, length, (const void *const *)scores, count, mixed, 0);
        for (size_t i = 0; i < count; i++) {
            const size_t token = (first + i) / group, q = head * group + (first + i) % group;
            memcpy(d->attended + (token * d->config.heads + q) * dim, mixed[i], dim * sizeof(float));
        }
    }
}

static void normalise_tokens(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_decoder *d = context;
    const pt_decoder_config c = d->config;
    for (size_t at = begin * c.hidden; at < end * c.hidden; at += c.hidden) {
        const float *x = c.state + at;
        if (c.centred) {
            float total = 0;
            for (size_t i = 0; i < c.hidden; i++) total += x[i];
            for (size_t i = 0; i < c.hidden; i++) c.normed[at + i] = x[i] - total / (float)c.hidden;
            x = c.normed + at;
        }
        d->kernels->normalise(x, c.hidden, c.norm_eps, c.normed + at);
    }
}

/* Applies a projection's bias and norm to its result. */
static void adjust(const pt_decoder *d, const pt_projection *projection, size_t count, float *x) {
    if (projection->bias)
        for (size_t i = 0; i < count; i++) x[i] += projection->bias[i];
    const size_t span = d->config.head_norms ? d->config.head_dim : count;
    for (size_t at = 0; projection->norm && at < count; at += span) {
        d->kernels->normalise(x + at, span, d->config.norm_eps, x + at);
        pt_apply_norm(&(pt_norm){projection->norm, NULL}, x + at, span, x + at);
    }
}

static void project(pt_decoder *d) {
    const pt_decoder_config *c = &d->config;
    const size_t starts[3] = {0, d->keys_at, d->values_at};
    for (size_t part = 0; part < 3; part++) {
        const pt_projection *projection = &d->layer->qkv[part];
        if (projection->matrix.data)
            pt_multiply(d->cpu, &projection->matrix, c->normed, &d->layer->attention_norm, d->tokens,
                        d->scratch, d->qkv + starts[part], d->qkv_stride);
        for (size_t t = 0; t < d->tokens; t++)
            adjust(d, projection, (part ? c->kv_heads : c->heads) * c->head_dim,
                   d->qkv + t * d->qkv_stride + starts[part]);
    }
}

static void finish_tokens(void *context, size_t begin, size_t end, size_t worker) {
    const pt_decoder *d = context;
    const pt_decoder_config c = d->config;
    for (size_t t = begin; t < end; t++) {
        const size_t at = t * c.hidden;
        float *projected = d->projected + t * padded(c.hidden);
        adjust(d, &d->layer->out, c.hidden, projected);
        for (size_t i = 0; i < c.hidden; i++) c.state[at + i] += c.residual_scale * projected[i];
        normalise_tokens(context, t, t + 1, worker);
        pt_apply_norm(&d->layer->ffn_norm, c.normed + at, c.hidden, c.ffn_inputs + at);
    }
}

void pt_decoder_attend(pt_decoder *d, const pt_layer *layer, size_t position, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    d->layer = layer;
    d->position = position;
    d->tokens = tokens;
    find_turns(d);
    pt_parallel(d->cpu, tokens, normalise_tokens, d);
    project(d);
    pt_parallel(d->cpu, d->config.kv_heads, cache_heads, d);
    pt_parallel(d->cpu, d->config.kv_heads * items_per_head(d), attend_queries, d);
    pt_multiply(d->cpu, &layer->out.matrix, d->attended, NULL, tokens, d->scratch, d->projected,
                padded(d->config.hidden));
    pt_parallel(d->cpu, tokens, finish_tokens, d);
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}

void pt_decoder_merge(pt_decoder *d, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    const pt_decoder_config c = d->config;
    for (size_t i = 0; i < tokens * c.hidden; i++) {
        c.state[i] += c.residual_scale * (float)c.ffn_outputs[i];
        c.ffn_outputs[i] = 0;
    }
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}

void pt_decoder_logits(pt_decoder *d, const pt_matrix *head, const pt_norm *norm, size_t token,
                       float *logits) {
    const uint64_t begin = pt_span_begin();
    normalise_tokens(d, token, token + 1, 0);
    pt_multiply(d->cpu, head, d->config.normed + token * d->config.hidden, norm, 1, d->scratch, logits, 0);
    pt_span_end(begin, PT_SPAN_HEAD, 0, 1);
}
