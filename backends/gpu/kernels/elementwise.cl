/* Kernels in which an item computes one value. Groups: [columns / GROUP, tokens] */

#include "activation.h"
#include "inputs.h"

#define COLUMN (GROUP_X * GROUP + ITEM)

/* Makes rows of inputs from values * weights + biases. Either of those two may be null. */
KERNEL weigh(int columns, int first_token, GLOBAL const float *values, GLOBAL const float *weights,
             GLOBAL const float *biases, GLOBAL uchar *rows) {
    float value = 0;
    if (COLUMN < columns) {
        value = values[(size_t)(first_token + GROUP_Y) * columns + COLUMN];
        value = (weights ? value * weights[COLUMN] : value) + (biases ? biases[COLUMN] : 0);
    }
    write_input(rows + row_start(GROUP_Y, parts_of(columns)), columns, value);
}

/* Makes a shared expert's inputs for down. products: [tokens, (gate, up), columns] */
KERNEL gate(int columns, int activation, GLOBAL const float *products, GLOBAL uchar *rows) {
    products += (size_t)GROUP_Y * 2 * columns;
    const float value = COLUMN < columns ? activate(activation, products[COLUMN]) * products[columns + COLUMN] : 0;
    write_input(rows + row_start(GROUP_Y, parts_of(columns)), columns, value);
}

/* Moves terms: [tokens, count, columns] into their sums: [tokens, columns], and leaves zeros. */
KERNEL add_up(int columns, int count, GLOBAL float *terms, GLOBAL float *sums) {
    if (COLUMN >= columns) return;
    float sum = 0;
    for (int term = 0; term < count; term++) {
        GLOBAL float *own = terms + (size_t)(GROUP_Y * count + term) * columns + COLUMN;
        sum += *own, *own = 0;
    }
    sums[(size_t)GROUP_Y * columns + COLUMN] = sum;
}

KERNEL copy_words(int count, GLOBAL const uint *from, GLOBAL uint *to) {
    if (COLUMN < count) to[COLUMN] = from[COLUMN];
}
