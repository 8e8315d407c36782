/* Gated DeltaNet for tokens that continue one sequence, with keys of KEY_DIM values.
 *
 * A state is each head's memory, [KEY_DIM, value_dim], and then the convolution's last inputs. A
 * token's products are the channels, the output's gate, the strengths and the decays. */

#include "activation.h"
#include "inputs.h"

#define STRIP 32 /* of a memory's columns, for one group */
#define SLICES (GROUP / STRIP)
#define OWN (KEY_DIM / SLICES) /* of its rows, for one item */
#define UNIT_LENGTH_EPS 1e-6f

typedef struct {
    int key_heads, value_heads, value_dim, taps, tiled_heads, sigmoid_gate;
    int first_row, tokens, stride;
    float norm_eps;
} DeltaNet;

FUNCTION int values_of(DeltaNet d) { return d.value_heads * d.value_dim; }

FUNCTION int channels_of(DeltaNet d) { return 2 * d.key_heads * KEY_DIM + values_of(d); }

/* Groups: [channels / GROUP]. convolved: [tokens, channels] */
KERNEL convolve(DeltaNet d, GLOBAL const float *products, GLOBAL const float *weights, GLOBAL float *state,
                GLOBAL float *convolved) {
    const int channels = channels_of(d), channel = GROUP_X * GROUP + ITEM, earlier = d.taps - 1;
    if (channel >= channels) return;
    GLOBAL float *history = state + values_of(d) * KEY_DIM + channel;
    products += (size_t)d.first_row * d.stride + channel;
    for (int token = 0; token < d.tokens; token++) {
        float sum = 0;
        for (int tap = 0, from = token - earlier; tap < d.taps; tap++, from++)
            sum += weights[tap * channels + channel] * (from < 0 ? history[(earlier + from) * channels] : products[from * d.stride]);
        convolved[token * channels + channel] = activate(SILU, sum);
    }
    for (int age = 0, from = d.tokens - earlier; age < earlier; age++, from++)
        history[age * channels] = from < 0 ? history[(earlier + from) * channels] : products[from * d.stride];
}

enum { KEY_RECALL, QUERY_RECALL, KEY_SQUARES, QUERY_SQUARES, OVERLAP, TERMS };

/* The memory stays in registers for all the tokens. What the query reads from the new memory follows
 * from what it reads from the old, so a token needs one barrier.
 * Groups: [value_dim / STRIP, value_heads]. recalled: [tokens, values] */
KERNEL scan(DeltaNet d, GLOBAL const float *products, GLOBAL const float *convolved, GLOBAL const float *rates,
            GLOBAL float *state, GLOBAL float *recalled) {
    GROUP_ARRAY float shared[2][TERMS][GROUP];
    const int head = GROUP_Y, first_dim = ITEM / STRIP * OWN, keys = d.key_heads * KEY_DIM;
    const int key_head = d.tiled_heads ? head % d.key_heads : head / (d.value_heads / d.key_heads);
    const bool is_inside = GROUP_X * STRIP + ITEM % STRIP < d.value_dim;
    const int column = is_inside ? GROUP_X * STRIP + ITEM % STRIP : 0;
    state += (head * KEY_DIM + first_dim) * d.value_dim + column;
    float memory[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++) memory[i] = is_inside ? state[i * d.value_dim] : 0;

    for (int token = 0; token < d.tokens; token++) {
        GLOBAL const float *x = convolved + token * channels_of(d);
        GLOBAL const float *of_head = products + (size_t)(d.first_row + token) * d.stride + channels_of(d) + values_of(d) + head;
        const float value = x[2 * keys + head * d.value_dim + column], strength = sigmoid(of_head[0]), step = of_head[d.value_heads];
        const float decay = exp(rates[head] * (fmax(step, 0.0f) + log1p(exp(-fabs(step)))));
        float key[OWN], terms[TERMS] = {0};
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const float query = x[key_head * KEY_DIM + first_dim + i];
            key[i] = x[keys + key_head * KEY_DIM + first_dim + i], memory[i] *= decay;
            terms[KEY_RECALL] += key[i] * memory[i], terms[QUERY_RECALL] += query * memory[i];
            terms[KEY_SQUARES] += key[i] * key[i], terms[QUERY_SQUARES] += query * query, terms[OVERLAP] += query * key[i];
        }
#pragma unroll
        for (int term = 0; term < TERMS; term++) shared[token % 2][term][ITEM] = terms[term];
        BARRIER();
#pragma unroll
        for (int term = 0; term < TERMS; term++) {
            terms[term] = 0;
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++) terms[term] += shared[token % 2][term][slice * STRIP + ITEM % STRIP];
        }
        const float key_factor = 1 / sqrt(terms[KEY_SQUARES] + UNIT_LENGTH_EPS);
        const float change = strength * (value - terms[KEY_RECALL] * key_factor) * key_factor;
#pragma unroll
        for (int i = 0; i < OWN; i++) memory[i] += key[i] * change;
        if (ITEM < STRIP && is_inside)
            recalled[token * values_of(d) + head * d.value_dim + column] =
                (terms[QUERY_RECALL] + terms[OVERLAP] * change) / sqrt((terms[QUERY_SQUARES] + UNIT_LENGTH_EPS) * KEY_DIM);
    }
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (is_inside) state[i * d.value_dim] = memory[i];
}

/* Makes the inputs of the last product. Groups: [values / GROUP, tokens] */
KERNEL finish(DeltaNet d, GLOBAL const float *products, GLOBAL const float *recalled, GLOBAL const float *norm,
              GLOBAL uchar *rows) {
    const int columns = values_of(d), column = GROUP_X * GROUP + ITEM, row = d.first_row + GROUP_Y;
    float value = 0;
    if (column < columns) {
        GLOBAL const float *of_head = recalled + GROUP_Y * columns + column / d.value_dim * d.value_dim;
        float squares = 0;
#pragma unroll 16
        for (int i = 0; i < d.value_dim; i++) squares += of_head[i] * of_head[i];
        const float gate = products[(size_t)row * d.stride + channels_of(d) + column];
        value = of_head[column % d.value_dim] / sqrt(squares / d.value_dim + d.norm_eps) * norm[column % d.value_dim];
        value *= d.sigmoid_gate ? sigmoid(gate) : activate(SILU, gate);
    }
    write_input(rows + row_start(row, parts_of(columns)), columns, value);
}
