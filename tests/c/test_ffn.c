/* Cluster compute on both kinds of record, against plain loops in double. */
#include "check.h"

enum { HIDDEN = 301, EXPERTS = 2, WIDTH = 96, NEURONS = EXPERTS * WIDTH };

typedef struct {
    pt_ffn_shape shape;
    size_t step, part_bytes, record_bytes;
    uint8_t *records;
} layer;

static layer random_layer(pt_ffn_shape shape) {
    const bool tile = shape.record == PT_TILE;
    layer l = {.shape = shape, .step = tile ? 32 : 1};
    l.part_bytes = tile ? 4 * pt_panel_bytes(shape.type, HIDDEN) : pt_row_bytes(shape.type, HIDDEN);
    const size_t down = tile ? (HIDDEN + 7) / 8 * pt_block_bytes(shape.type) : l.part_bytes;
    l.record_bytes = (1 + shape.gated) * l.part_bytes + down;
    l.records = random_weights(shape.type, NEURONS / l.step * l.record_bytes);
    return l;
}

static double weight(const layer *l, size_t neuron, size_t part, size_t index) {
    const uint8_t *data = l->records + neuron / l->step * l->record_bytes + part * l->part_bytes;
    if (l->shape.record == PT_NEURON) return row_weight(l->shape.type, data, index);
    return part <= l->shape.gated ? panel_weight(l->shape.type, data, HIDDEN, neuron % 32, index)
                                  : panel_weight(l->shape.type, data, 32, index, neuron % 32);
}

static void expect(const layer *l, const pt_task *task, size_t token, double *out) {
    for (size_t n = 0; n < NEURONS; n++) {
        if (task->mask && !task->mask[token * NEURONS + n]) continue;
        double dots[2] = {0, !l->shape.gated};
        for (size_t part = 0; part <= l->shape.gated; part++)
            for (size_t i = 0; i < HIDDEN; i++) dots[part] += weight(l, n, part, i) * task->inputs[token * HIDDEN + i];
        const double a = l->shape.activation == PT_RELU ? fmax(dots[0], 0) : dots[0] / (1 + exp(-dots[0]));
        const double scaled = a * dots[1] * task->scales[token * EXPERTS + n / WIDTH];
        for (size_t i = 0; i < HIDDEN; i++) out[i] += scaled * weight(l, n, 1 + l->shape.gated, i);
    }
}

static void check_layer(pt_cpu *cpu, pt_ffn_shape shape, size_t tokens, bool masked) {
    layer l = random_layer(shape);
    bool *mask = malloc(tokens * NEURONS);
    for (size_t i = 0; i < tokens * NEURONS; i++) mask[i] = random_below(3);
    float *inputs = random_floats(tokens * HIDDEN), *scales = random_floats(tokens * EXPERTS);
    float *activations = random_floats(tokens * NEURONS);
    double *found = calloc(tokens * HIDDEN, sizeof *found);
    scales[0] = 0;
    const pt_buffer buffer = {l.records, NEURONS / l.step * l.record_bytes};
    const pt_task task = {inputs, scales, masked ? mask : NULL, 0, activations, found, &buffer, 1};

    pt_ffn *ffn = pt_ffn_create(cpu, &shape, tokens);
    for (size_t first = 0, count; first < NEURONS; first += count) {
        count = pt_min(l.step * (1 + random_below(64 / l.step)), WIDTH - first % WIDTH);
        const pt_cluster cluster = {0, (int64_t)(first / l.step * l.record_bytes), (int64_t)first, (int64_t)count};
        CHECK(pt_ffn_compute(ffn, &task, tokens, &cluster, 1) == PT_OK);
    }
    CHECK(pt_ffn_compute(ffn, &task, tokens, &(pt_cluster){0, (int64_t)buffer.bytes, 0, 32}, 1) == PT_BAD_CLUSTER);
    pt_ffn_collect(ffn);
    pt_ffn_destroy(ffn);

    for (size_t t = 0; t < tokens; t++) {
        double expected[HIDDEN] = {0};
        expect(&l, &task, t, expected);
        CHECK(is_close(shape.type, found + t * HIDDEN, expected, HIDDEN));
    }
    free(l.records), free(mask), free(inputs), free(scales), free(activations), free(found);
}

void test_ffn(size_t isa) {
    pt_cpu *cpu = pt_cpu_create(3, isa);
    for (pt_type type = PT_F16; type <= PT_Q4_0; type++) {
        for (pt_record record = PT_TILE; record <= PT_NEURON; record++) {
            check_layer(cpu, (pt_ffn_shape){type, record, PT_SILU, true, HIDDEN, EXPERTS, WIDTH}, 1, false);
            check_layer(cpu, (pt_ffn_shape){type, record, PT_RELU, true, HIDDEN, EXPERTS, WIDTH}, 7, true);
            check_layer(cpu, (pt_ffn_shape){type, record, PT_RELU, false, HIDDEN, EXPERTS, WIDTH}, 2, false);
        }
    }
    pt_cpu_destroy(cpu);
}
