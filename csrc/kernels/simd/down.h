/* Sums over several tiles' columns of down. The sums stay in the first-level cache while the tiles pass. */

/* sums[t] += one tile's panels x its inputs, by the instruction set's `accumulate`. */
static void accumulate_tile(const pt_down_step *step, size_t tile, double sums[][PT_DOWN_ROWS]) {
    const size_t bytes = pt_prepared_bytes(step->type, step->cols);
    const void *inputs[PT_DOWN_TOKENS];
    double *outputs[PT_DOWN_TOKENS];
    for (size_t t = 0; t < step->tokens; t++) {
        inputs[t] = step->inputs + (tile * step->tokens + t) * bytes;
        outputs[t] = sums[t];
    }
    accumulate(step->type, step->tiles[tile], (step->rows + PT_PANEL - 1) / PT_PANEL, step->cols, inputs, step->tokens,
               outputs);
}

static void accumulate_tiles(const pt_down_step *step, double *const *outputs) {
    _Alignas(64) double sums[PT_DOWN_TOKENS][PT_DOWN_ROWS];
    const size_t tokens = step->tokens, rows = step->rows;
    memset(sums, 0, tokens * sizeof *sums);
    for (size_t tile = 0, fetched = 0; tile < step->tile_count; tile++) {
        for (; fetched * step->tile_count < (tile + 1) * tokens; fetched++) prefetch_far(outputs[fetched], 0, sizeof *sums);
        accumulate_tile(step, tile, sums);
    }
    for (size_t t = 0; t < tokens; t++) {
        double *restrict to = outputs[t];
        for (size_t row = 0; row < rows; row++) to[row] += sums[t][row];
    }
}
