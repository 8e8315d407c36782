/* Products with single rows scattered through memory: the kernels of neuron records. */

INLINE float row_dot(const pt_type type, const uint8_t *row, const uint8_t *ahead, size_t cols,
                     const void *input) {
    vf sums[4] = {{0}};
    if (type == PT_F16) {
        for (size_t c = 0; c < cols; c += PT_BLOCK) {
            prefetch(ahead, 2 * c, 2 * PT_BLOCK);
            UNROLL for (int i = 0; i < PT_BLOCK / LANES; i++) {
                const size_t at = c + i * LANES;
                sums[i % 4] = fused(widen(row + 2 * at), load((const float *)input + at), sums[i % 4]);
            }
        }
        return sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
    }
    for (size_t g = 0; g * PT_GROUP < cols; g++) {
        const pt_group *group = (const pt_group *)input + g;
        prefetch(ahead, g * pt_block_bytes(type), pt_block_bytes(type));
        UNROLL for (int s = 0; s < STRIPS; s++) {
            const weights w = unpack(type, row + g * pt_block_bytes(type), s);
            vi x[8];
            UNROLL for (int j = 0; j < 8; j++) x[j] = load_ints(group->values[j][s * LANES]);
            sums[0] = add_dot(type, &w, x, load_ints(group->offsets + s * LANES),
                              load(group->scales + s * LANES), sums[0]);
        }
    }
    return sum_lanes(sums[0]);
}

INLINE void row_dots_of(const pt_type type, const uint8_t *const *rows, const uint8_t *const *ahead,
                        size_t count, size_t cols, const void *input, float *outputs) {
    for (size_t i = 0; i < count; i++) outputs[i] = row_dot(type, rows[i], ahead[i], cols, input);
}

static void row_dots(pt_type type, const uint8_t *const *rows, const uint8_t *const *ahead,
                     size_t count, size_t cols, const void *input, float *outputs) {
    FOR_ROW_TYPE(type, row_dots_of, rows, ahead, count, cols, input, outputs)
}

INLINE void add_term(double *sums, vf term) { add_to(sums, term + GRID - GRID); }

INLINE void half_row_sums(const uint8_t *const *rows, const uint8_t *const *ahead, size_t count,
                          size_t cols, const float *factors, double *sums) {
    for (size_t c = 0; c < cols; c += PT_BLOCK) {
        vf terms[PT_BLOCK / LANES] = {{0}};
        for (size_t r = 0; r < count; r++) {
            prefetch(ahead[r], 2 * c, 2 * PT_BLOCK);
            UNROLL for (int i = 0; i < PT_BLOCK / LANES; i++)
                terms[i] = fused(widen(rows[r] + 2 * (c + i * LANES)), splat(factors[r]), terms[i]);
        }
        UNROLL for (int i = 0; i < PT_BLOCK / LANES; i++) add_term(sums + c + i * LANES, terms[i]);
    }
}

/* One strip of the group at byte `at` of each row. A weight is masked out where it lies in its
 * 32-bit lane, not shifted down; its place value and its bias are taken out of the sum once. */
INLINE void strip_sums(const pt_type type, const uint8_t *const *rows, size_t count, size_t at,
                       int strip, const float *factors, double *sums) {
    const int bits = type == PT_Q8_0 ? 8 : 4, fields = 32 / bits;
    vf scaled[PT_ROWS], bias = {0};
    for (size_t r = 0; r < count; r++) {
        scaled[r] = strip_scales(rows[r] + at, strip) * factors[r];
        bias -= scaled[r] * (float)(1 << (bits - 1));
    }
    for (int j = 0; j < bits; j++) {
        vf terms[8] = {{0}};
        for (size_t r = 0; r < count; r++) {
            vu packed = (vu)load_ints(strip_bytes(rows[r] + at, strip, j));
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
        for (size_t r = 0; r < count; r++) prefetch(ahead[r], at, pt_block_bytes(type));
        for (int s = 0; s < STRIPS; s++)
            strip_sums(type, rows, count, at, s, factors, sums + g * PT_GROUP);
    }
}

static void row_sums(pt_type type, const uint8_t *const *rows, const uint8_t *const *ahead,
                     size_t count, size_t cols, const float *factors, double *sums) {
    FOR_ROW_TYPE(type, row_sums_of, rows, ahead, count, cols, factors, sums)
}
