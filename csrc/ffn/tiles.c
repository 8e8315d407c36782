/* Tile records: some neurons' gate panels, their up panels, then their columns of down.
 *
 * For a few tokens, memory bounds the work, so a thread takes a tile from its first byte to its last. */
#include <math.h>
#include <string.h>

#include "ffn/ffn.h"

#define SLICE_VALUES (PT_FFN_USERS * PT_BLOCK)

/* values[user] = 32 rows of the tile's gate, or of its up, by that user's input. */
static void project(const pt_ffn *ffn, const pt_ffn_record *tile, size_t first, bool is_gate, const pt_ffn_users *who,
                    float *values) {
    const pt_type type = is_gate ? ffn->shape.gate_type : ffn->shape.type;
    const size_t hidden = ffn->shape.hidden, stride = pt_panel_bytes(type, hidden);
    const void *inputs[PT_FFN_USERS];
    float *outputs[PT_FFN_USERS];
    for (size_t i = 0; i < who->count; i++) {
        inputs[i] = (is_gate ? pt_ffn_gate_input : pt_ffn_input)(ffn, who->tokens[i]);
        outputs[i] = values + i * PT_BLOCK;
    }
    ffn->kernels->product(type, tile->data + (is_gate ? 0 : ffn->gate_bytes) + first / PT_PANEL * stride, stride,
                          PT_BLOCK / PT_PANEL, hidden, inputs, who->count, outputs, 0);
}

static void add_biases(const float *biases, size_t neuron, size_t users, float *restrict values) {
    for (size_t i = 0; biases && i < users; i++)
        for (size_t n = 0; n < PT_BLOCK; n++) values[i * PT_BLOCK + n] += biases[neuron + n];
}

static void drop_below(const float *floors, float scale, float *values) {
    for (size_t n = 0; n < PT_BLOCK; n++) values[n] = fabsf(values[n] * scale) > floors[n] ? values[n] : 0;
}

/* Turns one token's activated gates into the factors of down's columns. */
static void combine(const pt_ffn *ffn, size_t neuron, size_t token, float scale, float *restrict values,
                    const float *ups) {
    const pt_task *task = ffn->task;
    const size_t at = token * ffn->neurons + neuron;
    if (task->mask || task->threshold > 0)
        for (size_t n = 0; n < PT_BLOCK; n++)
            if (fabsf(values[n]) <= task->threshold || (task->mask && !task->mask[at + n])) values[n] = 0;
    if (task->floors) drop_below(task->floors + neuron, scale, values);
    if (ffn->shape.gated)
        for (size_t n = 0; n < PT_BLOCK; n++) values[n] *= ups[n];
    if (task->floors) drop_below(task->floors + ffn->neurons + neuron, scale, values);
    if (task->activations) memcpy(task->activations + at, values, PT_BLOCK * sizeof *values);
    for (size_t n = 0; n < PT_BLOCK; n++) values[n] *= scale;
}

void pt_ffn_activate_tile(const pt_ffn *ffn, const pt_ffn_record *tile, const pt_ffn_users *who, uint8_t *factors) {
    const pt_ffn_shape *shape = &ffn->shape;
    const size_t count = who->count * PT_BLOCK, bytes = pt_ffn_factor_bytes(shape);
    _Alignas(64) float values[SLICE_VALUES], ups[SLICE_VALUES];
    for (size_t first = 0; first < shape->record_neurons; first += PT_BLOCK) {
        const size_t neuron = tile->neuron + first;
        project(ffn, tile, first, shape->gated, who, values);
        add_biases(ffn->task->biases, neuron, who->count, values);
        pt_activate_gate(ffn->kernels, shape->activation, values, count);
        if (shape->gated) {
            project(ffn, tile, first, false, who, ups);
            add_biases(ffn->task->up_biases, neuron, who->count, ups);
            pt_activate_up(ffn->kernels, shape->activation, ups, count);
        }
        for (size_t i = 0; i < who->count; i++)
            combine(ffn, neuron, who->tokens[i], who->scales[i], values + i * PT_BLOCK, ups + i * PT_BLOCK);
        uint8_t *to = factors + pt_prepared_bytes(shape->down_type, first);
        for (size_t i = 0; i < who->count; i++)
            ffn->kernels->prepare(shape->down_type, values + i * PT_BLOCK, PT_BLOCK, to + i * bytes);
    }
}

size_t pt_ffn_find_users(const pt_ffn *ffn, const pt_ffn_record *tile, size_t token, size_t most, pt_ffn_users *who) {
    const float *scales = ffn->task->scales + tile->neuron / ffn->shape.expert_neurons;
    for (who->count = 0; token < ffn->tokens && who->count < most; token++) {
        const float scale = scales[token * ffn->shape.experts];
        who->tokens[who->count] = (uint32_t)token;
        who->scales[who->count] = scale;
        who->count += (scale != 0) & pt_ffn_kept(ffn, token, tile->neuron, ffn->shape.record_neurons);
    }
    return token;
}

void pt_ffn_tiles(void *context, size_t begin, size_t end, size_t worker) {
    const pt_ffn *ffn = context;
    const pt_ffn_shape *shape = &ffn->shape;
    ffn->workers[worker].used = true;
    uint8_t *factors = ffn->workers[worker].factors;
    for (const pt_ffn_record *tile = ffn->records + begin; tile < ffn->records + end; tile++) {
        pt_ffn_users who;
        const void *inputs[PT_FFN_FEW_TOKENS];
        double *sums[PT_FFN_FEW_TOKENS];
        pt_ffn_find_users(ffn, tile, 0, PT_FFN_FEW_TOKENS, &who);
        if (!who.count) continue;
        pt_ffn_activate_tile(ffn, tile, &who, factors);
        for (size_t i = 0; i < who.count; i++) {
            inputs[i] = factors + i * pt_ffn_factor_bytes(shape);
            sums[i] = ffn->workers[worker].sums + who.tokens[i] * ffn->sum_stride;
        }
        ffn->kernels->accumulate(shape->down_type, tile->data + ffn->gate_bytes + ffn->part_bytes,
                                 pt_padded(shape->hidden) / PT_PANEL, shape->record_neurons, inputs, who.count, sums);
    }
}
