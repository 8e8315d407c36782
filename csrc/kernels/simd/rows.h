/* Products with single rows scattered through memory: the kernels of neuron records. */

/* Into the second-level cache: for scattered rows, that is faster than into the first. */
INLINE void fetch(const uint8_t *row, size_t offset, size_t bytes) {
    UNROLL for (size_t at = 0; at < bytes; at += 64)
        __builtin_prefetch((const void *)((uintptr_t)row + offset + at), 0, 2);
}

/* All the rows advance together, since memory is faster as several streams than as one. */
INLINE void row_dots_of(const pt_type type, const uint8_t *const *rows, const uint8_t *const *ahead,
                        size_t count, size_t cols, const void *input, float *outputs) {
    vf sums[PT_ROWS] = {{0}};
    for (size_t c = 0; c < cols && type == PT_F16; c += PT_BLOCK) {
        for (size_t r = 0; r < count; r++) {
            fetch(ahead[r], 2 * c, 2 * PT_BLOCK);
            UNROLL for (size_t at = 0; at < PT_BLOCK; at += LANES)
                sums[r] = fused(widen(rows[r] + 2 * (c + at)), load((const float *)input + c + at), sums[r]);
        }
    }
    for (size_t g = 0; g * PT_GROUP < cols && type != PT_F16; g++) {
        const pt_group *group = (const pt_group *)input + g;
        UNROLL for (int s = 0; s < STRIPS; s++) {
            vi x[8];
            UNROLL for (int j = 0; j < 8; j++) x[j] = load_ints(group->values[j][s * LANES]);
            for (size_t r = 0; r < count; r++) {
                if (s == 0) fetch(ahead[r], g * pt_block_bytes(type), pt_block_bytes(type));
                const weights w = unpack(type, rows[r] + g * pt_block_bytes(type), s);
                const vi dot = dot_whole(type, w.levels, x, load_ints(group->offsets + s * LANES));
                sums[r] = fused(to_float(dot), w.factors[0] * load(group->scales + s * LANES), sums[r]);
            }
        }
    }
    for (size_t r = 0; r < count; r++) outputs[r] = sum_lanes(sums[r]);
}

static void row_dots(pt_type type, const uint8_t *const *rows, const uint8_t *const *ahead,
                     size_t count, size_t cols, const void *input, float *outputs) {
    FOR_TYPE(PT_ROW_TYPES, type, row_dots_of, rows, ahead, count, cols, input, outputs)
}

INLINE void add_term(double *sums, vf term) { add_to(sums, term + GRID - GRID); }

/* The same part of the two rows that are fetched while row `r` is summed. */
INLINE void fetch_two(const uint8_t *const *ahead, size_t r, size_t offset) {
    fetch(ahead[r], offset, 64);
    fetch(ahead[PT_ROWS + r], offset, 64);
}

INLINE void half_row_sums(const uint8_t *const *rows, const uint8_t *const *ahead, size_t count,
                          size_t cols, const float *factors, double *sums) {
    for (size_t c = 0; c < cols; c += PT_BLOCK) {
        vf terms[PT_BLOCK / LANES] = {{0}};
        for (size_t r = 0; r < count; r++) {
            fetch_two(ahead, r, 2 * c);
            UNROLL for (int i = 0; i < PT_BLOCK / LANES; i++)
                terms[i] = fused(widen(rows[r] + 2 * (c + i * LANES)), splat(factors[r]), terms[i]);
        }
        UNROLL for (int i = 0; i < PT_BLOCK / LANES; i++) add_term(sums + c + i * LANES, terms[i]);
    }
}

/* One strip of the group at byte `at` of each row. A weight is masked out where it lies in its
 * 32-bit lane, not shifted down; its place value and its bias are taken out of the sum once. */
INLINE void strip_sums(const pt_type type, const uint8_t *const *rows, const uint8_t *const *ahead,
                       size_t count, size_t at, int strip, const float *factors, double *sums) {
    const int bits = type == PT_Q8_0 ? 8 : 4, fields = 32 / bits;
    vf scaled[PT_ROWS], bias = {0};
    for (size_t r = 0; r < count; r++) {
        scaled[r] = strip_halves(rows[r] + at, strip) * factors[r];
        bias -= scaled[r] * (float)(1 << (bits - 1));
    }
    for (int j = 0; j < bits; j++) {
        vf terms[8] = {{0}};
        for (size_t r = 0; r < count; r++) {
            if (strip == 0 && 64 * (size_t)j < pt_block_bytes(type)) fetch_two(ahead, r, at + 64 * (size_t)j);
            vu packed = block_word(type, rows[r] + at, strip, j);
            if (type == PT_Q8_0) packed ^= 0x80808080;
            UNROLL for (int k = 0; k < fields; k++) {
                const vu field = k == fields - 1 ? packed >> (32 - bits)
                                                 : packed & (((1u << bits) - 1) << k * bits);
                terms[k] = fused(to_float((vi)field), scaled[r], terms[k]);
            }
        }
        UNROLL for (int k = 0; k < fields; k++) {
            const float place = k == fields - 1 ? 1 : 1.0f / (float)(1u << k * bits);
            const int column = 4 * j + (type == PT_Q8_0 ? k : k / 2 + k % 2 * 16);
            add_term(sums + column * 8 + strip * LANES, fused(terms[k], splat(place), bias));
        }
    }
}

INLINE void row_sums_of(const pt_type type, const uint8_t *const *rows, const uint8_t *const *ahead,
                        size_t count, size_t cols, const float *factors, double *sums) {
    if (type == PT_F16) {
        half_row_sums(rows, ahead, count, cols, factors, sums);
        return;
    }
    for (size_t g = 0; g * PT_GROUP < cols; g++) {
        const size_t at = g * pt_block_bytes(type);
        for (int s = 0; s < STRIPS; s++)
            strip_sums(type, rows, ahead, count, at, s, factors, sums + g * PT_GROUP);
    }
}

static void row_sums(pt_type type, const uint8_t *const *rows, const uint8_t *const *ahead,
                     size_t count, size_t cols, const float *factors, double *sums) {
    FOR_TYPE(PT_ROW_TYPES, type, row_sums_of, rows, ahead, count, cols, factors, sums)
}
