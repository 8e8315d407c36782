/* Products of panels of long blocks. */

/* The most tokens in one pass over a panel. */
#define BATCH 16

/* All the tokens of a pass then share one unpacking. */
INLINE bool is_slow_to_unpack(const pt_type type) { return FEW_LOOPS || pt_types[type].entries || type == PT_TQ1_0; }

/* sums[t] = one panel x inputs[t]. Where `tokens` is a constant, the sums stay in registers. */
INLINE void multiply_parts(const pt_type type, const uint8_t *panel, size_t cols, const void *const *inputs,
                           const size_t tokens, vf sums[][STRIPS]) {
    const size_t bytes = pt_block_bytes(type), parts = pt_block_cols(type) / PT_BLOCK;
    const int in_step = parts_in_step(type), steps = (int)parts / in_step;
    ROLLED for (int s = 0; s < STRIPS; s++) {
        vf own[BATCH];
        for (size_t t = 0; t < tokens; t++) own[t] = splat(0);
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
                    const size_t index = parts * b + part;
                    if (is_slow_to_unpack(type)) {
                        ROLLED for (size_t t = 0; t < tokens; t++)
                            own[t] = add_block(type, levels, factors[part], (const pt_block *)inputs[t] + index, own[t]);
                    } else {
                        UNROLL for (size_t t = 0; t < tokens; t++)
                            own[t] = add_block(type, levels, factors[part], (const pt_block *)inputs[t] + index, own[t]);
                    }
                }
            }
        }
        for (size_t t = 0; t < tokens; t++) sums[t][s] = own[t];
    }
}

INLINE void multiply_long_of(const pt_type type, const uint8_t *panel, size_t cols, const void *const *inputs,
                             size_t tokens, vf sums[][STRIPS]) {
    if (is_slow_to_unpack(type)) {
        multiply_parts(type, panel, cols, inputs, tokens, sums);
        return;
    }
    size_t t = 0;
    for (; t + 4 <= tokens; t += 4) multiply_parts(type, panel, cols, inputs + t, 4, sums + t);
    for (; t < tokens; t++) multiply_parts(type, panel, cols, inputs + t, 1, sums + t);
}

/* One copy of each type's loops serves both kernels below. */
DEFINE_EACH(PT_LONG_TYPES, multiply_long_of,
            (const uint8_t *panel, size_t cols, const void *const *inputs, size_t tokens, vf sums[restrict][STRIPS]),
            panel, cols, inputs, tokens, sums)

static void multiply_long(pt_type type, const uint8_t *panel, size_t cols, const void *const *inputs, size_t tokens,
                          vf sums[][STRIPS]) {
    CALL_ONE(PT_LONG_TYPES, type, multiply_long_of, panel, cols, inputs, tokens, sums)
}

static void product_long(pt_type type, const uint8_t *panels, size_t stride, size_t panel_count, size_t cols,
                         const void *const *inputs, size_t tokens, float *const *outputs, size_t first_row) {
    for (size_t first = 0; first < tokens; first += BATCH) {
        const size_t count = pt_min(BATCH, tokens - first);
        for (size_t p = 0; p < panel_count; p++) {
            vf sums[BATCH][STRIPS];
            multiply_long(type, panels + p * stride, cols, inputs + first, count, sums);
            for (size_t t = 0; t < count; t++) memcpy(outputs[first + t] + first_row + p * PT_PANEL, sums[t], sizeof sums[t]);
        }
    }
}

static void accumulate_long(pt_type type, const uint8_t *panels, size_t panel_count, const void *const *inputs,
                            size_t tokens, double *const *sums) {
    const size_t stride = pt_panel_bytes(type, PT_GROUP);
    for (size_t first = 0; first < tokens; first += BATCH) {
        const size_t count = pt_min(BATCH, tokens - first);
        for (size_t p = 0; p < panel_count; p++) {
            vf terms[BATCH][STRIPS];
            multiply_long(type, panels + p * stride, PT_GROUP, inputs + first, count, terms);
            for (size_t t = 0; t < count; t++)
                UNROLL for (int s = 0; s < STRIPS; s++)
                    add_to(sums[first + t] + p * PT_PANEL + s * LANES, terms[t][s] + GRID - GRID);
        }
    }
}
