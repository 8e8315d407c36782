/* Products with a matrix that stays on the device, whose type is TYPE. */

#include "many_tokens.h"
#include "one_token.h"

typedef struct {
    int rows, columns, tokens, lanes;
    int stride, offset; /* floats between two tokens' outputs, and before the first */
    float scale, cap;   /* a cap other than 0 gives cap * tanh(output / cap) */
} Product;

FUNCTION void write_output(Product p, GLOBAL const float *biases, GLOBAL float *outputs, int token, int row, float sum) {
    const float value = (biases ? sum + biases[row] : sum) * p.scale;
    outputs[(size_t)token * p.stride + p.offset + row] = p.cap != 0 ? p.cap * tanh(value / p.cap) : value;
}

/* Groups: [rows / (4 * GROUP / lanes), tokens], with the tokens of some rows next to each other, so
 * that all but one find the weights in the cache. */
KERNEL multiply_few(Product p, GLOBAL const uchar *matrix, GLOBAL const float *biases, GLOBAL const uchar *inputs,
                    GLOBAL float *outputs) {
    GROUP_ARRAY float scratch[4 * GROUP];
    const int parts = parts_of(p.columns), token = GROUP_X % p.tokens, rows = 4 * GROUP / p.lanes;
    const int first_row = GROUP_X / p.tokens * rows, panel = first_row / PANEL + panel_of(p.lanes);
    float sums[4] = {0, 0, 0, 0};
    if (panel * PANEL < p.rows)
        add_panel(TYPE, matrix + panel_start(TYPE, panel, parts), inputs + row_start(token, parts), parts, p.lanes, sums);
    share_sums(sums, scratch);
    if (ITEM < rows && first_row + ITEM < p.rows)
        write_output(p, biases, outputs, token, first_row + ITEM, row_total(scratch, p.lanes, ITEM));
}

#if GROUP == 2 * SIDE
/* Groups: [tokens / 64, rows / 64] */
KERNEL multiply_many(Product p, GLOBAL const uchar *matrix, GLOBAL const float *biases, GLOBAL const uchar *inputs,
                     GLOBAL float *outputs) {
    GROUP_ARRAY Stage stage;
    const int parts = parts_of(p.columns), first_token = GROUP_X * SIDE, first_row = GROUP_Y * SIDE;
    const int panel = first_row / PANEL + STAGED_PANEL, tokens = p.tokens - first_token;
    GLOBAL const uchar *rows[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        rows[i] = STAGED_TOKEN + 32 * i < tokens ? inputs + row_start(first_token + STAGED_TOKEN + 32 * i, parts) : 0;
    float sums[SUMS] = {0};
    add_panels(TYPE, &stage, panel * PANEL < p.rows ? matrix + panel_start(TYPE, panel, parts) : 0, rows, parts, tokens, sums);
#pragma unroll
    for (int sum = 0; sum < SUMS; sum++)
        if (token_of_sum(sum) < tokens && first_row + row_of_sum(sum) < p.rows)
            write_output(p, biases, outputs, first_token + token_of_sum(sum), first_row + row_of_sum(sum), sums[sum]);
}
#endif
