/* The decoder and the picker, on sizes that fit no block. Python checks their values. */
#include "check.h"

enum { HIDDEN = 44, HEADS = 6, KV_HEADS = 2, HEAD_DIM = 10, CONTEXT = 21, QKV_ROWS = 64 + 2 * 24, VOCAB = 13 };

static pt_matrix random_matrix(pt_type type, size_t rows, size_t cols) {
    return (pt_matrix){random_weights(type, (rows + 7) / 8 * pt_panel_bytes(type, cols)), type, rows, cols};
}

/* Fills the whole context, `step` tokens at a time. */
static void run(pt_cpu *cpu, pt_layer layer, const pt_matrix *head, const float *inputs, size_t step,
                float logits[CONTEXT][16]) {
    static const float frequencies[HEAD_DIM / 2] = {1, 0.3f, 0.1f, 0.03f, 0.01f};
    const size_t values = step * HIDDEN;
    const pt_decoder_config config = {
        HIDDEN, HEADS, KV_HEADS, HEAD_DIM, CONTEXT, step, 1e-5f, 2, 0.5f, frequencies,
        random_floats(values), random_floats(values), random_floats(values), calloc(values, sizeof(double))};
    layer.kv_cache = calloc(1, pt_decoder_kv_bytes(&config));
    pt_decoder *decoder = pt_decoder_create(cpu, &config);
    for (size_t position = 0; position < CONTEXT; position += step) {
        const size_t tokens = pt_min(step, CONTEXT - position);
        memcpy(config.state, inputs + position * HIDDEN, tokens * HIDDEN * sizeof(float));
        pt_decoder_attend(decoder, &layer, position, tokens);
        for (size_t i = 0; i < tokens * HIDDEN; i++) config.ffn_outputs[i] += config.ffn_inputs[i];
        pt_decoder_merge(decoder, tokens);
        for (size_t t = 0; t < tokens; t++) pt_decoder_logits(decoder, head, layer.ffn_norm, t, logits[position + t]);
    }
    pt_decoder_destroy(decoder);
    free(layer.kv_cache), free(config.state), free(config.normed), free(config.ffn_inputs), free(config.ffn_outputs);
}

void test_decoder(size_t isa) {
    pt_cpu *cpu = pt_cpu_create(2, isa);
    for (pt_type type = PT_F16; type <= PT_Q4_0; type++) {
        float *norm = random_floats(HIDDEN), *inputs = random_floats(CONTEXT * HIDDEN);
        const pt_matrix head = random_matrix(type, VOCAB, HIDDEN);
        const pt_layer layer = {random_matrix(type, QKV_ROWS, HIDDEN), random_matrix(type, HIDDEN, HEADS * HEAD_DIM),
                                norm, norm, NULL};
        float decoded[CONTEXT][16], prefilled[CONTEXT][16];
        run(cpu, layer, &head, inputs, 1, decoded);
        run(cpu, layer, &head, inputs, 9, prefilled);
        for (size_t t = 0; t < CONTEXT; t++)
            for (size_t v = 0; v < VOCAB; v++) CHECK(decoded[t][v] == prefilled[t][v] && decoded[t][v] != 0);
        free(norm), free(inputs), free((void *)head.data), free((void *)layer.qkv.data), free((void *)layer.out.data);
    }
    pt_cpu_destroy(cpu);
}

void test_picker(size_t isa) {
    enum { UNITS = 37 };
    pt_cpu *cpu = pt_cpu_create(2, isa);
    const pt_matrix matrix = random_matrix(PT_F16, UNITS, HIDDEN);
    float *x = random_floats(HIDDEN), *norm = random_floats(HIDDEN), scores[UNITS];
    double exact[UNITS] = {0};
    for (size_t u = 0; u < UNITS; u++)
        for (size_t c = 0; c < HIDDEN; c++) exact[u] += panel_weight(PT_F16, matrix.data, HIDDEN, u, c) * x[c] * norm[c];

    int32_t ids[UNITS];
    bool mask[UNITS];
    pt_units units = {ids, 0, 1};
    void *scratch = malloc(pt_pick_bytes(UNITS, HIDDEN, 1));
    for (size_t top_k = 0; top_k <= 5; top_k += 5) {
        pt_pick(cpu, &(pt_picker){top_k, true, x, scores, mask, &units, scratch}, &matrix, norm, 1);
        size_t kept = 0;
        for (size_t u = 0; u < UNITS; u++) {
            size_t better = 0;
            for (size_t other = 0; other < UNITS; other++) better += exact[other] > exact[u];
            CHECK(mask[u] == (top_k ? better < top_k : exact[u] > 0));
            CHECK(!mask[u] || ids[better] == (int32_t)u);
            kept += mask[u];
        }
        CHECK(units.count == kept);
    }
    free(scratch), free(x), free(norm), free((void *)matrix.data);
    pt_cpu_destroy(cpu);
}
