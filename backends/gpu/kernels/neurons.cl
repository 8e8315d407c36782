/* Neuron records of the type TYPE, in which each neuron has a row for any gate, for up and for down.
 * A *piece* is 4 columns of a row. The inputs stay floats: [tokens, 4 * pieces], padded with zeros. */

#include "activation.h"
#include "weights.h"

#define LANES 32 /* items that share a neuron */

typedef struct {
    int hidden, pieces, row_bytes, experts, expert_neurons;
    int count, slices; /* of the listed neurons */
} Neurons;

typedef struct {
    Address address, neuron;
} Listed;

/* A quantised row has each 256 columns as [8 words][8 blocks], and neighbouring items follow that. */
FUNCTION int column_of(int piece) { return TYPE == F16 ? 4 * piece : piece / 64 * 256 + piece % 8 * PART + piece / 8 % 8 * 4; }

FUNCTION void read_piece(GLOBAL const uchar *row, int piece, float *weights) {
    if (TYPE == F16) {
        read_halves(row + 8 * piece, 0, 0, weights);
        return;
    }
    GLOBAL const uchar *blocks = row + piece / 64 * block_bytes(TYPE);
    const float scale = from_half(READ_WEIGHTS((GLOBAL const ushort *)blocks + piece % 8));
    const uint word = READ_WEIGHTS((GLOBAL const uint *)(blocks + 16) + piece % (TYPE == Q8_0 ? 64 : 32));
#pragma unroll
    for (int i = 0; i < 4; i++)
        weights[i] = scale * (TYPE == Q8_0 ? (int)(word << (24 - 8 * i)) >> 24 : (int)(word >> (8 * i + piece / 32 % 2 * 4) & 15) - 8);
}

/* For all the items of a neuron. A null row is not read. */
FUNCTION float row_product(GLOBAL const uchar *row, GLOBAL const float *inputs, int pieces, LOCAL float *scratch) {
    float sum = 0;
    for (int piece = ITEM % LANES; row && piece < pieces; piece += LANES) {
        float weights[4];
        read_piece(row, piece, weights);
        const float4 x = *(GLOBAL const float4 *)(inputs + column_of(piece));
        sum += weights[0] * x.x + weights[1] * x.y + weights[2] * x.z + weights[3] * x.w;
    }
    scratch[ITEM] = sum;
    BARRIER();
    sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += scratch[ITEM / LANES * LANES + lane];
    return sum;
}

/* Groups: [count / (GROUP / LANES), tokens]. scales: [tokens, experts]; factors: [tokens, count] */
KERNEL activate_neurons(POOL_PARAMETERS Neurons n, GLOBAL const Listed *list, GLOBAL const float *scales,
                        GLOBAL const float *inputs, GLOBAL float *factors, RULE_PARAMETERS) {
    GROUP_ARRAY float scratch[2 * GROUP];
    const int index = GROUP_X * (GROUP / LANES) + ITEM / LANES, token = GROUP_Y;
    const Listed own = list[min(index, n.count - 1)];
    const int neuron = (int)own.neuron;
    const float scale = scales[token * n.experts + neuron / n.expert_neurons];
    GLOBAL const uchar *record = LOCATE(own.address);
    inputs += (size_t)token * 4 * n.pieces;
    const float gate = row_product(scale != 0 && !is_masked(RULE, token, neuron) ? record : 0, inputs, n.pieces, scratch);
    const float scaled = scaled_activation(RULE, token, neuron, scale, gate);
    const float up = row_product(scaled != 0 && rule.gated ? record + n.row_bytes : 0, inputs, n.pieces, scratch + GROUP);
    if (ITEM % LANES == 0 && index < n.count) factors[(size_t)token * n.count + index] = down_factor(RULE, neuron, scaled, up);
}

/* Groups: [pieces / GROUP, slices, tokens]. outputs: [tokens, slices, hidden], added to */
KERNEL project_neurons(POOL_PARAMETERS Neurons n, int down_offset, GLOBAL const Listed *list, GLOBAL const float *factors,
                       GLOBAL float *outputs) {
    const int piece = GROUP_X * GROUP + ITEM;
    if (piece >= n.pieces) return;
    float sums[4] = {0, 0, 0, 0};
    for (int index = GROUP_Y; index < n.count; index += n.slices) {
        const float factor = factors[(size_t)GROUP_Z * n.count + index];
        if (factor == 0) continue;
        const Address address = list[index].address;
        float weights[4];
        read_piece(LOCATE(address) + down_offset, piece, weights);
#pragma unroll
        for (int i = 0; i < 4; i++) sums[i] += factor * weights[i];
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (column_of(piece) + i < n.hidden) outputs[(size_t)(GROUP_Z * n.slices + GROUP_Y) * n.hidden + column_of(piece) + i] += sums[i];
}
