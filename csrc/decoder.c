/* The part of a layer around its mixer and its FFN: norms, the residual stream, any shared expert,
 * and the head. The twin of this file is engine/numpy_host.py. */
#include <math.h>
#include <string.h>

#include "kernels/matrix.h"
#include "os.h"
#include "timeline.h"

typedef struct {
    const pt_decoder *decoder;
    const pt_layer_norms *norms;
} layer_job;

typedef struct {
    float *gates, *ups; /* [tokens, shared neurons padded] */
    void *multiply;
} scratch;

static scratch lay_out(pt_arena *arena, size_t hidden, size_t neurons, size_t tokens) {
    scratch s;
    s.gates = pt_take(arena, tokens * pt_padded(neurons) * sizeof(float));
    s.ups = pt_take(arena, tokens * pt_padded(neurons) * sizeof(float));
    s.multiply = pt_take(arena, pt_multiply_bytes(neurons > hidden ? neurons : hidden, tokens));
    return s;
}

size_t pt_decoder_bytes(size_t hidden, size_t shared_neurons, size_t max_tokens) {
    pt_arena arena = {0};
    lay_out(&arena, hidden, shared_neurons, shared_neurons ? max_tokens : pt_min(max_tokens, PT_HEAD_TOKENS));
    return arena.used;
}

static float *block_output(const pt_decoder *d, size_t token) { return d->block_output + token * pt_padded(d->hidden); }

static void normalise(const pt_decoder *d, size_t token) {
    const float *x = d->residual + token * d->hidden;
    float *normed = d->normed + token * d->hidden;
    if (d->centred) {
        float total = 0;
        for (size_t i = 0; i < d->hidden; i++) total += x[i];
        for (size_t i = 0; i < d->hidden; i++) normed[i] = x[i] - total / (float)d->hidden;
        x = normed;
    }
    pt_cpu_kernels(d->cpu)->normalise(x, d->hidden, d->norm_eps, normed);
}

/* In place, unless there are no weights. */
static void apply_rms_norm(const pt_decoder *d, const float *weights, float *x) {
    if (weights) pt_rms_norm(pt_cpu_kernels(d->cpu), x, weights, d->hidden, d->norm_eps, x);
}

static void add_to_residual(const pt_decoder *d, const float *output_norm, float scale, size_t token) {
    float *restrict output = block_output(d, token), *restrict residual = d->residual + token * d->hidden;
    apply_rms_norm(d, output_norm, output);
    for (size_t i = 0; i < d->hidden; i++) residual[i] = (residual[i] + d->residual_scale * output[i]) * scale;
    memset(output, 0, d->hidden * sizeof *output);
    normalise(d, token);
}

void pt_decoder_begin(const pt_decoder *d, size_t tokens) {
    for (size_t t = 0; t < tokens; t++) normalise(d, t);
}

static void add_mixer(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const layer_job *job = context;
    const pt_decoder *d = job->decoder;
    for (size_t t = begin; t < end; t++) {
        add_to_residual(d, job->norms->mixer_output, 1, t);
        pt_apply_norm(&job->norms->ffn_input, d->normed + t * d->hidden, d->hidden, d->ffn_inputs + t * d->hidden);
    }
}

void pt_decoder_add_mixer(const pt_decoder *d, const pt_layer_norms *norms, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    pt_parallel(d->cpu, tokens, add_mixer, &(layer_job){d, norms});
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}

static void add_ffn(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const layer_job *job = context;
    const pt_decoder *d = job->decoder;
    for (size_t t = begin; t < end; t++) {
        float *output = block_output(d, t), *routed = d->normed + t * d->hidden; /* which is filled again below */
        double *sums = d->ffn_outputs + t * d->hidden;
        for (size_t i = 0; i < d->hidden; i++) routed[i] = (float)sums[i];
        apply_rms_norm(d, job->norms->routed_output, routed);
        apply_rms_norm(d, job->norms->shared_output, output);
        for (size_t i = 0; i < d->hidden; i++) output[i] += routed[i];
        memset(sums, 0, d->hidden * sizeof *sums);
        add_to_residual(d, job->norms->ffn_output, job->norms->layer_scale, t);
    }
}

void pt_decoder_add_ffn(const pt_decoder *d, const pt_layer_norms *norms, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    pt_parallel(d->cpu, tokens, add_ffn, &(layer_job){d, norms});
    pt_span_end(begin, PT_SPAN_ATTENTION, 0, tokens);
}

void pt_decoder_run_shared(const pt_decoder *d, const pt_shared_expert *e, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    const size_t neurons = e->up.rows, stride = pt_padded(neurons);
    const scratch s = lay_out(&(pt_arena){.base = d->scratch}, d->hidden, neurons, tokens);
    pt_multiply(d->cpu, &e->gate, d->normed, &e->norm, tokens, s.multiply, s.gates, stride);
    pt_multiply(d->cpu, &e->up, d->normed, &e->norm, tokens, s.multiply, s.ups, stride);
    pt_cpu_kernels(d->cpu)->activate(e->activation, s.gates, tokens * stride);
    for (size_t t = 0; t < tokens; t++) { /* in place, leaving out the padding between tokens */
        const float *input = d->ffn_inputs + t * d->hidden;
        const float scale = e->output_gate ? 1 / (1 + expf(-pt_dot(e->output_gate, input, d->hidden))) : 1;
        for (size_t n = 0; n < neurons; n++)
            s.gates[t * neurons + n] = scale * s.gates[t * stride + n] * s.ups[t * stride + n];
    }
    pt_multiply(d->cpu, &e->down, s.gates, NULL, tokens, s.multiply, d->block_output, pt_padded(d->hidden));
    pt_span_end(begin, PT_SPAN_CLUSTERS, 0, 0);
}

void pt_decoder_logits(const pt_decoder *d, const pt_matrix *head, const pt_norm *norm, float cap,
                       size_t row, size_t tokens, float *logits) {
    const uint64_t begin = pt_span_begin();
    const size_t stride = pt_padded(head->rows), values = tokens * stride;
    pt_multiply(d->cpu, head, d->normed + row * d->hidden, norm, tokens, d->scratch, logits, stride);
    if (cap != 0) { /* tanh(x) = 2 * sigmoid(2 * x) - 1 */
        for (size_t i = 0; i < values; i++) logits[i] *= 2 / cap;
        for (size_t t = 0; t < tokens; t++) pt_cpu_kernels(d->cpu)->sigmoid(logits + t * stride, stride);
        for (size_t i = 0; i < values; i++) logits[i] = cap * (2 * logits[i] - 1);
    }
    pt_span_end(begin, PT_SPAN_HEAD, 0, tokens);
}
