/* The decoder, on sizes that fit no block. Python checks its values. */
#include "check.h"

enum { HIDDEN = 44, HEADS = 6, KV_HEADS = 2, HEAD_DIM = 10, CONTEXT = 21, QKV_ROWS = 64 + 2 * 24, VOCAB = 13 };

/* Fills the whole context, `step` tokens at a time. */
static void run(pt_cpu *cpu, pt_layer layer, const pt_matrix *head, const float *inputs, size_t step,
                bool extras, float logits[CONTEXT][16]) {
    static const float frequencies[HEAD_DIM / 2] = {1, 0.3f, 0.1f, 0.03f, 0.01f};
    const size_t values = step * HIDDEN;
    const pt_decoder_config config = {
        HIDDEN, HEADS, KV_HEADS, HEAD_DIM, CONTEXT, step, 1e-5f, 2, 0.5f, extras, extras, frequencies,
        random_floats(values), random_floats(values), random_floats(values), calloc(values, sizeof(double))};
    layer.kv_cache = calloc(1, pt_decoder_kv_bytes(&config));
    pt_decoder *decoder = pt_decoder_create(cpu, &config);
    for (size_t position = 0; position < CONTEXT; position += step) {
        const size_t tokens = pt_min(step, CONTEXT - position);
        memcpy(config.state, inputs + position * HIDDEN, tokens * HIDDEN * sizeof(float));
        pt_decoder_attend(decoder, &layer, position, tokens);
        for (size_t i = 0; i < tokens * HIDDEN; i++) config.ffn_outputs[i] += config.ffn_inputs[i];
        pt_decoder_merge(decoder, tokens);
        for (size_t t = 0; t < tokens; t++) pt_decoder_logits(decoder, head, &layer.ffn_norm, t, logits[position + t]);
    }
    pt_decoder_destroy(decoder);
    free(layer.kv_cache), free(config.state), free(config.normed), free(config.ffn_inputs), free(config.ffn_outputs);
}

/* With extras: three matrices of their own, biases, norms of the heads, and LayerNorm. */
static void check_decoder(pt_cpu *cpu, pt_type type, bool extras) {
    float *weights = random_floats(HIDDEN), *inputs = random_floats(CONTEXT * HIDDEN);
    float *vectors[] = {random_floats(HEADS * HEAD_DIM), random_floats(KV_HEADS * HEAD_DIM), random_floats(HEAD_DIM)};
    const pt_matrix head = random_matrix(type, VOCAB, HIDDEN);
    const pt_norm norm = {weights, extras ? weights : NULL};
    pt_layer layer = {.attention_norm = norm, .ffn_norm = norm};
    layer.out = (pt_projection){random_matrix(type, HIDDEN, HEADS * HEAD_DIM), norm.bias, NULL};
    if (!extras) layer.qkv[0].matrix = random_matrix(type, QKV_ROWS, HIDDEN);
    for (size_t i = 0; i < 3 && extras; i++) {
        const pt_matrix matrix = random_matrix(i == 2 ? PT_Q8_0 : type, (i ? KV_HEADS : HEADS) * HEAD_DIM, HIDDEN);
        layer.qkv[i] = (pt_projection){matrix, vectors[i > 0], i < 2 ? vectors[2] : NULL};
    }
    float decoded[CONTEXT][16], prefilled[CONTEXT][16];
    run(cpu, layer, &head, inputs, 1, extras, decoded);
    run(cpu, layer, &head, inputs, 9, extras, prefilled);
    for (size_t t = 0; t < CONTEXT; t++)
        for (size_t v = 0; v < VOCAB; v++) CHECK(decoded[t][v] == prefilled[t][v] && decoded[t][v] != 0);
    for (size_t i = 0; i < 3; i++) free(vectors[i]), free((void *)layer.qkv[i].matrix.data);
    free(weights), free(inputs), free((void *)head.data), free((void *)layer.out.matrix.data);
}

void test_decoder(size_t isa) {
    pt_cpu *cpu = pt_cpu_create(2, isa);
    for (pt_type type = PT_F16; type <= PT_Q4_0; type++) {
        check_decoder(cpu, type, false);
        check_decoder(cpu, type, true);
    }
    pt_cpu_destroy(cpu);
}
