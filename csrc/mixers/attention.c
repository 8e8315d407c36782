/* Causal attention with rotary positions. The twin of this file is engine/mixers/attention.py.
 *
 * Its state is the KV cache (kv_cache.h), and then any indexer's keys. */
#include <string.h>

#include "kernels/matrix.h"
#include "mixers/attend.h"
#include "mixers/indexer.h"
#include "mixers/rotary.h"
#include "os.h"
#include "timeline.h"

struct pt_attention {
    const pt_decoder *decoder;
    const pt_kernels *kernels;
    pt_attention_shape shape;
    size_t mapped_bytes;
    size_t keys_at, values_at, qkv_stride; /* within one token's qkv */
    float *qkv;                            /* [max_tokens, qkv_stride] */
    float *attended;                       /* [max_tokens, heads * head_dim] */
    float *entries;                        /* [threads, 2, the cache's dim]: a key and a value, padded with zeros */
    pt_turns turns;
    pt_attending attending;
    void *scratch;
    pt_indexer *indexer; /* or NULL */

    const pt_attention_weights *weights;
    float *own_qkv;      /* the segment's rows */
    size_t position;     /* of its first token */
    size_t first, count; /* the tokens that attend together */
};

static pt_attention *lay_out(pt_arena *arena, const pt_attention_shape *s, size_t threads) {
    pt_attention *placed = pt_take(arena, sizeof *placed);
    pt_attention a = {.shape = *s};
    const size_t queries = s->heads * s->head_dim, per_token = s->max_tokens * sizeof(float);
    a.keys_at = pt_padded(queries);
    a.values_at = a.keys_at + pt_padded(s->kv_heads * s->head_dim);
    a.qkv_stride = (a.values_at + pt_padded(s->kv_heads * s->head_dim) + 15) / 16 * 16 | 16; /* staggers the cache sets */
    a.qkv = pt_take(arena, per_token * a.qkv_stride);
    a.attended = pt_take(arena, per_token * queries);
    a.turns = (pt_turns){.rotary = s->rotary, .table = pt_take(arena, per_token * s->head_dim)};
    a.attending = (pt_attending){.memory = pt_attend_lay_out(arena, s, threads), .cache = pt_kv_cache_of(s, NULL),
                                 .query_stride = a.qkv_stride};
    a.entries = pt_take(arena, threads * 2 * a.attending.cache.dim * sizeof(float));
    a.scratch = pt_take(arena, pt_multiply_bytes(queries > s->hidden ? queries : s->hidden, s->max_tokens));
    if (s->indexer.heads) a.indexer = pt_indexer_lay_out(arena, s);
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
    if (shape->max_tokens > PT_BATCH_TOKENS) return NULL;
    const size_t threads = pt_cpu_threads(decoder->cpu);
    pt_arena arena = {.base = pt_os_map(pt_attention_bytes(shape, threads))};
    if (!arena.base) return NULL;
    pt_attention *a = lay_out(&arena, shape, threads);
    a->decoder = decoder;
    a->kernels = pt_cpu_kernels(decoder->cpu);
    a->attending.cpu = decoder->cpu;
    a->attending.shape = &a->shape;
    return a;
}

void pt_attention_destroy(pt_attention *a) {
    if (a) pt_os_unmap(a, a->mapped_bytes);
}

static float query_scale(const pt_attention_shape *s, size_t position) {
    if (s->query_growth == 0) return s->scale;
    return s->scale * (1 + s->query_growth * log1pf((float)(position / s->original_context)));
}

