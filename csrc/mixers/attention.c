/* Causal attention with rotary positions. The twin of this file is engine/mixers/attention.py.
 *
 * The KV cache is kept as f16 panels, so attention is two panel products. For each KV head:
 *   keys     [context / 8][head_dim][8]     rows are positions
 *   values   [head_dim / 8][context][8]     rows are dimensions */
#include <math.h>
#include <string.h>

#include "kernels/matrix.h"
#include "os.h"
#include "timeline.h"

/* Queries that share one pass over a head's keys and values. */
#define QUERIES 8

struct pt_attention {
    const pt_decoder *decoder;
    const pt_kernels *kernels;
    pt_attention_shape shape;
    size_t mapped_bytes;
    size_t context, head_dim;                 /* padded to whole panels */
    size_t keys_at, values_at, qkv_stride;    /* within one token's qkv */
    float *qkv;                               /* [max_tokens, qkv_stride] */
    float *attended;                          /* [max_tokens, heads * head_dim] */
    float *turns;                             /* [max_tokens, head_dim]: cosines, then sines */
    size_t turns_position, turns_tokens;
    float *work;                              /* [threads, QUERIES, context + head_dim] */
    void *scratch;

    uint16_t *kv_cache;
    size_t position, tokens;
};

static pt_attention *lay_out(pt_arena *arena, const pt_attention_shape *s, size_t threads) {
    pt_attention *placed = pt_take(arena, sizeof *placed);
    pt_attention a = {.shape = *s, .context = pt_padded(s->context), .head_dim = pt_padded(s->head_dim)};
    const size_t queries = s->heads * s->head_dim, per_token = s->max_tokens * sizeof(float);
    a.keys_at = pt_padded(queries);
    a.values_at = a.keys_at + pt_padded(s->kv_heads * s->head_dim);
    a.qkv_stride = a.values_at + pt_padded(s->kv_heads * s->head_dim);
    a.qkv = pt_take(arena, per_token * a.qkv_stride);
    a.attended = pt_take(arena, per_token * queries);
    a.turns = pt_take(arena, per_token * s->head_dim);
    a.work = pt_take(arena, threads * QUERIES * (a.context + a.head_dim) * sizeof(float));
    a.scratch = pt_take(arena, pt_multiply_bytes(queries > s->hidden ? queries : s->hidden, s->max_tokens));
    a.mapped_bytes = arena->used;
    if (placed) *placed = a;
    return placed;
}

size_t pt_attention_bytes(const pt_attention_shape *shape, size_t threads) {
    pt_arena arena = {0};
    lay_out(&arena, shape, threads);
    return arena.used;
}

pt_attention *pt_attention_create(const pt_decoder *decoder, const pt_attention_shape *shape) {
    if (shape->max_tokens > PT_MAX_TOKENS) return NULL;
    const size_t threads = pt_cpu_threads(decoder->cpu);
    pt_arena arena = {.base = pt_os_map(pt_attention_bytes(shape, threads))};
    if (!arena.base) return NULL;
    pt_attention *a = lay_out(&arena, shape, threads);
    a->decoder = decoder;
    a->kernels = pt_cpu_kernels(decoder->cpu);
    return a;
}

void pt_attention_destroy(pt_attention *a) {
    if (a) pt_os_unmap(a, a->mapped_bytes);
}

static uint16_t *keys_of(const pt_attention *a, size_t kv_head) {
    return a->kv_cache + 2 * kv_head * a->context * a->head_dim;
}

static uint16_t *values_of(const pt_attention *a, size_t kv_head) {
    return keys_of(a, kv_head) + a->context * a->head_dim;
}

static float *work_of(const pt_attention *a, size_t worker, size_t query) {
    return a->work + (worker * QUERIES + query) * (a->context + a->head_dim);
}

static void find_turns(pt_attention *a) {
    if (a->turns_position == a->position && a->turns_tokens == a->tokens) return;
    const size_t half = a->shape.head_dim / 2;
    for (size_t t = 0; t < a->tokens; t++) {
        for (size_t i = 0; i < half; i++) {
            const float angle = (float)(a->position + t) * a->shape.frequencies[i];
            a->turns[2 * t * half + i] = cosf(angle);
            a->turns[(2 * t + 1) * half + i] = sinf(angle);
        }
    }
    a->turns_position = a->position;
    a->turns_tokens = a->tokens;
}

static void rotate(const pt_attention *a, size_t token, float scale, float *restrict head) {
    const size_t half = a->shape.head_dim / 2;
    const float *cosines = a->turns + 2 * token * half, *sines = cosines + half;
    for (size_t i = 0; i < half; i++) {
        const float x = head[i], y = head[half + i];
        head[i] = (x * cosines[i] - y * sines[i]) * scale;
        head[half + i] = (y * cosines[i] + x * sines[i]) * scale;
    }
}

