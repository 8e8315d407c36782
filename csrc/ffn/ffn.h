/* State shared by cluster compute and its two kinds of record. */
#ifndef PT_FFN_H
#define PT_FFN_H

#include "ffn/activation.h"
#include "kernels/matrix.h"
#include "os.h"

/* For more tokens than this, tiles are computed in waves. */
#define PT_FFN_FEW_TOKENS 16
/* Tokens taken through a tile at once. */
#define PT_FFN_USERS PT_DOWN_TOKENS

typedef struct {
    const uint8_t *data;
    size_t neuron; /* its first */
} pt_ffn_record;

/* What one thread writes to. */
typedef struct {
    _Alignas(64) bool used;
    double *sums;     /* [tokens, sum_stride] */
    uint8_t *factors; /* [tokens], for one tile */
} pt_ffn_worker;

typedef struct {
    size_t count;
    uint32_t tokens[PT_FFN_USERS];
    float scales[PT_FFN_USERS];
} pt_ffn_users;

/* See waves.c. */
typedef struct pt_ffn_run pt_ffn_run;
typedef struct {
    pt_ffn_run *runs;
    size_t count, tiles;
    uint8_t *factors;
    size_t room, used; /* bytes of those */
} pt_ffn_wave;

struct pt_ffn {
    pt_cpu *cpu;
    const pt_kernels *kernels;
    pt_ffn_shape shape;
    size_t mapped_bytes;
    size_t neurons;    /* in a layer */
    size_t gate_bytes; /* of a record's gate; 0 if it has none */
    size_t part_bytes; /* of its up, and of each row of a neuron record */
    size_t sum_stride, input_bytes;
    uint8_t *inputs;      /* [max_tokens, input_bytes], prepared for up */
    uint8_t *gate_inputs; /* the same array, unless the gate has another type */
    pt_ffn_worker *workers;
    pt_ffn_wave wave;

    const pt_task *task; /* NULL when there is nothing to collect */
    size_t tokens;
    pt_ffn_record *records; /* [records in a layer]: those that the batch needs */
    size_t record_count;
};

static inline const void *pt_ffn_input(const pt_ffn *ffn, size_t token) {
    return ffn->inputs + token * ffn->input_bytes;
}

static inline const void *pt_ffn_gate_input(const pt_ffn *ffn, size_t token) {
    return ffn->gate_inputs + token * ffn->input_bytes;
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

/* A token's *factors* are what a tile's columns of down are multiplied by, prepared for that. */
static inline size_t pt_ffn_factor_bytes(const pt_ffn_shape *shape) {
    return pt_prepared_bytes(shape->down_type, shape->record_neurons);
}

/* Lists up to `most` tokens that need a tile, from `token` on. Returns the token to go on from. */
size_t pt_ffn_find_users(const pt_ffn *ffn, const pt_ffn_record *tile, size_t token, size_t most, pt_ffn_users *who);
/* Computes the tile's gate and up. factors: [users] */
void pt_ffn_activate_tile(const pt_ffn *ffn, const pt_ffn_record *tile, const pt_ffn_users *who, uint8_t *factors);

void pt_ffn_lay_out_wave(pt_arena *arena, pt_ffn *ffn, size_t max_tokens);
/* Adds all of ffn->records to the task's outputs. */
void pt_ffn_waves(pt_ffn *ffn);

/* Jobs over ffn->records: an item is one tile, or a run of neurons. */
pt_job pt_ffn_tiles, pt_ffn_neurons;
size_t pt_ffn_neuron_items(const pt_ffn *ffn);

#endif
