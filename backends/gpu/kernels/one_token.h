/* A product for one token, which memory bounds. Twice `lanes` neighbouring items share a panel: each
 * takes one of its quads, and every lanes-th span of parts. `lanes` is a power of two, from 4 to GROUP / 2. */

#include "weights.h"

#define QUAD (ITEM % 2)

FUNCTION int lane_of(int lanes) { return ITEM / 2 & (lanes - 1); }

FUNCTION int panel_of(int lanes) { return ITEM / (2 * lanes); }

/* Adds to this item's four sums. `span` counts in the panel, and `input_part` in the row of inputs. */
FUNCTION void add_part(int type, GLOBAL const uchar *panel, uint span, int which, GLOBAL const uchar *inputs, int parts,
                       int input_part, float *sums) {
    if (type == F16) {
#pragma unroll
        for (int column = 0; column < PART; column++) {
            float weights[4];
            read_halves(panel + span * block_bytes(F16), column, QUAD, weights);
            const float input = FLOATS_OF(inputs, parts)[input_part * PART + column];
#pragma unroll
            for (int row = 0; row < 4; row++) sums[row] += weights[row] * input;
        }
        return;
    }
    Unpacked weights;
    unpack(type, panel, span, which, QUAD, &weights);
    GLOBAL const int4 *levels = (GLOBAL const int4 *)LEVELS_OF(inputs) + 2 * input_part;
    const int4 first = levels[0], last = levels[1];
    const float2 scales = SCALES_OF(inputs, parts)[input_part];
#pragma unroll
    for (int row = 0; row < 4; row++) {
        const int *own = weights.levels[row];
        int a = add_byte_products(own[0], first.x, add_byte_products(own[1], first.y, 0));
        a = add_byte_products(own[2], first.z, add_byte_products(own[3], first.w, a));
        int b = add_byte_products(own[4], last.x, add_byte_products(own[5], last.y, type == Q6_K ? 0 : a));
        b = add_byte_products(own[6], last.z, add_byte_products(own[7], last.w, b));
        sums[row] += scales.x * (type == Q6_K ? weights.scales[row] * a + weights.last_scales[row] * b : weights.scales[row] * b);
        if (has_minima(type)) sums[row] += weights.minima[row] * scales.y;
    }
}

FUNCTION void add_span(int type, GLOBAL const uchar *panel, uint span, GLOBAL const uchar *inputs, int parts,
                       int input_span, float *sums) {
#pragma unroll
    for (int i = 0; i < span_parts(type); i++)
        add_part(type, panel, span, i, inputs, parts, input_span * span_parts(type) + i, sums);
}

FUNCTION void add_panel(int type, GLOBAL const uchar *panel, GLOBAL const uchar *inputs, int parts, int lanes, float *sums) {
#pragma unroll 2
    for (int span = lane_of(lanes); span < parts / span_parts(type); span += lanes) add_span(type, panel, span, inputs, parts, span, sums);
}

/* scratch: [4 * GROUP] */
FUNCTION void share_sums(const float *sums, LOCAL float *scratch) {
    float4 own;
    own.x = sums[0], own.y = sums[1], own.z = sums[2], own.w = sums[3];
    ((LOCAL float4 *)scratch)[ITEM] = own;
    BARRIER();
}

/* After share_sums, for any of the group's rows. Each panel starts at another lane, and so in another bank. */
FUNCTION float row_total(LOCAL const float *scratch, int lanes, int row) {
    const int panel = row / PANEL;
    float total = 0;
#pragma unroll 4
    for (int lane = 0; lane < lanes; lane++)
        total += scratch[(panel * lanes + ((lane + panel) & (lanes - 1))) * PANEL + row % PANEL];
    return total;
}
