/* Products of quantised panels with several tokens.
 *
 * Two strips of a part are unpacked once, into the first-level cache, for a whole batch of tokens. Those
 * then pass in tiles, so that each word of weights and each word of inputs is loaded for several sums. */

#define BATCH PT_DOWN_TOKENS
#define TILE_TOKENS 4
#define TILE_ROWS (2 * LANES)

/* dots[t][s][half] = two strips by T tokens, without the offsets. Only a split type keeps the halves apart. */
INLINE void dot_tile(const pt_type type, const int T, const weights w[2], const pt_block *const *blocks, vi dots[][2][2]) {
    const int halves = 1 + pt_types[type].split, count = 8 / halves;
#if defined(DOTS_IN_PAIRS)
    if (T > 1) {
        UNROLL for (int i = 0; i < T * halves; i++) {
            const int t = i / (2 * halves) * 2, s = i / halves % 2, half = i % halves;
            vi pair[2];
            dot_pair(w[s].levels + 4 * half, blocks[t]->values + 16 * half, blocks[t + 1]->values + 16 * half, count, pair);
            dots[t][s][half] = pair[0], dots[t + 1][s][half] = pair[1];
        }
        return;
    }
#elif defined(DOTS_IN_STEPS)
    const int step = keeps_sign(type) ? count : words_in_step(type, count);
    UNROLL for (int first = 0; first < 8; first += step) {
        vi sums[TILE_TOKENS][2] = {{{0}}};
        UNROLL for (int j = first; j < first + step; j++) {
            const vi levels[2] = {w[0].levels[j], w[1].levels[j]};
            UNROLL for (int t = 0; t < T; t++) {
                const vi x = splat_word(blocks[t]->values + 4 * j);
                UNROLL for (int s = 0; s < 2; s++)
                    sums[t][s] = add_products(keeps_sign(type), j == first, sums[t][s], levels[s], x);
            }
        }
        UNROLL for (int t = 0; t < T; t++)
            UNROLL for (int s = 0; s < 2; s++) {
                const vi total = total_products(keeps_sign(type), sums[t][s]);
                dots[t][s][first / count] = first % count ? dots[t][s][first / count] + total : total;
            }
    }
    return;
#endif
    UNROLL for (int t = 0; t < T; t++) {
        vi x[8];
        UNROLL for (int j = 0; j < 8; j++) x[j] = splat_word(blocks[t]->values + 4 * j);
        UNROLL for (int s = 0; s < 2; s++)
            UNROLL for (int half = 0; half < halves; half++)
                dots[t][s][half] = dot_levels(type, w[s].levels + 4 * half, x + 4 * half, count);
    }
}

/* Where a part's products go: into sums of floats, or else each on its own into these rows of doubles. */
typedef struct {
    vf (*sums)[2];
    double *const *exact;
    size_t row;
} destination;

INLINE void add_tile(const pt_type type, const bool is_exact, const int T, const weights w[2], const void *const *inputs,
                     size_t index, size_t first, destination to) {
    const pt_block *blocks[TILE_TOKENS];
    vi dots[TILE_TOKENS][2][2];
    UNROLL for (int t = 0; t < T; t++) {
        blocks[t] = (const pt_block *)inputs[first + t] + index;
        if (!is_exact) prefetch(blocks[t], 2 * sizeof(pt_block), 1);
    }
    dot_tile(type, T, w, blocks, dots);
    UNROLL for (int t = 0; t < T; t++) {
        const pt_block block = *blocks[t]; /* a copy, which the first store below leaves alone */
        UNROLL for (int s = 0; s < 2; s++) {
            if (has_offset(type)) dots[t][s][0] += block.offset;
            if (!pt_types[type].split) dots[t][s][1] = dots[t][s][0];
            const vf sum = add_scaled(type, dots[t][s], w[s].factors, &block, is_exact ? splat(GRID) : to.sums[first + t][s]);
            if (is_exact) add_to(to.exact[first + t] + to.row + s * LANES, sum - GRID);
            else to.sums[first + t][s] = sum;
        }
    }
}

INLINE void add_tiles(const pt_type type, const bool is_exact, const weights w[2], const void *const *inputs, size_t index,
                      size_t tokens, destination to) {
    size_t t = 0;
    ROLLED for (; !FEW_LOOPS && t + TILE_TOKENS <= tokens; t += TILE_TOKENS) {
        __asm__("" ::: "memory"); /* or the compiler would hold the weights in registers, and spill the sums */
        add_tile(type, is_exact, TILE_TOKENS, w, inputs, index, t, to);
    }
    ROLLED for (; t < tokens; t++) {
        __asm__("" ::: "memory");
        add_tile(type, is_exact, 1, w, inputs, index, t, to);
    }
}

/* Not inlined, so that a long type has one copy for all its parts. */
INLINE void add_part(const pt_type type, const weights w[2], const void *const *inputs, size_t index, size_t tokens,
                     vf sums[][2]) {
    add_tiles(type, false, w, inputs, index, tokens, (destination){.sums = sums});
}
#define QUANTISED_TYPES(X, ...) PT_QUANTISED_TILE_TYPES(X, __VA_ARGS__) X(PT_Q2, __VA_ARGS__) PT_LONG_TYPES(X, __VA_ARGS__)
DEFINE_EACH(QUANTISED_TYPES, add_part,
            (const weights w[2], const void *const *inputs, size_t index, size_t tokens, vf sums[restrict][2]),
            w, inputs, index, tokens, sums)

