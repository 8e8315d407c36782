/* Causal attention with rotary positions. The twin of this file is engine/mixers/attention.py.
 *
 * The KV cache is kept as f16 panels, so attention is two panel products. For each KV head:
 *   keys     [slots / 8][head_dim][8]     rows are positions
 *   values   [head_dim / 8][slots][8]     rows are dimensions
 * A position lies in slot position % slots, so under a window the cache is a ring. */
#include <string.h>

#include "kernels/matrix.h"
#include "mixers/indexer.h"
#include "mixers/rotary.h"
#include "os.h"
#include "timeline.h"

/* Queries that share one pass over a head's keys and values. */
#define QUERIES 8

struct pt_attention {
    const pt_decoder *decoder;
    const pt_kernels *kernels;
    pt_attention_shape shape;
    size_t mapped_bytes;
    size_t head_dim;                       /* padded to whole panels */
    size_t keys_at, values_at, qkv_stride; /* within one token's qkv */
    float *qkv;                            /* [max_tokens, qkv_stride] */
    float *attended;                       /* [max_tokens, heads * head_dim] */
    pt_turns turns;
    size_t most_scores;
    float *work; /* [threads, QUERIES, most_scores + 2 * head_dim] */
    void *scratch;
    pt_indexer *indexer; /* or NULL */

    const float *sinks;
    uint16_t *kv_cache;
    size_t position;     /* of the call's first token */
    size_t first, count; /* the tokens that attend together */
};

static pt_attention *lay_out(pt_arena *arena, const pt_attention_shape *s, size_t threads) {
    pt_attention *placed = pt_take(arena, sizeof *placed);
    pt_attention a = {.shape = *s, .head_dim = pt_padded(s->head_dim), .most_scores = s->slots + PT_PANEL};
    const size_t queries = s->heads * s->head_dim, per_token = s->max_tokens * sizeof(float);
    a.keys_at = pt_padded(queries);
    a.values_at = a.keys_at + pt_padded(s->kv_heads * s->head_dim);
    a.qkv_stride = a.values_at + pt_padded(s->kv_heads * s->head_dim);
    a.qkv = pt_take(arena, per_token * a.qkv_stride);
    a.attended = pt_take(arena, per_token * queries);
    a.turns = (pt_turns){.rotary = s->rotary, .table = pt_take(arena, per_token * s->head_dim)};
    a.work = pt_take(arena, threads * QUERIES * (a.most_scores + 2 * a.head_dim) * sizeof(float));
    a.scratch = pt_take(arena, pt_multiply_bytes(queries > s->hidden ? queries : s->hidden, s->max_tokens));
    if (s->indexer.heads) a.indexer = pt_indexer_lay_out(arena, s, threads);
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
    return a->kv_cache + 2 * kv_head * a->shape.slots * a->head_dim;
}

static uint16_t *values_of(const pt_attention *a, size_t kv_head) {
    return keys_of(a, kv_head) + a->shape.slots * a->head_dim;
}

static float *work_of(const pt_attention *a, size_t worker, size_t query) {
    return a->work + (worker * QUERIES + query) * (a->most_scores + 2 * a->head_dim);
}

static float query_scale(const pt_attention_shape *s, size_t position) {
    if (s->query_growth == 0) return s->scale;
    return s->scale * (1 + s->query_growth * log1pf((float)(position / s->original_context)));
}

/* An item is a KV head: rotates its queries and keys, and caches its keys and values. */
static void cache_heads(void *context, size_t begin, size_t end, size_t worker) {
    const pt_attention *a = context;
    const size_t dim = a->shape.head_dim, group = a->shape.heads / a->shape.kv_heads, slots = a->shape.slots;
    float *floats = work_of(a, worker, 0);
    uint16_t *halves = (void *)work_of(a, worker, 1);
    memset(floats, 0, a->head_dim * sizeof *floats);
    for (size_t head = begin; head < end; head++) {
        for (size_t t = a->first; t < a->first + a->count; t++) {
            float *qkv = a->qkv + t * a->qkv_stride, *queries = qkv + head * group * dim;
            const size_t slot = (a->position + t) % slots;
            const float scale = query_scale(&a->shape, a->position + t);
            for (size_t q = 0; q < group; q++) pt_rotate(&a->turns, t, false, queries + q * dim);
            for (size_t i = 0; i < group * dim; i++) queries[i] *= scale;

            memcpy(floats, qkv + a->keys_at + head * dim, dim * sizeof *floats);
            pt_rotate(&a->turns, t, false, floats);
            a->kernels->narrow(floats, a->head_dim, halves);
            uint16_t *key = keys_of(a, head) + (slot - slot % 8) * a->head_dim + slot % 8;
            for (size_t i = 0; i < dim; i++) key[8 * i] = halves[i];

            memcpy(floats, qkv + a->values_at + head * dim, dim * sizeof *floats);
            if (a->shape.value_norm) a->kernels->normalise(floats, dim, a->decoder->norm_eps, floats);
            for (size_t i = 0; i < a->head_dim; i += 8)
                a->kernels->narrow(floats + i, 8, values_of(a, head) + i * slots + 8 * slot);
        }
    }
}

