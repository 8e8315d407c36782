/* The inputs of a product. A *part* is 32 columns. One token's *row* holds each value twice:
 *
 *   [parts][32] bytes, rounded as the CPU's kernels round them, for quantised weights
 *   [parts][32] floats, for f16 weights
 *   [parts] pairs of the bytes' scale, and of that times their sum
 *
 * Whoever computes a row writes its floats, and after a barrier calls round_inputs. */

#include "portable.h"

#define PART 32

FUNCTION int parts_of(int columns) { return (columns + PART - 1) / PART; }

/* In bytes. backends/gpu/products.py has the same sum. */
FUNCTION size_t row_start(int row, int parts) { return (size_t)row * ((parts * 168 + 15) / 16 * 16); }

#define LEVELS_OF(row) ((GLOBAL int *)(row))
#define FLOATS_OF(row, parts) ((GLOBAL float *)((row) + (parts) * PART))
#define SCALES_OF(row, parts) ((GLOBAL float2 *)((row) + (parts) * PART * 5))

FUNCTION int rounded_word(float4 values, float factor) {
    return ((int)rint(values.x * factor) & 255) | ((int)rint(values.y * factor) & 255) << 8 |
           ((int)rint(values.z * factor) & 255) << 16 | (int)((uint)(int)rint(values.w * factor) << 24);
}

FUNCTION void round_inputs(GLOBAL uchar *row, int parts, int part) {
    float4 values[8];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        values[i] = ((GLOBAL const float4 *)FLOATS_OF(row, parts))[8 * part + i];
        largest = fmax(largest, fmax(fmax(fabs(values[i].x), fabs(values[i].y)), fmax(fabs(values[i].z), fabs(values[i].w))));
    }
    const float factor = largest > 1e-30f ? 127 / largest : 0;
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
        int4 words;
        words.x = rounded_word(values[i], factor), words.y = rounded_word(values[i + 1], factor);
        words.z = rounded_word(values[i + 2], factor), words.w = rounded_word(values[i + 3], factor);
        *(GLOBAL int4 *)(LEVELS_OF(row) + 8 * part + i) = words;
        sum = add_byte_products(words.x, 0x01010101, add_byte_products(words.y, 0x01010101, sum));
        sum = add_byte_products(words.z, 0x01010101, add_byte_products(words.w, 0x01010101, sum));
    }
    float2 scales;
    scales.x = largest / 127, scales.y = scales.x * sum;
    SCALES_OF(row, parts)[part] = scales;
}

/* For a kernel in which item ITEM of group GROUP_X computes one column of a row. */
FUNCTION void write_input(GLOBAL uchar *row, int columns, float value) {
    const int parts = parts_of(columns), column = GROUP_X * GROUP + ITEM;
    if (column < parts * PART) FLOATS_OF(row, parts)[column] = column < columns ? value : 0;
    BARRIER();
    const int part = GROUP_X * (GROUP / PART) + ITEM;
    if (ITEM < GROUP / PART && part < parts) round_inputs(row, parts, part);
}
