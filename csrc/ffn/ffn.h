/* State shared by cluster compute and its two kinds of record. */
#ifndef PT_FFN_H
#define PT_FFN_H

#include "ffn/activation.h"
#include "kernels/matrix.h"

typedef struct {
    const uint8_t *data;
    size_t neuron; /* its first */
} pt_ffn_record;

/* What one thread writes to. */
typedef struct {
    _Alignas(64) bool used;
    double *sums; /* [max_tokens, sum_stride] */
} pt_ffn_worker;

struct pt_ffn {
    pt_cpu *cpu;
    const pt_kernels *kernels;
    pt_ffn_shape shape;
    size_t mapped_bytes;
    size_t neurons;    /* in a layer */
    size_t gate_bytes; /* of a record's gate; 0 if it has none */
    size_t part_bytes; /* of its up, and of each row of a neuron record */
    size_t sum_stride;
    uint8_t *inputs;      /* [max_tokens, pt_input_bytes(hidden)], prepared for up */
    uint8_t *gate_inputs; /* the same array, unless the gate has another type */
    pt_ffn_worker *workers;

    const pt_task *task; /* NULL when there is nothing to collect */
    size_t tokens;
    pt_ffn_record *records; /* [records in a layer]: those that the batch needs */
    size_t record_count;
};

static inline const void *pt_ffn_input(const pt_ffn *ffn, size_t token) {
    return ffn->inputs + token * pt_input_bytes(ffn->shape.hidden);
}

static inline const void *pt_ffn_gate_input(const pt_ffn *ffn, size_t token) {
    return ffn->gate_inputs + token * pt_input_bytes(ffn->shape.hidden);
}

static inline float pt_ffn_scale(const pt_ffn *ffn, size_t token, size_t neuron) {
    return ffn->task->scales[token * ffn->shape.experts + neuron / ffn->shape.expert_neurons];
}

/* Whether the mask keeps any of `count` neurons for this token. */
static inline bool pt_ffn_kept(const pt_ffn *ffn, size_t token, size_t neuron, size_t count) {
    if (!ffn->task->mask) return true;
    for (size_t i = 0; i < count; i++)
        if (ffn->task->mask[token * ffn->neurons + neuron + i]) return true;
    return false;
}

/* Jobs over ffn->records: an item is one tile, or a run of neurons. */
pt_job pt_ffn_tiles, pt_ffn_neurons;
size_t pt_ffn_neuron_items(const pt_ffn *ffn);

#endif