static size_t items_per_head(const pt_attention *a) {
    return (a->count * (a->shape.heads / a->shape.kv_heads) + QUERIES - 1) / QUERIES;
}

/* The first position that a token of this call sees. */
static size_t first_seen(const pt_attention *a, size_t token) {
    const size_t end = a->position + token + 1;
    return end - pt_min(end, a->shape.window);
}

/* Turns a token's scores for positions [from, end) into weights, which are 0 where it does not see.
 * The softmax starts at the token's own first panel, so its sum is the same in any batch. */
static void weigh(const pt_attention *a, size_t token, size_t head, size_t from, size_t end, float *scores) {
    const size_t first = first_seen(a, token) - from, panel = first - first % 8;
    const size_t visible = a->position + token + 1 - from;
    memset(scores, 0, panel * sizeof *scores);
    for (size_t i = panel; i < first; i++) scores[i] = -INFINITY;
    if (a->sinks) scores[visible] = a->sinks[head];
    a->kernels->softmax(scores + panel, visible - panel + (a->sinks != NULL));
    memset(scores + visible, 0, (end - from - visible) * sizeof *scores);
}

/* The positions from one on, as two runs of slots: up to the end of the ring, and from its start. */
typedef struct {
    size_t slot, length, wrapped;
} run;

static void score(const pt_attention *a, size_t kv_head, run r, const void *const *queries, size_t count,
                  float *const *scores) {
    const uint16_t *keys = keys_of(a, kv_head);
    const size_t stride = 16 * a->head_dim, dim = a->shape.head_dim;
    a->kernels->product(PT_F16, (const uint8_t *)(keys + r.slot * a->head_dim), stride, pt_padded(r.length) / 8,
                        dim, queries, count, scores, 0);
    if (r.wrapped)
        a->kernels->product(PT_F16, (const uint8_t *)keys, stride, pt_padded(r.wrapped) / 8, dim, queries, count,
                            scores, r.length);
}

/* Each of `mixed` has room for two heads. */
static void mix_values(const pt_attention *a, size_t kv_head, run r, float *const *weights, size_t count,
                       float *const *mixed) {
    const uint16_t *values = values_of(a, kv_head);
    const size_t stride = 16 * a->shape.slots, panels = a->head_dim / 8;
    a->kernels->product(PT_F16, (const uint8_t *)(values + r.slot * 8), stride, panels, r.length,
                        (const void *const *)weights, count, mixed, 0);
    if (!r.wrapped) return;
    const void *later[QUERIES];
    for (size_t i = 0; i < count; i++) later[i] = weights[i] + r.length;
    a->kernels->product(PT_F16, (const uint8_t *)values, stride, panels, r.wrapped, later, count, mixed, a->head_dim);
    for (size_t i = 0; i < count; i++)
        for (size_t d = 0; d < a->head_dim; d++) mixed[i][d] += mixed[i][a->head_dim + d];
}

/* An item is up to QUERIES of one KV head's queries, which are ordered by token. */
static void attend_queries(void *context, size_t begin, size_t end, size_t worker) {
    const pt_attention *a = context;
    const size_t dim = a->shape.head_dim, group = a->shape.heads / a->shape.kv_heads;
    for (size_t item = begin; item < end; item++) {
        const size_t kv_head = item / items_per_head(a), first = item % items_per_head(a) * QUERIES;
        const size_t count = pt_min(QUERIES, a->count * group - first);
        size_t tokens[QUERIES] = {0}, heads[QUERIES];
        const void *queries[QUERIES];
        float *scores[QUERIES], *mixed[QUERIES];
        for (size_t i = 0; i < count; i++) {
            tokens[i] = a->first + (first + i) / group;
            heads[i] = kv_head * group + (first + i) % group;
            queries[i] = a->qkv + tokens[i] * a->qkv_stride + heads[i] * dim;
            scores[i] = work_of(a, worker, i);
            mixed[i] = scores[i] + a->most_scores;
        }
        const size_t from = first_seen(a, tokens[0]) / 8 * 8, length = a->position + tokens[count - 1] + 1 - from;
        const size_t slot = from % a->shape.slots, unwrapped = pt_min(length, a->shape.slots - slot);
        const run seen = {slot, unwrapped, length - unwrapped};
        score(a, kv_head, seen, queries, count, scores);
        for (size_t i = 0; i < count; i++) weigh(a, tokens[i], heads[i], from, from + length, scores[i]);
        mix_values(a, kv_head, seen, scores, count, mixed);
        for (size_t i = 0; i < count; i++)
            memcpy(a->attended + (tokens[i] * a->shape.heads + heads[i]) * dim, mixed[i], dim * sizeof(float));
    }
}

