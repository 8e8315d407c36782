/* Adds a block's output to the residual stream, and makes the next block's inputs. A group takes one
 * token, and each item keeps every GROUP-th of its HIDDEN values.
 *
 * The switches are CENTRED (LayerNorm), OUTPUT_NORMS, SEPARATE_NORMS and SHARED_GATE. */

#include "activation.h"
#include "choice.h"
#include "inputs.h"

#define PARTS ((HIDDEN + PART - 1) / PART)
#define OWN ((HIDDEN + GROUP - 1) / GROUP)
#define FOR_OWN(i, column) _Pragma("unroll") for (int i = 0, column = ITEM; i < OWN; i++, column += GROUP) if (column < HIDDEN)

typedef struct {
    float norm_eps, residual_scale;
} Residual;

/* `normed` gets the unit-RMS values, and `rows` those * weights + biases. Biases may be null. */
#define NEXT_PARAMETERS \
    Residual r, GLOBAL float *residual, GLOBAL float *normed, GLOBAL const float *weights, GLOBAL const float *biases, GLOBAL uchar *rows
#define NEXT r, residual, normed, weights, biases, rows

FUNCTION void normalise(Residual r, float *x, LOCAL float *scratch) {
    float sum = 0;
    if (CENTRED) {
        FOR_OWN(i, column) sum += x[i];
        const float mean = group_sum(sum, scratch) / HIDDEN;
        FOR_OWN(i, column) x[i] -= mean;
        sum = 0;
    }
    FOR_OWN(i, column) sum += x[i] * x[i];
    const float factor = 1 / sqrt(group_sum(sum, scratch) / HIDDEN + r.norm_eps);
    FOR_OWN(i, column) x[i] *= factor;
}

FUNCTION void apply_norm(Residual r, float *x, GLOBAL const float *weights, LOCAL float *scratch) {
    normalise(r, x, scratch);
    FOR_OWN(i, column) x[i] *= weights[column];
}

FUNCTION void add_and_normalise(NEXT_PARAMETERS, float *x, float layer_scale, LOCAL float *scratch) {
    const size_t start = (size_t)GROUP_X * HIDDEN;
    float own_weights[OWN], own_biases[OWN];
    FOR_OWN(i, column) {
        x[i] = (residual[start + column] + r.residual_scale * x[i]) * layer_scale;
        own_weights[i] = weights[column], own_biases[i] = biases ? biases[column] : 0;
    }
    FOR_OWN(i, column) residual[start + column] = x[i];
    normalise(r, x, scratch);
    GLOBAL uchar *row = rows + row_start(GROUP_X, PARTS);
    FOR_OWN(i, column) {
        normed[start + column] = x[i];
        FLOATS_OF(row, PARTS)[column] = x[i] * own_weights[i] + own_biases[i];
    }
    if (HIDDEN + ITEM < PARTS * PART) FLOATS_OF(row, PARTS)[HIDDEN + ITEM] = 0;
    BARRIER();
    for (int part = ITEM; part < PARTS; part += GROUP) round_inputs(row, PARTS, part);
}

/* Before the first layer, `mixed` is null. */
KERNEL add_mixer(NEXT_PARAMETERS, GLOBAL const float *mixed, GLOBAL const float *output_norm) {
    GROUP_ARRAY float scratch[GROUP];
    float x[OWN];
    FOR_OWN(i, column) x[i] = mixed ? mixed[(size_t)GROUP_X * HIDDEN + column] : 0;
    if (OUTPUT_NORMS) apply_norm(r, x, output_norm, scratch);
    add_and_normalise(NEXT, x, 1, scratch);
}

/* It leaves zeros in pair_outputs. The CPU's outputs, down's biases and the shared expert's may be null. */
KERNEL add_ffn(NEXT_PARAMETERS, int top_k, GLOBAL const Choice *choices, GLOBAL float *pair_outputs,
               GLOBAL const float *cpu_outputs, GLOBAL const float *down_biases, GLOBAL const float *routed_norm,
               GLOBAL const float *shared_outputs, GLOBAL const uchar *shared_inputs, GLOBAL const float *shared_gate,
               GLOBAL const float *shared_norm, GLOBAL const float *output_norm, GLOBAL const float *layer_scale) {
    GROUP_ARRAY float scratch[GROUP];
    const size_t start = (size_t)GROUP_X * HIDDEN;
    float x[OWN], shared[OWN];
    FOR_OWN(i, column) {
        x[i] = cpu_outputs ? cpu_outputs[start + column] : 0;
        shared[i] = shared_outputs ? shared_outputs[start + column] : 0;
    }
    pair_outputs += start * top_k, choices += GROUP_X * top_k;
#pragma unroll 8
    for (int k = 0; k < top_k; k++) FOR_OWN(i, column) x[i] += pair_outputs[k * HIDDEN + column];
    for (int k = 0; k < top_k; k++) FOR_OWN(i, column) pair_outputs[k * HIDDEN + column] = 0;
    for (int k = 0; down_biases && k < top_k; k++)
        FOR_OWN(i, column) x[i] += choices[k].weight * down_biases[choices[k].expert * HIDDEN + column];
    if (SHARED_GATE) {
        float sum = 0;
        FOR_OWN(i, column) sum += shared_gate[column] * FLOATS_OF(shared_inputs + row_start(GROUP_X, PARTS), PARTS)[column];
        const float factor = sigmoid(group_sum(sum, scratch));
        FOR_OWN(i, column) shared[i] *= factor;
    }
    if (SEPARATE_NORMS) {
        apply_norm(r, x, routed_norm, scratch);
        apply_norm(r, shared, shared_norm, scratch);
    }
    FOR_OWN(i, column) x[i] += shared[i];
    if (OUTPUT_NORMS) apply_norm(r, x, output_norm, scratch);
    add_and_normalise(NEXT, x, layer_scale ? *layer_scale : 1, scratch);
}