/* An item is a KV head: rotates its queries and keys, and caches its keys and values. */
static void cache_heads(void *context, size_t begin, size_t end, size_t worker) {
    const pt_attention *a = context;
    const size_t dim = a->shape.head_dim, group = a->shape.heads / a->shape.kv_heads;
    float *floats = work_of(a, worker, 0);
    uint16_t *halves = (void *)work_of(a, worker, 1);
    memset(floats, 0, a->head_dim * sizeof *floats);
    for (size_t head = begin; head < end; head++) {
        for (size_t t = 0; t < a->tokens; t++) {
            float *qkv = a->qkv + t * a->qkv_stride;
            const size_t position = a->position + t;
            for (size_t q = head * group; q < (head + 1) * group; q++)
                rotate(a, t, a->shape.scale, qkv + q * dim);

            memcpy(floats, qkv + a->keys_at + head * dim, dim * sizeof *floats);
            rotate(a, t, 1, floats);
            a->kernels->narrow(floats, a->head_dim, halves);
            uint16_t *key = keys_of(a, head) + (position - position % 8) * a->head_dim + position % 8;
            for (size_t i = 0; i < dim; i++) key[8 * i] = halves[i];

            memcpy(floats, qkv + a->values_at + head * dim, dim * sizeof *floats);
            for (size_t i = 0; i < a->head_dim; i += 8)
                a->kernels->narrow(floats + i, 8, values_of(a, head) + i * a->context + 8 * position);
        }
    }
}

static size_t items_per_head(const pt_attention *a) {
    return (a->tokens * (a->shape.heads / a->shape.kv_heads) + QUERIES - 1) / QUERIES;
}

/* The first position that a token of this call sees. */
static size_t first_seen(const pt_attention *a, size_t token) {
    const size_t end = a->position + token + 1;
    return end - pt_min(end, a->shape.window);
}

/* Turns a token's scores for positions [from, end) into weights, which are 0 where it does not see.
 * The softmax starts at the token's own first panel, so its sum is the same in any batch. */
static void weigh(const pt_attention *a, size_t token, size_t from, size_t end, float *scores) {
    const size_t first = first_seen(a, token) - from, panel = first - first % 8;
    const size_t visible = a->position + token + 1 - from;
    memset(scores, 0, panel * sizeof *scores);
    for (size_t i = panel; i < first; i++) scores[i] = -INFINITY;
    a->kernels->softmax(scores + panel, visible - panel);
    memset(scores + visible, 0, (end - from - visible) * sizeof *scores);
}

/* An item is up to QUERIES of one KV head's queries, which are ordered by token. */
static void attend_queries(void *context, size_t begin, size_t end, size_t worker) {
    const pt_attention *a = context;
    const size_t dim = a->shape.head_dim, group = a->shape.heads / a->shape.kv_heads;
    for (size_t item = begin; item < end; item++) {
        const size_t head = item / items_per_head(a), first = item % items_per_head(a) * QUERIES;
        const size_t count = pt_min(QUERIES, a->tokens * group - first);
        const size_t from = first_seen(a, first / group) / 8 * 8;
        const size_t length = a->position + (first + count - 1) / group + 1 - from;
        const void *queries[QUERIES];
        float *scores[QUERIES], *mixed[QUERIES];
        for (size_t i = 0; i < count; i++) {
            const size_t token = (first + i) / group, q = head * group + (first + i) % group;
            queries[i] = a->qkv + token * a->qkv_stride + q * dim;
            scores[i] = work_of(a, worker, i);
            mixed[i] = scores[i] + a->context;
        }
        a->kernels->product(PT_F16, (const uint8_t *)(keys_of(a, head) + from * a->head_dim), 16 * a->head_dim,
                            pt_padded(length) / 8, dim, queries, count, scores, 0);
        for (size_t i = 0; i < count; i++) weigh(a, (first + i) / group, from, from + length, scores[i]);
        a->kernels->product(PT_F16, (const uint8_t *)(values_of(a, head) + from * 8), 16 * a->context,
                            a->head_dim / 8, length, (const void *const *)scores, count, mixed, 0);
        for (size_t i = 0; i < count; i++) {
            const size_t token = (first + i) / group, q = head * group + (first + i) % group;
            memcpy(a->attended + (token * a->shape.heads + q) * dim, mixed[i], dim * sizeof(float));
        }
    }
}

/* Applies a projection's bias and norm to its result. */
static void adjust(const pt_attention *a, const pt_projection *projection, size_t count, float *x) {
    if (projection->bias)
        for (size_t i = 0; i < count; i++) x[i] += projection->bias[i];
    const size_t span = a->shape.head_norms ? a->shape.head_dim : count;
    for (size_t at = 0; projection->norm && at < count; at += span) {
        a->kernels->normalise(x + at, span, a->decoder->norm_eps, x + at);
        pt_apply_norm(&(pt_norm){projection->norm, NULL}, x + at, span, x + at);
    }
}

static void project(const pt_attention *a, const pt_projection *projection, size_t rows, const float *x,
                    const pt_norm *norm, float *out, size_t stride) {
    if (projection->matrix.data)
        pt_multiply(a->decoder->cpu, &projection->matrix, x, norm, a->tokens, a->scratch, out, stride);
    for (size_t t = 0; t < a->tokens; t++) adjust(a, projection, rows, out + t * stride);
}

void pt_attention_run(pt_attention *a, const pt_attention_weights *weights, uint16_t *kv_cache,
                      size_t position, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    const pt_decoder *d = a->decoder;
    const pt_attention_shape *s = &a->shape;
    const size_t starts[3] = {0, a->keys_at, a->values_at};
    a->kv_cache = kv_cache;
    a->position = position;
    a->tokens = tokens;
    find_turns(a);
    for (size_t part = 0; part < 3; part++)
        project(a, &weights->qkv[part], (part ? s->kv_heads : s->heads) * s->head_dim, d->normed,
                &weights->norm, a->qkv + starts[part], a->qkv_stride);
    pt_parallel(d->cpu, s->kv_heads, cache_heads, a);
    pt_parallel(d->cpu, s->kv_heads * items_per_head(a), attend_queries, a);
    project(a, &weights->out, s->hidden, a->attended, NULL, d->block_output, pt_padded(s->hidden));
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}
