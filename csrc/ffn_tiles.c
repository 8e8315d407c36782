/* Tile records: 32 neurons' gate panels, their up panels, then their 32 columns of down. */
#include <math.h>
#include <string.h>

#include "ffn.h"

/* Tokens taken through a tile at once. */
#define BATCH 32

typedef struct {
    size_t count;
    size_t tokens[BATCH];
    float scales[BATCH];
} users;

/* values[i] = one part of the tile (0 or 1) by each user's input. */
static void project(const pt_ffn *ffn, const pt_ffn_record *tile, size_t part, const users *who,
                    float values[][PT_BLOCK]) {
    const size_t panels = PT_BLOCK / PT_PANEL;
    const void *inputs[BATCH];
    float *outputs[BATCH];
    for (size_t i = 0; i < who->count; i++) {
        inputs[i] = pt_ffn_input(ffn, who->tokens[i]);
        outputs[i] = values[i];
    }
    ffn->kernels->product(ffn->shape.type, tile->data + part * ffn->part_bytes,
                          ffn->part_bytes / panels, panels, ffn->shape.hidden, inputs, who->count,
                          outputs, 0);
}

static void compute_tile(const pt_ffn *ffn, const pt_ffn_record *tile, const users *who,
                         double *sums) {
    const pt_ffn_shape *shape = &ffn->shape;
    const pt_task *task = ffn->task;
    float values[BATCH][PT_BLOCK], ups[BATCH][PT_BLOCK];
    project(ffn, tile, 0, who, values);
    if (shape->gated) project(ffn, tile, 1, who, ups);

    union { pt_block block; float floats[PT_BLOCK]; } prepared[BATCH];
    const void *inputs[BATCH];
    double *outputs[BATCH];
    for (size_t i = 0; i < who->count; i++) {
        float *value = values[i];
        const size_t at = who->tokens[i] * ffn->neurons + tile->neuron;
        ffn->kernels->activate(shape->activation, value, PT_BLOCK);
        if (task->mask || task->threshold > 0)
            for (size_t n = 0; n < PT_BLOCK; n++)
                if (fabsf(value[n]) <= task->threshold || (task->mask && !task->mask[at + n]))
                    value[n] = 0;
        if (shape->gated)
            for (size_t n = 0; n < PT_BLOCK; n++) value[n] *= ups[i][n];
        if (task->activations) memcpy(task->activations + at, value, sizeof values[i]);
        for (size_t n = 0; n < PT_BLOCK; n++) value[n] *= who->scales[i];
        ffn->kernels->prepare(shape->type, value, PT_BLOCK, &prepared[i]);
        inputs[i] = &prepared[i];
        outputs[i] = sums + who->tokens[i] * ffn->sum_stride;
    }
    ffn->kernels->accumulate(shape->type, tile->data + (shape->gated ? 2 : 1) * ffn->part_bytes,
                             (shape->hidden + PT_PANEL - 1) / PT_PANEL, inputs, who->count, outputs);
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
                if (who.scales[who.count] != 0 && pt_ffn_kept(ffn, t, tile->neuron, PT_BLOCK))
                    who.count++;
            }
            if (who.count) compute_tile(ffn, tile, &who, ffn->workers[worker].sums);
        }
    }
}
