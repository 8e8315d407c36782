/* Cluster compute on both kinds of record, against plain loops in double. */
#include "check.h"

enum { RAGGED = 301, EXPERTS = 2, WIDTH = 256, NEURONS = EXPERTS * WIDTH, FEW_TOKENS = 16 };

typedef struct {
    pt_ffn_shape shape;
    size_t step, starts[3], record_bytes; /* where the gate, up and down start */
    uint8_t *records;
} layer;

/* Real weights lie around 0. With random minima, a few means would decide the rounding error. */
static uint8_t *centred_weights(pt_type type, size_t bytes) {
    uint8_t *data = random_weights(type, bytes);
    for (size_t at = 0; at < bytes && (type == PT_Q4_K || type == PT_Q5_K); at += pt_block_bytes(type)) {
        uint8_t *halves = data + at, *small = halves + 32;
        const int doublings = type == PT_Q4_K ? 3 : 4; /* from the scale to the middle level */
        for (size_t i = 0; i < 16; i++) halves[16 + i] = (uint8_t)(halves[i] + (i % 2 ? doublings << 2 : 0));
        memcpy(small + 32, small, 32);
        for (size_t i = 64; i < 96; i++) small[i] = (uint8_t)((small[i] & 15) * 17);
    }
    return data;
}

static layer random_layer(pt_ffn_shape shape) {
    const bool tile = shape.record == PT_TILE;
    const size_t hidden = shape.hidden;
    layer l = {.shape = shape, .step = shape.record_neurons};
    const pt_type types[] = {shape.gate_type, shape.type, shape.down_type};
    size_t bytes[3];
    for (size_t part = !shape.gated; part < 3; part++) {
        bytes[part] = !tile      ? pt_row_bytes(shape.type, hidden)
                      : part < 2 ? l.step / 8 * pt_panel_bytes(types[part], hidden)
                                 : (hidden + 7) / 8 * pt_panel_bytes(types[part], l.step);
        l.starts[part] = l.record_bytes;
        l.record_bytes += bytes[part];
    }
    l.records = malloc(NEURONS / l.step * l.record_bytes);
    for (size_t r = 0; r < NEURONS / l.step; r++) {
        for (size_t part = !shape.gated; part < 3; part++) {
            uint8_t *weights = centred_weights(types[part], bytes[part]);
            memcpy(l.records + r * l.record_bytes + l.starts[part], weights, bytes[part]);
            free(weights);
        }
    }
    return l;
}

/* Part 0 is the gate, 1 is up, and 2 is down. */
static double weight(const layer *l, size_t neuron, size_t part, size_t index) {
    const uint8_t *data = l->records + neuron / l->step * l->record_bytes + l->starts[part];
    if (l->shape.record == PT_NEURON) return row_weight(l->shape.type, data, index);
    if (part == 2) return panel_weight(l->shape.down_type, data, l->step, index, neuron % l->step);
    return panel_weight(part ? l->shape.type : l->shape.gate_type, data, l->shape.hidden, neuron % l->step, index);
}

static double activated_gate(pt_activation activation, double x) {
    if (activation == PT_CLAMPED_SWIGLU) return fmin(x, 7) / (1 + exp(-1.702 * fmin(x, 7)));
    return activation == PT_SILU ? x / (1 + exp(-x)) : fmax(x, 0);
}

static double activated_up(pt_activation activation, double x) {
    if (activation == PT_CLAMPED_SWIGLU) return fmax(fmin(x, 7), -7) + 1;
    return activation == PT_DRELU ? fmax(x, 0) : x;
}

