/* The decoder, on sizes that fit no block. Python checks its values. */
#include "check.h"

enum { HIDDEN = 44, HEADS = 6, KV_HEADS = 2, HEAD_DIM = 10, CONTEXT = 61, QKV_ROWS = 64 + 2 * 24, VOCAB = 13 };
enum { SHARED_NEURONS = 53, WINDOW = 5 };

typedef struct {
    pt_attention_weights attention;
    pt_layer_norms norms;
    pt_shared_expert shared;
    pt_matrix head;
} model;

/* Fills the whole context, `step` tokens at a time. */
static void run(pt_cpu *cpu, const model *m, const float *inputs, size_t step, bool extras, float logits[CONTEXT][16]) {
    static const float frequencies[HEAD_DIM / 2] = {1, 0.3f, 0.1f, 0.03f, 0.01f};
    const size_t values = step * HIDDEN, slots = extras ? 32 : 64;
    const pt_decoder d = {
        .cpu = cpu, .hidden = HIDDEN, .norm_eps = 1e-5f, .residual_scale = 0.5f, .centred = extras,
        .residual = random_floats(values), .normed = random_floats(values), .ffn_inputs = random_floats(values),
        .block_output = random_floats(step * 48), .ffn_outputs = calloc(values, sizeof(double)),
        .scratch = malloc(pt_decoder_bytes(HIDDEN, extras ? SHARED_NEURONS : 0, step))};
    const pt_attention_shape shape = {
        .hidden = HIDDEN, .heads = HEADS, .kv_heads = KV_HEADS, .head_dim = HEAD_DIM, .slots = slots,
        .max_tokens = step, .window = extras ? WINDOW : CONTEXT, .scale = 2, .head_norms = extras,
        .value_norm = extras, .rotary = {HEAD_DIM / 2 - extras, frequencies, 1}};
    uint16_t *kv_cache = calloc(2 * KV_HEADS * slots * 32, sizeof *kv_cache); /* the heads are padded */
    pt_attention *attention = pt_attention_create(&d, &shape);
    for (size_t position = 0; position < CONTEXT; position += step) {
        const size_t tokens = pt_min(step, CONTEXT - position);
        memcpy(d.residual, inputs + position * HIDDEN, tokens * HIDDEN * sizeof(float));
        pt_decoder_begin(&d, tokens);
        pt_attention_run(attention, &m->attention, 0, &(pt_segment){kv_cache, position, tokens}, 1);
        pt_decoder_add_mixer(&d, &m->norms, tokens);
        if (extras) pt_decoder_run_shared(&d, &m->shared, tokens);
        for (size_t i = 0; i < tokens * HIDDEN; i++) d.ffn_outputs[i] += d.ffn_inputs[i];
        pt_decoder_add_ffn(&d, &m->norms, tokens);
        for (size_t t = 0; t < tokens; t++)
            pt_decoder_logits(&d, &m->head, &m->norms.ffn_input, extras ? 9 : 0, t, 1, logits[position + t]);
    }
    pt_attention_destroy(attention);
    free(kv_cache), free(d.residual), free(d.normed), free(d.ffn_inputs), free(d.ffn_outputs);
    free(d.block_output), free(d.scratch);
}

/* With extras: three matrices of their own, biases, norms of the heads and of the outputs, LayerNorm,
 * a window whose cache wraps, sinks, an output gate, a shared expert and a cap on the logits. */
static void check_decoder(pt_cpu *cpu, pt_type type, bool extras) {
    float *weights = random_floats(HIDDEN), *inputs = random_floats(CONTEXT * HIDDEN);
    float *vectors[] = {random_floats(HEADS * HEAD_DIM), random_floats(KV_HEADS * HEAD_DIM), random_floats(HEAD_DIM)};
    const pt_norm norm = {weights, extras ? weights : NULL};
    const pt_matrix inward = random_matrix(type, SHARED_NEURONS, HIDDEN);
    model m = {
        .attention = {.norm = norm, .out = {random_matrix(type, HIDDEN, HEADS * HEAD_DIM), norm.bias}},
        .norms = {norm, norm.bias, norm.bias, norm.bias, norm.bias, 0.9f},
        .shared = {norm, inward, inward, random_matrix(type, HIDDEN, SHARED_NEURONS), PT_SILU, weights},
        .head = random_matrix(type, VOCAB, HIDDEN)};
    if (!extras) m.attention.qkv[0].matrix = random_matrix(type, QKV_ROWS, HIDDEN);
    for (size_t i = 0; i < 3 && extras; i++) {
        const pt_matrix matrix = random_matrix(i == 2 ? PT_Q8_0 : type, (i ? KV_HEADS : HEADS) * HEAD_DIM, HIDDEN);
        m.attention.qkv[i] = (pt_projection){matrix, vectors[i > 0]};
        m.attention.query_norm = m.attention.key_norm = m.attention.sinks = vectors[2];
        m.attention.output_gate = m.attention.qkv[0];
    }
    float decoded[CONTEXT][16], prefilled[CONTEXT][16];
    run(cpu, &m, inputs, 1, extras, decoded);
    run(cpu, &m, inputs, 23, extras, prefilled);
    for (size_t t = 0; t < CONTEXT; t++)
        for (size_t v = 0; v < VOCAB; v++) CHECK(decoded[t][v] == prefilled[t][v] && decoded[t][v] != 0);
    for (size_t i = 0; i < 3; i++) free(vectors[i]), free((void *)m.attention.qkv[i].matrix.data);
    free(weights), free(inputs), free((void *)m.head.data), free((void *)m.attention.out.matrix.data);
    free((void *)inward.data), free((void *)m.shared.down.data);
}

void test_decoder(size_t isa) {
    pt_cpu *cpu = pt_cpu_create(2, isa);
    for (pt_type type = PT_F16; type <= PT_Q4_0; type++) {
        check_decoder(cpu, type, false);
        check_decoder(cpu, type, true);
    }
    pt_cpu_destroy(cpu);
}
