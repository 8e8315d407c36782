/* A product for many tokens, which arithmetic bounds. A group of 128 takes 64 rows by 64 tokens. In
 * each *step* it puts some parts of both into local memory, and each 32 items multiply a quarter.
 *
 * An item stages one part: of quad ITEM / 4, if there are so many, and of tokens ITEM / 4 and 32 on. */

#include "weights.h"

#define SIDE 64
#define STRIDE 36 /* words; 4 are padding, which spreads the rows over the banks */
#define SUMS 32   /* of an item */
#define STAGED_PANEL (ITEM / 8)
#define STAGED_TOKEN (ITEM / 4)

typedef struct {
    int weights[SIDE * STRIDE], inputs[SIDE * STRIDE]; /* levels; for f16, the bits of floats */
    float scales[4][SIDE], others[4][SIDE];            /* the others are minima, or last scales */
    float input_scales[4][SIDE], input_sums[4][SIDE];
} Stage;

FUNCTION int step_parts(int type) { return type == F16 ? 1 : 4; }

FUNCTION int staged_part(int type, int first_part) { return first_part + (type == F16 ? 0 : ITEM % 4); }

FUNCTION int row_of_sum(int sum) { return ITEM / 32 % 2 * 32 + sum / 16 * 16 + ITEM % 32 / 4 + sum / 2 % 2 * 8; }

FUNCTION int token_of_sum(int sum) { return ITEM / 64 * 32 + sum / 4 % 4 * 8 + ITEM % 4 * 2 + sum % 2; }

/* A null panel gives zeros. */
FUNCTION void stage_weights(int type, LOCAL Stage *stage, GLOBAL const uchar *panel, int part) {
    const int first_row = ITEM / 4 * 4, own = ITEM % 4;
    if (first_row >= SIDE) return;
    LOCAL int *to = stage->weights + first_row * STRIDE + 8 * own;
    if (type == F16) {
#pragma unroll
        for (int column = 0; column < 8; column++) {
            float weights[4] = {0, 0, 0, 0};
            if (panel) read_halves(panel + part * block_bytes(F16), 8 * own + column, ITEM / 4 % 2, weights);
#pragma unroll
            for (int row = 0; row < 4; row++) to[row * STRIDE + column] = as_int(weights[row]);
        }
        return;
    }
    Unpacked weights = {{{0}}, {0}, {0}, {0}};
    if (panel) unpack(type, panel, part / span_parts(type), part % span_parts(type), ITEM / 4 % 2, &weights);
#pragma unroll
    for (int row = 0; row < 4; row++) {
#pragma unroll
        for (int word = 0; word < 8; word += 4) {
            const int *levels = weights.levels[row] + word;
            int4 words;
            words.x = levels[0], words.y = levels[1], words.z = levels[2], words.w = levels[3];
            *(LOCAL int4 *)(to + row * STRIDE + word) = words;
        }
        stage->scales[own][first_row + row] = weights.scales[row];
        stage->others[own][first_row + row] = type == Q6_K ? weights.last_scales[row] : weights.minima[row];
    }
}

/* So does a null row. */
FUNCTION void stage_inputs(int type, LOCAL Stage *stage, int token, GLOBAL const uchar *row, int parts, int part) {
    const int own = ITEM % 4;
    int4 first, last;
    float2 scales;
    first.x = first.y = first.z = first.w = 0, last = first, scales.x = scales.y = 0;
    if (row) {
        GLOBAL const int4 *from = type == F16 ? (GLOBAL const int4 *)FLOATS_OF(row, parts) + 8 * part + 2 * own
                                              : (GLOBAL const int4 *)LEVELS_OF(row) + 2 * part;
        first = from[0], last = from[1], scales = SCALES_OF(row, parts)[part];
    }
    LOCAL int4 *to = (LOCAL int4 *)(stage->inputs + token * STRIDE + 8 * own);
    to[0] = first, to[1] = last;
    stage->input_scales[own][token] = scales.x, stage->input_sums[own][token] = scales.y;
}

FUNCTION void add_staged_floats(LOCAL const Stage *stage, float *sums) {
    for (int column = 0; column < PART; column++) {
#pragma unroll
        for (int sum = 0; sum < SUMS; sum++)
            sums[sum] += as_float(stage->weights[row_of_sum(sum) * STRIDE + column]) *
                         as_float(stage->inputs[token_of_sum(sum) * STRIDE + column]);
    }
}

FUNCTION void add_staged_levels(int type, LOCAL const Stage *stage, float *sums) {
    for (int part = 0; part < 4; part++) {
#pragma unroll
        for (int tile = 0; tile < SUMS / 4; tile++) {
            LOCAL const int *a = stage->weights + (ITEM / 32 % 2 * 32 + tile / 4 * 16) * STRIDE + 8 * part;
            LOCAL const int *b = stage->inputs + (ITEM / 64 * 32 + tile % 4 * 8) * STRIDE + 8 * part;
            int first[4] = {0, 0, 0, 0}, last[4] = {0, 0, 0, 0};
            add_tile_products(a, b, STRIDE, first);
            add_tile_products(a + 4, b + 4, STRIDE, type == Q6_K ? last : first);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int sum = 4 * tile + i, row = row_of_sum(sum), token = token_of_sum(sum);
                const float other = stage->others[part][row], scaled = stage->scales[part][row] * first[i];
                sums[sum] += stage->input_scales[part][token] * (type == Q6_K ? scaled + other * last[i] : scaled);
                if (has_minima(type)) sums[sum] += other * stage->input_sums[part][token];
            }
        }
    }
}

/* `inputs` are the rows of this item's two tokens. Without `is_there`, its part counts as zeros. */
FUNCTION void add_step(int type, LOCAL Stage *stage, bool is_there, GLOBAL const uchar *panel, int part,
                       GLOBAL const uchar **inputs, int parts, int input_part, int tokens, float *sums) {
    BARRIER();
    stage_inputs(type, stage, STAGED_TOKEN, is_there ? inputs[0] : 0, parts, input_part);
    stage_inputs(type, stage, STAGED_TOKEN + 32, is_there ? inputs[1] : 0, parts, input_part);
    stage_weights(type, stage, is_there ? panel : 0, part);
    BARRIER();
    if (ITEM / 64 * 32 < tokens) {
        if (type == F16) add_staged_floats(stage, sums);
        else add_staged_levels(type, stage, sums);
    }
}

FUNCTION void add_panels(int type, LOCAL Stage *stage, GLOBAL const uchar *panel, GLOBAL const uchar **inputs,
                         int parts, int tokens, float *sums) {
    for (int first = 0; first < parts; first += step_parts(type)) {
        const int part = staged_part(type, first);
        add_step(type, stage, part < parts, panel, part, inputs, parts, part, tokens, sums);
    }
}
