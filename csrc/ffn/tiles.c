/* Tile records: some neurons' gate panels, their up panels, then their columns of down. */
#include <math.h>
#include <string.h>

#include "ffn/ffn.h"

/* Tokens taken through a tile at once. */
#define BATCH 32
#define VALUES (BATCH * PT_GROUP)

typedef struct {
    size_t count;
    size_t tokens[BATCH];
    float scales[BATCH];
} users;

/* values[user] = the tile's gate, or its up, by that user's input. */
static void project(const pt_ffn *ffn, const pt_ffn_record *tile, bool is_gate, const users *who,
                    float *values) {
    const pt_type type = is_gate ? ffn->shape.gate_type : ffn->shape.type;
    const size_t hidden = ffn->shape.hidden;
    const void *inputs[BATCH];
    float *outputs[BATCH];
    for (size_t i = 0; i < who->count; i++) {
        inputs[i] = (is_gate ? pt_ffn_gate_input : pt_ffn_input)(ffn, who->tokens[i]);
        outputs[i] = values + i * ffn->shape.record_neurons;
    }
    ffn->kernels->product(type, tile->data + (is_gate ? 0 : ffn->gate_bytes), pt_panel_bytes(type, hidden),
                          ffn->shape.record_neurons / PT_PANEL, hidden, inputs, who->count, outputs, 0);
}

static void drop_below(const float *floors, float scale, size_t count, float *values) {
    for (size_t n = 0; n < count; n++) values[n] = fabsf(values[n] * scale) > floors[n] ? values[n] : 0;
}

/* Turns one token's gates into the factors of down's columns. */
static void combine(const pt_ffn *ffn, size_t neuron, size_t token, float scale, float *values, float *ups) {
    const pt_task *task = ffn->task;
    const size_t width = ffn->shape.record_neurons, at = token * ffn->neurons + neuron;
    if (task->biases)
        for (size_t n = 0; n < width; n++) values[n] += task->biases[neuron + n];
    pt_activate_gate(ffn->kernels, ffn->shape.activation, values, width);
    if (task->mask || task->threshold > 0)
        for (size_t n = 0; n < width; n++)
            if (fabsf(values[n]) <= task->threshold || (task->mask && !task->mask[at + n])) values[n] = 0;
    if (task->floors) drop_below(task->floors + neuron, scale, width, values);
    if (ffn->shape.gated) {
        if (task->up_biases)
            for (size_t n = 0; n < width; n++) ups[n] += task->up_biases[neuron + n];
        pt_activate_up(ffn->kernels, ffn->shape.activation, ups, width);
        for (size_t n = 0; n < width; n++) values[n] *= ups[n];
    }
    if (task->floors) drop_below(task->floors + ffn->neurons + neuron, scale, width, values);
    if (task->activations) memcpy(task->activations + at, values, width * sizeof *values);
    for (size_t n = 0; n < width; n++) values[n] *= scale;
}

static void compute_tile(const pt_ffn *ffn, const pt_ffn_record *tile, const users *who,
                         double *sums) {
    const pt_ffn_shape *shape = &ffn->shape;
    const size_t width = shape->record_neurons;
    float values[VALUES];
    union { float floats[VALUES]; pt_block blocks[VALUES / PT_BLOCK]; } second; /* ups, then down's inputs */
    project(ffn, tile, shape->gated, who, values);
    if (shape->gated) project(ffn, tile, false, who, second.floats);
    for (size_t i = 0; i < who->count; i++)
        combine(ffn, tile->neuron, who->tokens[i], who->scales[i], values + i * width, second.floats + i * width);

    const void *inputs[BATCH];
    double *outputs[BATCH];
    for (size_t i = 0; i < who->count; i++) {
        void *input = pt_is_float(shape->down_type) ? (void *)(second.floats + i * width)
                                                    : (void *)(second.blocks + i * width / PT_BLOCK);
        ffn->kernels->prepare(shape->down_type, values + i * width, width, input);
        inputs[i] = input;
        outputs[i] = sums + who->tokens[i] * ffn->sum_stride;
    }
    ffn->kernels->accumulate(shape->down_type, tile->data + ffn->gate_bytes + ffn->part_bytes,
                             (shape->hidden + PT_PANEL - 1) / PT_PANEL, width, inputs, who->count, outputs);
}

void pt_ffn_tiles(void *context, size_t begin, size_t end, size_t worker) {
    const pt_ffn *ffn = context;
    ffn->workers[worker].used = true;
    for (const pt_ffn_record *tile = ffn->records + begin; tile < ffn->records + end; tile++) {
        for (size_t t = 0; t < ffn->tokens;) {
            users who;
            for (who.count = 0; t < ffn->tokens && who.count < BATCH; t++) {
                who.tokens[who.count] = t;
                who.scales[who.count] = pt_ffn_scale(ffn, t, tile->neuron);
                if (who.scales[who.count] != 0 && pt_ffn_kept(ffn, t, tile->neuron, ffn->shape.record_neurons))
                    who.count++;
            }
            if (who.count) compute_tile(ffn, tile, &who, ffn->workers[worker].sums);
        }
    }
}