static void check_activations(const layer *l, const pt_task *task, size_t token) {
    const size_t hidden = l->shape.hidden;
    double inputs[2][RAGGED], found[NEURONS], expected[NEURONS] = {0};
    dequantised(l->shape.gate_type, task->inputs + token * hidden, hidden, inputs[0]);
    dequantised(l->shape.type, task->inputs + token * hidden, hidden, inputs[1]);
    for (size_t n = 0; n < NEURONS; n++) {
        found[n] = task->activations[token * NEURONS + n];
        const double scale = task->scales[token * EXPERTS + n / WIDTH];
        if (scale == 0 || (task->mask && !task->mask[token * NEURONS + n])) continue;
        double dots[2] = {task->biases ? task->biases[n] : 0, task->up_biases ? task->up_biases[n] : !l->shape.gated};
        for (size_t first = !l->shape.gated, part = first; part < 2; part++)
            for (size_t i = 0; i < hidden; i++) dots[part - first] += weight(l, n, part, i) * inputs[part][i];
        const double gate = activated_gate(l->shape.activation, dots[0]);
        const double value = gate * activated_up(l->shape.activation, dots[1]);
        if (task->floors && (fabs(scale * gate) <= task->floors[n] || fabs(scale * value) <= task->floors[NEURONS + n]))
            continue;
        expected[n] = value;
    }
    CHECK(is_close(found, expected, NEURONS));
}

/* It starts from the kernels' own activations, since a last bit of difference in one could round
 * it to another level. Only tiles round them. */
static void check_outputs(const layer *l, const pt_task *task, size_t token) {
    const size_t hidden = l->shape.hidden;
    float scaled[NEURONS];
    for (size_t n = 0; n < NEURONS; n++)
        scaled[n] = task->activations[token * NEURONS + n] * task->scales[token * EXPERTS + n / WIDTH];
    double factors[NEURONS], expected[RAGGED] = {0};
    dequantised(l->shape.record == PT_TILE ? l->shape.down_type : PT_F16, scaled, NEURONS, factors);
    for (size_t n = 0; n < NEURONS; n++)
        for (size_t i = 0; i < hidden; i++) expected[i] += factors[n] * weight(l, n, 2, i);
    CHECK(is_close(task->outputs + token * hidden, expected, hidden));
}

/* Each token alone, and with whole experts as clusters, gives the bits that it gave among many. */
static void check_one_by_one(pt_ffn *ffn, pt_task all, const pt_ffn_shape *shape, size_t tokens) {
    const pt_cluster experts[] = {{0, 0, 0, WIDTH}, {0, (int64_t)all.buffers->bytes / 2, WIDTH, WIDTH}};
    for (size_t t = 0; t < tokens; t += 5) {
        double outputs[RAGGED] = {0};
        pt_task one = all;
        one.inputs += t * shape->hidden, one.scales += t * EXPERTS, one.outputs = outputs, one.activations = NULL;
        if (one.mask) one.mask += t * NEURONS;
        CHECK(pt_ffn_compute(ffn, &one, 1, experts, EXPERTS) == PT_OK);
        pt_ffn_collect(ffn);
        for (size_t i = 0; i < shape->hidden; i++) CHECK(outputs[i] == all.outputs[t * shape->hidden + i]);
    }
}

