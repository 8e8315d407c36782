/* Adds the embeddings of a token's n-grams to the streams. The twin of this file is in engine/numpy_residual.py.
 *
 * The history is a ring of the convolution's last inputs: [(taps - 1) * spacing + 1][count * hidden]. */
#include <math.h>

#include "streams/streams.h"
#include "timeline.h"

#define SMALLEST_MATCH 1e-6f

typedef struct {
    float *keys;    /* [tokens, count, hidden], and then the convolution's inputs */
    float *queries; /* [tokens, count, hidden] */
    float *values;  /* [tokens, hidden] */
    void *multiply;
    const pt_streams *streams;
    const pt_ngram_weights *weights;
    float *history;
    size_t row, position, tokens;
} batch;

static batch lay_out(pt_arena *arena, size_t hidden, size_t count, size_t width, size_t tokens) {
    batch b = {0};
    tokens = pt_min(tokens, PT_STREAM_BATCH);
    b.keys = pt_take(arena, tokens * count * hidden * sizeof(float));
    b.queries = pt_take(arena, tokens * count * hidden * sizeof(float));
    b.values = pt_take(arena, tokens * hidden * sizeof(float));
    b.multiply = pt_take(arena, pt_multiply_bytes(width, tokens));
    return b;
}

size_t pt_ngrams_bytes(size_t hidden, size_t count, size_t width, size_t max_tokens) {
    pt_arena arena = {0};
    lay_out(&arena, hidden, count, width, max_tokens);
    return arena.used;
}

/* The sigmoid of the signed square root of how well the two match. */
static float gate_of(const float *key, const float *query, size_t hidden) {
    const float match = pt_dot(key, query, hidden);
    const float root = sqrtf(fmaxf(fabsf(match) / sqrtf((float)hidden), SMALLEST_MATCH));
    return 1 / (1 + expf(match > 0 ? -root : match < 0 ? root : 0));
}

/* An item is one stream of one token. */
static void gate_streams(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const batch *b = context;
    const pt_streams *s = b->streams;
    const size_t hidden = s->decoder->hidden;
    for (size_t item = begin; item < end; item++) {
        const size_t own = item % s->count * hidden;
        const float *value = b->values + item / s->count * hidden;
        float *stream = s->values + (b->row * s->count + item) * hidden;
        float *key = b->keys + item * hidden, *query = b->queries + item * hidden;
        pt_stream_norm(s, key, b->weights->key_norm + own, key);
        pt_stream_norm(s, stream, b->weights->query_norm + own, query);
        const float gate = gate_of(key, query, hidden);
        for (size_t i = 0; i < hidden; i++) key[i] = gate * value[i];
        for (size_t i = 0; i < hidden; i++) stream[i] += key[i];
        pt_stream_norm(s, key, b->weights->convolution_norm + own, key);
    }
}

/* An item is a slice of the channels. */
static void convolve_slices(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const batch *b = context;
    const pt_ngram_weights *w = b->weights;
    const size_t channels = w->key.rows, ring = (w->taps - 1) * w->spacing + 1;
    for (size_t first = begin * PT_STREAM_SLICE; first < end * PT_STREAM_SLICE; first += PT_STREAM_SLICE) {
        const size_t length = pt_min(PT_STREAM_SLICE, channels - first);
        for (size_t t = 0; t < b->tokens; t++) {
            float sums[PT_STREAM_SLICE] = {0}, *newest = b->history + (b->position + t) % ring * channels + first;
            for (size_t i = 0; i < length; i++) newest[i] = b->keys[t * channels + first + i];
            for (size_t tap = 0; tap < w->taps; tap++) { /* the oldest input follows the newest */
                const float *x = b->history + (b->position + t + 1 + tap * w->spacing) % ring * channels + first;
                for (size_t i = 0; i < length; i++) sums[i] += w->convolution[tap * channels + first + i] * x[i];
            }
            pt_cpu_kernels(b->streams->decoder->cpu)->activate(PT_SILU, sums, length);
            for (size_t i = 0; i < length; i++) b->streams->values[(b->row + t) * channels + first + i] += sums[i];
        }
    }
}

void pt_ngrams_add(const pt_streams *s, const pt_ngram_weights *w, const float *embeddings, void *history,
                   size_t row, size_t position, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    pt_cpu *cpu = s->decoder->cpu;
    const size_t hidden = s->decoder->hidden, width = w->key.cols;
    batch b = lay_out(&(pt_arena){.base = s->scratch}, hidden, s->count, width, tokens);
    b.streams = s;
    b.weights = w;
    b.history = history;
    for (size_t done = 0; done < tokens; done += b.tokens) {
        b.row = row + done;
        b.position = position + done;
        b.tokens = pt_min(PT_STREAM_BATCH, tokens - done);
        pt_multiply(cpu, &w->key, embeddings + b.row * width, NULL, b.tokens, b.multiply, b.keys, w->key.rows);
        pt_multiply(cpu, &w->value, embeddings + b.row * width, NULL, b.tokens, b.multiply, b.values, hidden);
        pt_parallel(cpu, b.tokens * s->count, gate_streams, &b);
        pt_parallel(cpu, pt_stream_slices(w->key.rows), convolve_slices, &b);
    }
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}
