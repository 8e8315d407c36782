/* Products of panels of long blocks with one token. */

/* sums = one panel x the input */
INLINE void multiply_long_of(const pt_type type, const uint8_t *panel, size_t cols, const pt_block *input, vf *sums) {
    const size_t bytes = pt_block_bytes(type), parts = pt_block_cols(type) / PT_BLOCK;
    const int in_step = parts_in_step(type), steps = (int)parts / in_step;
    ROLLED for (int s = 0; s < STRIPS; s++) {
        vf sum = splat(0);
        for (size_t b = 0; b < cols / pt_block_cols(type); b++) {
            const uint8_t *block = panel + b * bytes;
            vf factors[8][4];
            long_factors(type, block, s, factors);
            for (int step = 0; step < steps; step++) {
                UNROLL for (int i = 0; i < in_step; i++) {
                    const size_t part = (size_t)(in_step * step + i);
                    if (s == 0) prefetch(block, pt_round_up(PREFETCH_BYTES, bytes) + part * (bytes / parts), bytes / parts);
                    vi levels[8];
                    long_levels(type, block, s, step, i, levels);
                    sum = add_block(type, levels, factors[part], input + parts * b + part, sum);
                }
            }
        }
        sums[s] = sum;
    }
}

/* One copy of each type's loops serves both kernels below. */
DEFINE_EACH(PT_LONG_TYPES, multiply_long_of, (const uint8_t *panel, size_t cols, const pt_block *input, vf *sums),
            panel, cols, input, sums)

static void multiply_long(pt_type type, const uint8_t *panel, size_t cols, const pt_block *input, vf *sums) {
    CALL_ONE(PT_LONG_TYPES, type, multiply_long_of, panel, cols, input, sums)
}

static void product_long(pt_type type, const uint8_t *panels, size_t stride, size_t panel_count, size_t cols,
                         const void *input, float *output) {
    for (size_t p = 0; p < panel_count; p++) {
        vf sums[STRIPS] = {{0}};
        multiply_long(type, panels + p * stride, cols, input, sums);
        memcpy(output + p * PT_PANEL, sums, sizeof sums);
    }
}

static void accumulate_long(pt_type type, const uint8_t *panels, size_t panel_count, const void *input, double *sums) {
    for (size_t p = 0; p < panel_count; p++) {
        vf terms[STRIPS] = {{0}};
        multiply_long(type, panels + p * pt_panel_bytes(type, PT_GROUP), PT_GROUP, input, terms);
        UNROLL for (int s = 0; s < STRIPS; s++) add_to(sums + p * PT_PANEL + s * LANES, terms[s] + GRID - GRID);
    }
}