static void check_layer(pt_cpu *cpu, pt_ffn_shape shape, size_t tokens, bool masked) {
    const size_t hidden = shape.hidden;
    layer l = random_layer(shape);
    bool *mask = malloc(tokens * NEURONS);
    for (size_t i = 0; i < tokens * NEURONS; i++) mask[i] = random_below(3);
    float *inputs = random_floats(tokens * hidden), *scales = random_floats(tokens * EXPERTS);
    float *activations = calloc(tokens * NEURONS, sizeof *activations);
    float *biases = random_floats(2 * NEURONS), *floors = random_floats(2 * NEURONS);
    const bool clamped = shape.activation == PT_CLAMPED_SWIGLU;
    for (size_t i = 0; clamped && i < 2 * NEURONS; i++) biases[i] *= 10; /* past the limit */
    /* Far from any value, so that rounding decides nothing. */
    for (size_t i = 0; i < 2 * NEURONS; i++) floors[i] = floors[i] > 0.5f ? 1e6f : 0;
    double *found = calloc(tokens * hidden, sizeof *found);
    scales[0] = 0, scales[1] = -0.7f; /* a random one may be 0 too, which would leave nothing to compare */
    const pt_buffer buffer = {l.records, NEURONS / l.step * l.record_bytes};
    const pt_task task = {.inputs = inputs, .scales = scales, .mask = masked ? mask : NULL,
                          .activations = activations, .outputs = found, .buffers = &buffer, .buffer_count = 1,
                          .biases = clamped || !shape.gated ? biases : NULL, .floors = masked ? floors : NULL,
                          .up_biases = clamped ? biases + NEURONS : NULL};

    pt_ffn *ffn = pt_ffn_create(cpu, &shape, tokens);
    for (size_t first = 0, count; first < NEURONS; first += count) {
        count = pt_min(l.step * (1 + random_below(1 + 64 / l.step)), WIDTH - first % WIDTH);
        const pt_cluster cluster = {0, (int64_t)(first / l.step * l.record_bytes), (int64_t)first, (int64_t)count};
        CHECK(pt_ffn_compute(ffn, &task, tokens, &cluster, 1) == PT_OK);
    }
    CHECK(pt_ffn_compute(ffn, &task, tokens, &(pt_cluster){0, (int64_t)buffer.bytes, 0, WIDTH}, 1) == PT_BAD_CLUSTER);
    pt_ffn_collect(ffn);
    if (tokens > FEW_TOKENS) check_one_by_one(ffn, task, &shape, tokens);
    pt_ffn_destroy(ffn);

    for (size_t t = 0; t < tokens; t += 1 + tokens / 6) {
        check_activations(&l, &task, t);
        check_outputs(&l, &task, t);
    }
    free(l.records), free(mask), free(inputs), free(scales), free(activations), free(found);
    free(biases), free(floors);
}

static void check_types(pt_cpu *cpu, pt_type gate, pt_type type, pt_type down, pt_record record) {
    const size_t step = record == PT_TILE ? pt_block_cols(down) : 1, hidden = pt_is_long(gate) || pt_is_long(type) ? 256 : RAGGED;
    check_layer(cpu, (pt_ffn_shape){gate, type, down, record, PT_SILU, true, hidden, EXPERTS, WIDTH, step}, 1, false);
    check_layer(cpu, (pt_ffn_shape){gate, type, down, record, PT_DRELU, true, hidden, EXPERTS, WIDTH, step}, 5, true);
    check_layer(cpu, (pt_ffn_shape){type, type, down, record, PT_RELU, false, hidden, EXPERTS, WIDTH, step}, 2, false);
    check_layer(cpu, (pt_ffn_shape){gate, type, down, record, PT_CLAMPED_SWIGLU, true, hidden, EXPERTS, WIDTH, step}, 1, false);
    if (record == PT_NEURON) return;
    const bool is_common = type == PT_Q4_0; /* it gets more tokens than one run of a wave holds */
    check_layer(cpu, (pt_ffn_shape){gate, type, down, record, PT_SILU, true, hidden, EXPERTS, WIDTH, step}, is_common ? 83 : 17, is_common);
}

void test_ffn(size_t isa) {
    pt_cpu *cpu = pt_cpu_create(3, isa);
    for (pt_type type = PT_F16; type <= PT_Q6_K; type++) {
        check_types(cpu, type, type, type, PT_TILE);
        if (!pt_is_long(type)) check_types(cpu, type, type, type, PT_NEURON);
    }
    check_types(cpu, PT_MXFP4, PT_MXFP4, PT_MXFP4, PT_TILE);
    check_types(cpu, PT_Q6_K, PT_Q4_K, PT_Q6_K, PT_TILE);
    check_types(cpu, PT_F16, PT_Q4_K, PT_Q8_0, PT_TILE);
    pt_cpu_destroy(cpu);
}
