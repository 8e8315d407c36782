/* Products of panels of K-quants. */

INLINE vf k_add_part(const pt_type type, const vi levels[8], const vf factors[2],
                     const pt_block *input, vf sum) {
    vi x[8];
    UNROLL for (int j = 0; j < 8; j++) x[j] = splat_word(input->values + 4 * j);
    vf term = {0};
    if (type == PT_Q6_K) {
        UNROLL for (int j = 0; j < 8; j += 4) {
            const vi dot = dot_small(levels + j, x + j, 2) + dot_small(levels + j + 2, x + j + 2, 2);
            const vf offset = splat(input->sums[j / 4]);
            term = fused(factors[j / 4], fused(to_float(dot), splat(input->scale), offset), term);
        }
        return sum + term;
    }
    const vi dot = type == PT_Q4_K ? dot_small(levels, x, 8)
                                   : dot_small(levels, x, 4) + dot_small(levels + 4, x + 4, 4);
    term = factors[1] * (input->sums[0] + input->sums[1]);
    return sum + fused(to_float(dot), factors[0] * input->scale, term);
}

/* sums[s][t] += one panel by T tokens. */
INLINE void k_multiply(const pt_type type, const int T, const uint8_t *panel, size_t cols,
                       const void *const *inputs, vf sums[STRIPS][4]) {
    const size_t bytes = pt_block_bytes(type);
    for (size_t b = 0; b * PT_GROUP < cols; b++) {
        const uint8_t *block = panel + b * bytes;
        for (int s = 0; s < STRIPS; s++) {
            vf factors[8][2];
            k_factors(type, block, s, factors);
            for (int half = 0; half < 2; half++) {
                UNROLL for (int quarter = 0; quarter < 4; quarter++) {
                    const size_t part = (size_t)(4 * half + quarter);
                    if (s == 0) prefetch(block, 2 * bytes + part * (bytes / 8), bytes / 8);
                    vi levels[8];
                    k_levels(type, block, s, half, quarter, levels);
                    UNROLL for (int t = 0; t < T; t++)
                        sums[s][t] = k_add_part(type, levels, factors[part],
                                                (const pt_block *)inputs[t] + 8 * b + part, sums[s][t]);
                }
            }
        }
    }
}