/* An item is one token of one KV head: rotates its queries and its key, and caches its key and its value. */
static void cache_heads(void *context, size_t begin, size_t end, size_t worker) {
    const pt_attention *a = context;
    const pt_kv_cache *cache = &a->attending.cache;
    const size_t dim = a->shape.head_dim, group = a->shape.heads / a->shape.kv_heads;
    float *key = a->entries + worker * 2 * cache->dim, *value = key + cache->dim;
    for (size_t item = begin; item < end; item++) {
        const size_t head = item / a->count, t = a->first + item % a->count;
        float *qkv = a->own_qkv + t * a->qkv_stride, *queries = qkv + head * group * dim;
        const float scale = query_scale(&a->shape, a->position + t);
        for (size_t q = 0; q < group; q++) pt_rotate(&a->turns, t, false, queries + q * dim);
        for (size_t i = 0; i < group * dim; i++) queries[i] *= scale;

        memcpy(key, qkv + a->keys_at + head * dim, dim * sizeof *key);
        pt_rotate(&a->turns, t, false, key);
        memcpy(value, qkv + a->values_at + head * dim, dim * sizeof *value);
        if (a->shape.value_norm) a->kernels->normalise(value, dim, a->decoder->norm_eps, value);
        pt_kv_write(a->kernels, cache, head, a->position + t, key, value);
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

/* An item is a token. */
static void norm_tokens(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_attention *a = context;
    const size_t queries = a->shape.heads * a->shape.head_dim, keys = a->shape.kv_heads * a->shape.head_dim;
    for (float *qkv = a->qkv + begin * a->qkv_stride; qkv < a->qkv + end * a->qkv_stride; qkv += a->qkv_stride) {
        if (a->shape.keys_as_values) memcpy(qkv + a->values_at, qkv + a->keys_at, keys * sizeof *qkv);
        apply_norm(a, a->weights->query_norm, queries, qkv);
        apply_norm(a, a->weights->key_norm, keys, qkv + a->keys_at);
    }
}

/* Past the indexer's budget, each token attends to the positions that it chooses. */
static void attend_with_indexer(pt_attention *a, size_t row, size_t tokens) {
    const pt_kv_cache *cache = &a->attending.cache;
    pt_indexer_begin(a->indexer, a->decoder, a->weights, cache->data + pt_kv_bytes(cache), row, a->position, tokens);
    a->first = 0;
    a->count = tokens;
    pt_parallel(a->decoder->cpu, a->shape.kv_heads * tokens, cache_heads, a);
    const size_t dense = pt_indexer_dense_tokens(a->indexer, a->position, tokens);
    pt_attend(&a->attending, 0, a->position, dense);
    for (size_t t = dense; t < tokens; t++) {
        pt_kv_choice choice;
        const size_t positions = pt_indexer_choose(a->indexer, &a->turns, t, &choice);
        pt_attend_chosen(&a->attending, t, &choice, positions);
    }
}

static void attend(pt_attention *a, size_t tokens) {
    const pt_attention_shape *s = &a->shape;
    /* Once the ring is full, a token may overwrite only what no token beside it sees. */
    const size_t together = a->position + tokens <= s->slots ? tokens : s->slots - s->window;
    for (a->first = 0; a->first < tokens; a->first += a->count) {
        a->count = pt_min(together, tokens - a->first);
        pt_parallel(a->decoder->cpu, s->kv_heads * a->count, cache_heads, a);
        pt_attend(&a->attending, a->first, a->position + a->first, a->count);
    }
}

/* Its first token is row `first` of the call, which starts at `row` of the decoder. */
static void attend_segment(pt_attention *a, const pt_segment *segment, size_t row, size_t first) {
    a->attending.queries = a->own_qkv = a->qkv + first * a->qkv_stride;
    a->attending.attended = a->attended + first * a->shape.heads * a->shape.head_dim;
    a->attending.cache.data = segment->state;
    a->position = segment->position;
    pt_find_turns(a->decoder->cpu, &a->turns, segment->position, segment->tokens);
    if (a->indexer) attend_with_indexer(a, row + first, segment->tokens);
    else attend(a, segment->tokens);
}

void pt_attention_run(pt_attention *a, const pt_attention_weights *weights, size_t row, const pt_segment *segments,
                      size_t count) {
    const uint64_t begin = pt_span_begin();
    const pt_decoder *d = a->decoder;
    const pt_attention_shape *s = &a->shape;
    const size_t queries = s->heads * s->head_dim, keys = s->kv_heads * s->head_dim;
    const size_t starts[3] = {0, a->keys_at, a->values_at}, tokens = pt_segment_tokens(segments, count);
    const float *x = d->normed + row * s->hidden;
    a->weights = weights;
    a->attending.sinks = weights->sinks;
    for (size_t part = 0; part < 3; part++)
        project(a, &weights->qkv[part], part ? keys : queries, x, &weights->norm, tokens, a->qkv + starts[part],
                a->qkv_stride);
    if (s->keys_as_values || weights->query_norm || weights->key_norm) pt_parallel(d->cpu, tokens, norm_tokens, a);

    for (size_t i = 0, first = 0; i < count; first += segments[i++].tokens) attend_segment(a, &segments[i], row, first);
    if (weights->output_gate.matrix.data) {
        project(a, &weights->output_gate, queries, x, &weights->norm, tokens, a->qkv, a->qkv_stride);
        pt_parallel(d->cpu, tokens, gate_tokens, a);
    }
    const size_t stride = pt_padded(s->hidden);
    project(a, &weights->out, s->hidden, a->attended, NULL, tokens, d->block_output + row * stride, stride);
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}