/* Strip s of a tile lies in one panel, or in the next. */
INLINE const uint8_t *panel_of(const uint8_t *first, size_t stride, int s) { return first + s / STRIPS * stride; }

/* sums[t] = a tile's rows x inputs[t] */
INLINE void multiply_batch_of(const pt_type type, const uint8_t *panels, size_t stride, size_t cols,
                              const void *const *inputs, size_t tokens, vf sums[][2]) {
    const size_t bytes = pt_block_bytes(type), parts = pt_block_cols(type) / PT_BLOCK;
    const int in_step = pt_is_long(type) ? parts_in_step(type) : 1, steps = (int)parts / in_step;
    memset(sums, 0, tokens * sizeof *sums);
    for (size_t b = 0; b * pt_block_cols(type) < cols; b++) {
        const uint8_t *block = panels + b * bytes;
        vf factors[2][8][4];
        for (int s = 0; s < 2 && pt_is_long(type); s++)
            long_factors(type, panel_of(block, stride, s), s % STRIPS, factors[s]);
        ROLLED for (int step = 0; step < steps; step++) {
            UNROLL for (int i = 0; i < in_step; i++) {
                const size_t part = (size_t)(in_step * step + i);
                weights w[2];
                ROLLED for (int s = 0; s < 2; s++) {
                    const uint8_t *own = panel_of(block, stride, s);
                    prefetch(own, 2 / STRIPS * stride + part * (bytes / parts), bytes / parts); /* the next tile's */
                    if (pt_is_long(type)) {
                        long_levels(type, own, s % STRIPS, step, i, w[s].levels);
                        memcpy(w[s].factors, factors[s][part], factor_count(type) * sizeof(vf));
                    } else {
                        w[s] = unpack(type, own, s % STRIPS);
                    }
                }
                CALL_ONE(QUANTISED_TYPES, type, add_part, w, inputs, parts * b + part, tokens, sums)
            }
        }
    }
}

DEFINE_EACH(QUANTISED_TYPES, multiply_batch_of,
            (const uint8_t *panels, size_t stride, size_t cols, const void *const *inputs, size_t tokens, vf sums[][2]),
            panels, stride, cols, inputs, tokens, sums)

/* The panels that fill whole tiles. */
INLINE size_t tiled_panels(size_t panel_count) { return panel_count - panel_count % (TILE_ROWS / PT_PANEL); }

static void product_batch(pt_type type, const uint8_t *panels, size_t stride, size_t panel_count, size_t cols,
                          const void *const *inputs, size_t tokens, float *const *outputs, size_t first_row) {
    for (size_t row = 0; row < panel_count * PT_PANEL; row += TILE_ROWS) {
        vf sums[BATCH][2];
        CALL_ONE(QUANTISED_TYPES, type, multiply_batch_of, panels + row / PT_PANEL * stride, stride, cols, inputs, tokens, sums)
        for (size_t t = 0; t < tokens; t++) memcpy(outputs[t] + first_row + row, sums[t], sizeof *sums);
    }
}

/* For panels of a single block, whose one rounding has GRID as its addend. */
INLINE void accumulate_blocks_of(const pt_type type, const uint8_t *panels, size_t panel_count, const void *const *inputs,
                                 size_t tokens, double *const *sums) {
    const size_t bytes = pt_block_bytes(type);
    for (size_t row = 0; row < panel_count * PT_PANEL; row += TILE_ROWS) {
        weights w[2];
        ROLLED for (int s = 0; s < 2; s++) {
            const uint8_t *block = panel_of(panels + row / PT_PANEL * bytes, bytes, s);
            prefetch(block, pt_min(panel_count * bytes, PREFETCH_BYTES), bytes);
            w[s] = unpack(type, block, s % STRIPS);
        }
        __asm__("" : "+m"(w)); /* so that they lie in memory */
        add_tiles(type, true, w, inputs, 0, tokens, (destination){.exact = sums, .row = row});
    }
}

DEFINE_EACH(PT_QUANTISED_TILE_TYPES, accumulate_blocks_of,
            (const uint8_t *panels, size_t panel_count, const void *const *inputs, size_t tokens, double *const *sums),
            panels, panel_count, inputs, tokens, sums)

static void accumulate_batch(pt_type type, const uint8_t *panels, size_t panel_count, size_t cols,
                             const void *const *inputs, size_t tokens, double *const *sums) {
    if (cols == PT_BLOCK) {
        CALL_ONE(PT_QUANTISED_TILE_TYPES, type, accumulate_blocks_of, panels, panel_count, inputs, tokens, sums)
        return;
    }
    const size_t stride = pt_panel_bytes(type, cols);
    for (size_t row = 0; row < panel_count * PT_PANEL; row += TILE_ROWS) {
        vf terms[BATCH][2];
        CALL_ONE(QUANTISED_TYPES, type, multiply_batch_of, panels + row / PT_PANEL * stride, stride, cols, inputs, tokens, terms)
        for (size_t t = 0; t < tokens; t++)
            UNROLL for (int s = 0; s < 2; s++) add_to(sums[t] + row + s * LANES, terms[t][s] + GRID - GRID);
    }
}