/* An item is a token, whose output gates have taken the place of its queries. */
static void gate_tokens(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_attention *a = context;
    const size_t width = a->shape.heads * a->shape.head_dim;
    for (size_t t = begin; t < end; t++) {
        float *gates = a->qkv + t * a->qkv_stride;
        a->kernels->sigmoid(gates, pt_padded(width));
        for (size_t i = 0; i < width; i++) a->attended[t * width + i] *= gates[i];
    }
}

static void project(const pt_attention *a, const pt_projection *projection, size_t rows, const float *x,
                    const pt_norm *norm, size_t tokens, float *out, size_t stride) {
    if (projection->matrix.data)
        pt_multiply(a->decoder->cpu, &projection->matrix, x, norm, tokens, a->scratch, out, stride);
    for (size_t t = 0; projection->bias && t < tokens; t++)
        for (size_t i = 0; i < rows; i++) out[t * stride + i] += projection->bias[i];
}

static void apply_norm(const pt_attention *a, const float *weights, size_t count, float *x) {
    const size_t span = a->shape.head_norms ? a->shape.head_dim : count;
    for (size_t at = 0; weights && at < count; at += span)
        pt_rms_norm(a->kernels, x + at, weights, span, a->decoder->norm_eps, x + at);
}

/* Past the indexer's budget, each token attends to the positions that it chooses. */
static void attend_with_indexer(pt_attention *a, const pt_attention_weights *weights, size_t row, size_t tokens) {
    pt_indexer_begin(a->indexer, a->decoder, weights, a->kv_cache, row, a->position, tokens);
    a->first = 0;
    a->count = tokens;
    pt_parallel(a->decoder->cpu, a->shape.kv_heads, cache_heads, a);
    a->count = pt_indexer_dense_tokens(a->indexer, a->position, tokens);
    pt_parallel(a->decoder->cpu, a->shape.kv_heads * items_per_head(a), attend_queries, a);
    for (size_t t = a->count; t < tokens; t++)
        pt_indexer_attend(a->indexer, &a->turns, t, a->qkv + t * a->qkv_stride,
                          a->attended + t * a->shape.heads * a->shape.head_dim);
}

static void attend(pt_attention *a, size_t tokens) {
    const pt_attention_shape *s = &a->shape;
    /* Once the ring is full, a token may overwrite only what no token beside it sees. */
    const size_t together = a->position + tokens <= s->slots ? tokens : s->slots - s->window;
    for (a->first = 0; a->first < tokens; a->first += a->count) {
        a->count = pt_min(together, tokens - a->first);
        pt_parallel(a->decoder->cpu, s->kv_heads, cache_heads, a);
        pt_parallel(a->decoder->cpu, s->kv_heads * items_per_head(a), attend_queries, a);
    }
}

void pt_attention_run(pt_attention *a, const pt_attention_weights *weights, void *kv_cache, size_t row,
                      size_t position, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    const pt_decoder *d = a->decoder;
    const pt_attention_shape *s = &a->shape;
    const size_t queries = s->heads * s->head_dim, keys = s->kv_heads * s->head_dim;
    const size_t starts[3] = {0, a->keys_at, a->values_at};
    const float *x = d->normed + row * s->hidden;
    a->sinks = weights->sinks;
    a->kv_cache = kv_cache;
    a->position = position;
    pt_find_turns(&a->turns, position, tokens);
    for (size_t part = 0; part < 3; part++)
        project(a, &weights->qkv[part], part ? keys : queries, x, &weights->norm, tokens, a->qkv + starts[part],
                a->qkv_stride);
    for (float *qkv = a->qkv; qkv < a->qkv + tokens * a->qkv_stride; qkv += a->qkv_stride) {
        if (s->keys_as_values) memcpy(qkv + a->values_at, qkv + a->keys_at, keys * sizeof *qkv);
        apply_norm(a, weights->query_norm, queries, qkv);
        apply_norm(a, weights->key_norm, keys, qkv + a->keys_at);
    }

    if (a->indexer) attend_with_indexer(a, weights, row, tokens);
    else attend(a, tokens);
    if (weights->output_gate.matrix.data) {
        project(a, &weights->output_gate, queries, x, &weights->norm, tokens, a->qkv, a->qkv_stride);
        pt_parallel(d->cpu, tokens, gate_tokens, a);
    }
    const size_t stride = pt_padded(s->hidden);
    project(a, &weights->out, s->hidden, a->attended, NULL, tokens, d->block_output + row * stride, stride);
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}
