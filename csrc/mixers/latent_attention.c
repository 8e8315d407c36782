/* Latent attention. The twin of this file is engine/mixers/latent_attention.py.
 *
 * The cache has one entry for each position, which all heads share: the latent vector, and then the
 * rotary key. It is f16 panels of [context / 8][width][8]. No key or value is ever expanded. Instead,
 * a head's query is taken into the latent space, and its result is taken back out. */
#include <string.h>

#include "kernels/matrix.h"
#include "mixers/rotary.h"
#include "os.h"
#include "timeline.h"

#define QUERIES 8 /* that share one pass over the cache */
#define BATCH 32  /* tokens whose latent queries are held at once */

struct pt_latent_attention {
    const pt_decoder *decoder;
    const pt_kernels *kernels;
    pt_latent_attention_shape shape;
    size_t mapped_bytes;
    size_t context;          /* padded to whole panels */
    size_t width, query_dim; /* of a cache entry, and of a head's query */
    size_t query_stride, input_bytes;
    float *compressed; /* [max_tokens, query_rank] */
    float *queries;    /* [max_tokens, query_stride] */
    float *entries;    /* [max_tokens, width] */
    float *latent;     /* [BATCH, heads, width]: queries, and then what they gathered */
    float *attended;   /* [max_tokens, heads * value_dim] */
    pt_turns turns;
    float *scores;   /* [threads, QUERIES, context] */
    uint8_t *inputs; /* [threads, BATCH, input_bytes] */
    void *scratch;

    const pt_latent_attention_weights *weights;
    uint16_t *cache;
    size_t row, position; /* of the segment's first token */
    size_t first, count;  /* the segment's tokens that are in the batch */
};

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static pt_latent_attention *lay_out(pt_arena *arena, const pt_latent_attention_shape *s, size_t threads) {
    pt_latent_attention *placed = pt_take(arena, sizeof *placed);
    pt_latent_attention a = {.shape = *s, .context = pt_padded(s->context)};
    const size_t per_token = s->max_tokens * sizeof(float), outputs = s->heads * s->value_dim;
    a.width = s->rank + 2 * s->rotary.pairs;
    a.query_dim = s->plain_dim + 2 * s->rotary.pairs;
    a.query_stride = pt_padded(s->heads * a.query_dim);
    a.input_bytes = pt_input_bytes(larger(s->rank, s->plain_dim));
    a.compressed = pt_take(arena, per_token * s->query_rank);
    a.queries = pt_take(arena, per_token * a.query_stride);
    a.entries = pt_take(arena, per_token * a.width);
    a.latent = pt_take(arena, pt_min(BATCH, s->max_tokens) * s->heads * a.width * sizeof(float));
    a.attended = pt_take(arena, per_token * outputs);
    a.turns = (pt_turns){.rotary = s->rotary, .table = pt_take(arena, per_token * 2 * s->rotary.pairs)};
    a.scores = pt_take(arena, threads * QUERIES * a.context * sizeof(float));
    a.inputs = pt_take(arena, threads * BATCH * a.input_bytes);
    a.scratch = pt_take(arena, pt_multiply_bytes(larger(larger(outputs, s->hidden), s->query_rank), s->max_tokens));
    a.mapped_bytes = arena->used;
    if (placed) *placed = a;
    return placed;
}

size_t pt_latent_attention_bytes(const pt_latent_attention_shape *shape, size_t threads) {
    pt_arena arena = {0};
    lay_out(&arena, shape, threads);
    return arena.used;
}

pt_latent_attention *pt_latent_attention_create(const pt_decoder *decoder, const pt_latent_attention_shape *shape) {
    if (shape->max_tokens > PT_BATCH_TOKENS) return NULL;
    const size_t threads = pt_cpu_threads(decoder->cpu);
    pt_arena arena = {.base = pt_os_map(pt_latent_attention_bytes(shape, threads))};
    if (!arena.base) return NULL;
    pt_latent_attention *a = lay_out(&arena, shape, threads);
    a->decoder = decoder;
    a->kernels = pt_cpu_kernels(decoder->cpu);
    return a;
}

void pt_latent_attention_destroy(pt_latent_attention *a) {
    if (a) pt_os_unmap(a, a->mapped_bytes);
}

static void cache_token(const pt_latent_attention *a, size_t token) {
    float *entry = a->entries + (a->row + token) * a->width;
    pt_rms_norm(a->kernels, entry, a->weights->latent_norm, a->shape.rank, a->shape.norm_eps, entry);
    pt_rotate(&a->turns, token, true, entry + a->shape.rank);
    pt_write_row(a->kernels, entry, a->width, a->position + token, a->cache);
}

/* Multiplies the batch by one head's rows of a matrix. The strides are from token to token. */
static void multiply_head(const pt_latent_attention *a, const pt_matrix *matrix, size_t head, size_t worker,
                          const float *x, size_t x_stride, float *out, size_t out_stride) {
    const size_t panels = matrix->rows / a->shape.heads / PT_PANEL;
    const size_t stride = pt_panel_bytes(matrix->type, matrix->cols);
    const void *inputs[BATCH];
    float *outputs[BATCH];
    for (size_t t = 0; t < a->count; t++) {
        void *input = a->inputs + (worker * BATCH + t) * a->input_bytes;
        a->kernels->prepare(matrix->type, x + t * x_stride, matrix->cols, input);
        inputs[t] = input;
        outputs[t] = out + t * out_stride;
    }
    a->kernels->product(matrix->type, matrix->data + head * panels * stride, stride, panels, matrix->cols, inputs,
                        a->count, outputs, 0);
}

