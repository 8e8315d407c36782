/* Attention over several spans, against a plain softmax in double. */
#include "check.h"
#include "mixers/attend.h"

enum { HEADS = 3, HEAD_DIM = 40, PADDED = 64, WIDTH = HEADS * HEAD_DIM, TOKENS = 29 };

typedef struct {
    pt_attention_shape shape;
    pt_attending attending;
    float *keys, *values; /* [positions, PADDED], of the one KV head */
} text;

/* Each value is a whole number of 128ths, with the largest in each 32, so both types hold it exactly. */
static float *exact_floats(size_t positions) {
    float *values = calloc(positions * PADDED, sizeof *values);
    for (size_t i = 0; i < positions * PADDED; i++)
        if (i % PADDED < HEAD_DIM) values[i] = (i % PT_BLOCK ? (float)random_below(255) - 127 : 127) / 128;
    return values;
}

static void check_query(const text *t, size_t token, size_t position, size_t head) {
    const float *query = t->attending.queries + token * WIDTH + head * HEAD_DIM;
    double total = t->attending.sinks ? exp(t->attending.sinks[head]) : 0, expected[HEAD_DIM] = {0}, found[HEAD_DIM];
    for (size_t p = position + 1 - pt_min(position + 1, t->shape.window); p <= position; p++) {
        double score = 0;
        for (size_t i = 0; i < HEAD_DIM; i++) score += (double)query[i] * t->keys[p * PADDED + i];
        const double weight = exp(score);
        total += weight;
        for (size_t i = 0; i < HEAD_DIM; i++) expected[i] += weight * t->values[p * PADDED + i];
    }
    for (size_t i = 0; i < HEAD_DIM; i++) {
        expected[i] /= total;
        found[i] = t->attending.attended[token * WIDTH + head * HEAD_DIM + i];
    }
    CHECK(is_close(found, expected, HEAD_DIM));
}

/* The text's last tokens attend together, and then one by one. */
static void check_text(pt_cpu *cpu, pt_type type, size_t length, size_t window, size_t tokens) {
    text t = {.keys = exact_floats(length), .values = exact_floats(length)};
    t.shape = (pt_attention_shape){.heads = HEADS, .kv_heads = 1, .head_dim = HEAD_DIM, .window = window, .kv_type = type,
                                   .slots = pt_round_up(pt_min(length, window + 32), PT_KV_BLOCK)};
    pt_arena arena = {0};
    pt_attend_lay_out(&arena, &t.shape, pt_cpu_threads(cpu));
    arena = (pt_arena){.base = malloc(arena.used)};
    float *queries = random_floats(tokens * WIDTH), *sinks = random_floats(HEADS);
    float together[TOKENS * WIDTH], alone[TOKENS * WIDTH];
    pt_kv_cache cache = pt_kv_cache_of(&t.shape, NULL);
    cache.data = calloc(1, pt_kv_bytes(&cache));
    t.attending = (pt_attending){cpu, &t.shape, pt_attend_lay_out(&arena, &t.shape, pt_cpu_threads(cpu)), cache,
                                 window < length ? sinks : NULL, queries, WIDTH, together};
    for (size_t p = 0; p < length; p++) pt_kv_write(pt_cpu_kernels(cpu), &cache, 0, p, t.keys + p * PADDED, t.values + p * PADDED);

    const size_t first = length - tokens;
    pt_attend(&t.attending, 0, first, tokens);
    for (size_t i = 0; i < tokens * HEADS; i += 2) check_query(&t, i / HEADS, first + i / HEADS, i % HEADS);
    t.attending.attended = alone;
    for (size_t token = 0; token < tokens; token++) pt_attend(&t.attending, token, first + token, 1);
    for (size_t i = 0; i < tokens * WIDTH; i++) CHECK(alone[i] == together[i]);
    free(t.keys), free(t.values), free(arena.base), free(queries), free(sinks), free(cache.data);
}

void test_attention(size_t isa) {
    pt_cpu *cpu = pt_cpu_create(3, isa);
    for (pt_type type = PT_F16; type <= PT_Q8_0; type++) {
        check_text(cpu, type, TOKENS, TOKENS, TOKENS);
        check_text(cpu, type, 2 * PT_KV_SPAN + 9, 1000, TOKENS); /* the tokens lie across the end of a span */
        check_text(cpu, type, 3 * PT_KV_SPAN + 20, 270, TOKENS); /* in a ring, whose last span is short */
        check_text(cpu, type, PT_KV_SPAN + 20, 5, TOKENS);       /* some see nothing of a span that others do */
        check_text(cpu, type, 17 * PT_KV_SPAN + 1, 10000, 2);    /* more spans than one round takes */
    }
    pt_cpu_destroy(cpu);
}
