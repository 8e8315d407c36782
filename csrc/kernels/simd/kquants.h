/* Panels of K-quants. A block of 256 columns is 8 parts of 32, each with small integer scales. */

/* One strip of a block: the word at `index` of each of its rows. */
INLINE vu k_word(const pt_type type, const uint8_t *block, int strip, int index) {
    const int halves = type == PT_Q6_K ? 1 : 2;
    return (vu)load_ints(block + 2 * PT_PANEL * halves + 32 * index + 4 * LANES * strip);
}

INLINE vf k_byte(vu word, const int index) { return to_float((vi)(word << (24 - 8 * index)) >> 24); }

/* In q6_k, the scales of each part's two halves. Otherwise its scale, and minus its minimum. */
INLINE void k_factors(const pt_type type, const uint8_t *block, int strip, vf factors[8][2]) {
    const vf scale = widen(block + 2 * LANES * strip);
    if (type == PT_Q6_K) {
        UNROLL for (int i = 0; i < 16; i++)
            factors[i / 2][i % 2] = scale * k_byte(k_word(type, block, strip, 48 + i / 4), i % 4);
        return;
    }
    const vf scales[2] = {scale, -widen(block + 2 * PT_PANEL + 2 * LANES * strip)};
    UNROLL for (int kind = 0; kind < 2; kind++) {
        /* Six bits each: the first four parts' lie whole, and the others' in two pieces. */
        const vu own = k_word(type, block, strip, kind), shared = k_word(type, block, strip, 2);
        const vu words[2] = {own & 0x3f3f3f3f, (shared >> 4 * kind & 0x0f0f0f0f) | (own >> 2 & 0x30303030)};
        UNROLL for (int part = 0; part < 8; part++)
            factors[part][kind] = scales[kind] * k_byte(words[part / 4], part % 4);
    }
}

/* The unsigned levels of part 4 * half + quarter, a byte each. */
INLINE void k_levels(const pt_type type, const uint8_t *block, int strip, int half, const int quarter,
                     vi levels[8]) {
    UNROLL for (int j = 0; j < 8; j++) {
        vu level;
        if (type == PT_Q6_K) {
            const vu low = k_word(type, block, strip, 16 * half + 8 * (quarter % 2) + j);
            const vu high = k_word(type, block, strip, 32 + 8 * half + j);
            level = (low >> 4 * (quarter / 2) & 0x0f0f0f0f) |
                    ((quarter == 3 ? high >> 2 : high << (4 - 2 * (quarter % 3))) & 0x30303030);
        } else {
            const int first = (type == PT_Q5_K ? 11 : 3) + 16 * half + 8 * (quarter / 2);
            level = k_word(type, block, strip, first + j) >> 4 * (quarter % 2) & 0x0f0f0f0f;
            if (type == PT_Q5_K) {
                const vu high = k_word(type, block, strip, 3 + j);
                level |= (half ? high >> quarter : high << (4 - quarter)) & 0x10101010;
            }
        }
        levels[j] = (vi)level;
    }
}

INLINE vf k_add_part(const pt_type type, const vi levels[8], const vf factors[2],
                     const pt_block *input, vf sum) {
    vi x[8];
    UNROLL for (int j = 0; j < 8; j++) x[j] = splat_word(input->values + 4 * j);
    vf term = {0};
    if (type == PT_Q6_K) {
        UNROLL for (int j = 0; j < 8; j += 4) {
            const vi dot = dot_small(levels + j, x + j, 2) + dot_small(levels + j + 2, x + j + 2, 2);
            const vf offset = splat(-32 * input->sums[j / 4]);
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