/* An item is a head. */
static void absorb_queries(void *context, size_t begin, size_t end, size_t worker) {
    const pt_latent_attention *a = context;
    const pt_latent_attention_shape *s = &a->shape;
    const size_t stride = s->heads * a->width;
    for (size_t head = begin; head < end; head++) {
        const float *queries = a->queries + (a->row + a->first) * a->query_stride + head * a->query_dim;
        multiply_head(a, &a->weights->key_up, head, worker, queries, a->query_stride, a->latent + head * a->width, stride);
        for (size_t t = 0; t < a->count; t++) {
            float *latent = a->latent + t * stride + head * a->width;
            memcpy(latent + s->rank, queries + t * a->query_stride + s->plain_dim, (a->width - s->rank) * sizeof(float));
            pt_rotate(&a->turns, a->first + t, true, latent + s->rank);
            for (size_t i = 0; i < a->width; i++) latent[i] *= s->scale;
        }
    }
}

/* An item is up to QUERIES of the batch's queries, which are ordered by token. */
static void attend_queries(void *context, size_t begin, size_t end, size_t worker) {
    const pt_latent_attention *a = context;
    const size_t heads = a->shape.heads, stride = 16 * a->width, before = a->position + a->first;
    const uint8_t *cache = (const uint8_t *)a->cache;
    for (size_t first = begin * QUERIES; first < end * QUERIES; first += QUERIES) {
        const size_t count = pt_min(QUERIES, a->count * heads - first);
        const size_t length = pt_padded(before + (first + count - 1) / heads + 1);
        float *latent[QUERIES], *scores[QUERIES];
        for (size_t i = 0; i < count; i++) {
            latent[i] = a->latent + (first + i) * a->width;
            scores[i] = a->scores + (worker * QUERIES + i) * a->context;
        }
        a->kernels->product(PT_F16, cache, stride, length / 8, a->width, (const void *const *)latent, count, scores, 0);
        for (size_t i = 0; i < count; i++) {
            const size_t visible = before + (first + i) / heads + 1;
            a->kernels->softmax(scores[i], visible);
            memset(scores[i] + visible, 0, (length - visible) * sizeof(float));
        }
        a->kernels->transposed_product(cache, stride, length / 8, a->shape.rank, (const float *const *)scores, count,
                                       latent);
    }
}

/* An item is a head. */
static void expand_values(void *context, size_t begin, size_t end, size_t worker) {
    const pt_latent_attention *a = context;
    const size_t heads = a->shape.heads, dim = a->shape.value_dim;
    for (size_t head = begin; head < end; head++)
        multiply_head(a, &a->weights->value_up, head, worker, a->latent + head * a->width, heads * a->width,
                      a->attended + ((a->row + a->first) * heads + head) * dim, heads * dim);
}

static void project_queries(const pt_latent_attention *a, const float *x, size_t tokens) {
    const pt_latent_attention_weights *w = a->weights;
    const size_t rank = a->shape.query_rank;
    pt_norm norm = w->norm;
    if (rank) {
        pt_multiply(a->decoder->cpu, &w->query_down, x, &norm, tokens, a->scratch, a->compressed, rank);
        for (size_t t = 0; t < tokens; t++)
            a->kernels->normalise(a->compressed + t * rank, rank, a->shape.norm_eps, a->compressed + t * rank);
        x = a->compressed;
        norm = (pt_norm){w->query_down_norm, NULL};
    }
    pt_multiply(a->decoder->cpu, &w->query, x, &norm, tokens, a->scratch, a->queries, a->query_stride);
}

static void attend_segment(pt_latent_attention *a, const pt_segment *segment) {
    pt_cpu *cpu = a->decoder->cpu;
    const size_t heads = a->shape.heads, tokens = segment->tokens;
    a->cache = segment->state;
    a->position = segment->position;
    pt_find_turns(cpu, &a->turns, segment->position, tokens);
    for (size_t t = 0; t < tokens; t++) cache_token(a, t);
    for (a->first = 0; a->first < tokens; a->first += a->count) {
        a->count = pt_min(BATCH, tokens - a->first);
        pt_parallel(cpu, heads, absorb_queries, a);
        pt_parallel(cpu, (a->count * heads + QUERIES - 1) / QUERIES, attend_queries, a);
        pt_parallel(cpu, heads, expand_values, a);
    }
}

void pt_latent_attention_run(pt_latent_attention *a, const pt_latent_attention_weights *w, size_t row,
                             const pt_segment *segments, size_t count) {
    const uint64_t begin = pt_span_begin();
    const pt_decoder *d = a->decoder;
    const size_t tokens = pt_segment_tokens(segments, count), stride = pt_padded(d->hidden);
    const float *x = d->normed + row * d->hidden;
    a->weights = w;
    project_queries(a, x, tokens);
    pt_multiply(d->cpu, &w->latent, x, &w->norm, tokens, a->scratch, a->entries, a->width);
    a->row = 0;
    for (size_t i = 0; i < count; a->row += segments[i++].tokens) attend_segment(a, &segments[i]);
    pt_multiply(d->cpu, &w->out, a->attended, NULL, tokens, a->scratch, d->block_output + row * stride, stride);
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}
