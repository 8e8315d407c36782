/* A residual of several streams. The twin of this file is engine/numpy_residual.py. */
#include "streams/streams.h"

#include <string.h>

#include "kernels/matrix.h"
#include "timeline.h"

/* One batch of a read. */
typedef struct {
    float *weighted; /* [tokens, count, hidden]: each stream after its norm */
    float *reduced;  /* [tokens, rank] */
    float *gates;    /* [tokens, count, hidden] */
    void *multiply;
    const pt_streams *streams;
    const pt_stream_weights *weights;
    size_t row;
} batch;

static batch lay_out(pt_arena *arena, size_t width, size_t rank, size_t tokens) {
    batch b = {0};
    tokens = pt_min(tokens, PT_STREAM_BATCH);
    b.weighted = pt_take(arena, tokens * width * sizeof(float));
    b.reduced = pt_take(arena, tokens * rank * sizeof(float));
    b.gates = pt_take(arena, tokens * width * sizeof(float));
    b.multiply = pt_take(arena, pt_multiply_bytes(width > rank ? width : rank, tokens));
    return b;
}

size_t pt_streams_bytes(size_t hidden, size_t count, size_t rank, size_t max_tokens) {
    pt_arena arena = {0};
    lay_out(&arena, count * hidden, rank, max_tokens);
    return arena.used;
}

void pt_streams_begin(const pt_streams *s, size_t tokens) {
    const size_t hidden = s->decoder->hidden;
    for (size_t i = 0; i < tokens * s->count; i++)
        memcpy(s->values + i * hidden, s->decoder->residual + i / s->count * hidden, hidden * sizeof(float));
}

/* An item is one stream of one token. */
static void weigh_streams(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const batch *b = context;
    const pt_streams *s = b->streams;
    const size_t hidden = s->decoder->hidden;
    for (size_t i = begin; i < end; i++)
        pt_stream_norm(s, s->values + (b->row * s->count + i) * hidden, b->weights->norm + i % s->count * hidden,
                       b->weighted + i * hidden);
}

/* An item is one slice of one token. */
static void blend_slices(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const batch *b = context;
    const pt_decoder *d = b->streams->decoder;
    const size_t count = b->streams->count, slices = pt_stream_slices(d->hidden);
    for (size_t item = begin; item < end; item++) {
        const size_t token = item / slices, first = item % slices * PT_STREAM_SLICE;
        const size_t length = pt_min(PT_STREAM_SLICE, d->hidden - first), to = (b->row + token) * d->hidden + first;
        float sums[PT_STREAM_SLICE] = {0};
        for (size_t stream = 0; stream < count; stream++) {
            const size_t at = (token * count + stream) * d->hidden + first;
            pt_cpu_kernels(d->cpu)->sigmoid(b->gates + at, length);
            for (size_t i = 0; i < length; i++) sums[i] += b->gates[at + i] * b->weighted[at + i];
        }
        for (size_t i = 0; i < length; i++) d->ffn_inputs[to + i] = sums[i] / (float)count;
        for (size_t i = 0; i < length; i++) d->normed[to + i] = d->ffn_inputs[to + i] / b->weights->common[first + i];
    }
}

static void read_batch(batch *b, size_t tokens) {
    const pt_streams *s = b->streams;
    const pt_stream_weights *w = b->weights;
    pt_cpu *cpu = s->decoder->cpu;
    const size_t hidden = s->decoder->hidden, rank = w->down.rows, stride = pt_padded(s->count);
    pt_parallel(cpu, tokens * s->count, weigh_streams, b);
    pt_multiply(cpu, &w->down, b->weighted, NULL, tokens, b->multiply, b->reduced, rank);
    for (size_t i = 0; i < tokens * rank; i++) b->reduced[i] /= (float)s->count;
    pt_cpu_kernels(cpu)->activate(PT_SILU, b->reduced, tokens * rank);
    pt_multiply(cpu, &w->up, b->reduced, NULL, tokens, b->multiply, b->gates, s->count * hidden);
    pt_parallel(cpu, tokens * pt_stream_slices(hidden), blend_slices, b);
    if (!w->strength.data) return;

    float *strengths = s->strengths + b->row * stride;
    pt_multiply(cpu, &w->strength, b->weighted, NULL, tokens, b->multiply, strengths, stride);
    for (size_t i = 0; i < tokens * stride; i++) strengths[i] /= (float)s->count;
    pt_cpu_kernels(cpu)->sigmoid(strengths, tokens * stride);
    for (size_t i = 0; i < tokens * stride; i++) strengths[i] *= 2;
}

void pt_streams_read(const pt_streams *s, const pt_stream_weights *weights, size_t row, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    batch b = lay_out(&(pt_arena){.base = s->scratch}, weights->down.cols, weights->down.rows, tokens);
    b.streams = s;
    b.weights = weights;
    for (b.row = row; b.row < row + tokens; b.row += PT_STREAM_BATCH)
        read_batch(&b, pt_min(PT_STREAM_BATCH, row + tokens - b.row));
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}

static void write_tokens(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_streams *s = context;
    const size_t hidden = s->decoder->hidden;
    for (size_t t = begin; t < end; t++) {
        float *restrict output = s->decoder->block_output + t * hidden;
        double *routed = s->decoder->ffn_outputs + t * hidden;
        for (size_t i = 0; i < hidden; i++) output[i] += (float)routed[i];
        for (size_t stream = 0; stream < s->count; stream++) {
            float *restrict values = s->values + (t * s->count + stream) * hidden;
            const float strength = s->strengths[t * pt_padded(s->count) + stream];
            for (size_t i = 0; i < hidden; i++) values[i] += strength * output[i];
        }
        memset(output, 0, hidden * sizeof *output);
        memset(routed, 0, hidden * sizeof *routed);
    }
}

void pt_streams_write(const pt_streams *s, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    pt_parallel(s->decoder->cpu, tokens, write_tokens, (void *)s);
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}
