/* Products with pruned matrices. */

INLINE float compressed_row(const pt_pruned *m, size_t first, size_t last, const float *x) {
    vf sum = {0};
    for (size_t at = first; at < last; at += LANES) {
        prefetch(m->values + at, PREFETCH_BYTES, 1);
        prefetch(m->columns + at, PREFETCH_BYTES, 1);
        vf picked;
        UNROLL for (int i = 0; i < LANES; i++) picked[i] = x[m->columns[at + i]];
        sum = fused(widen(m->values + at), picked, sum);
    }
    return sum_lanes(sum);
}

INLINE void add_entry(const pt_pruned *m, size_t at, const float *x, vf sums[16 / LANES]) {
    typedef float four __attribute__((vector_size(16)));
    four part;
    memcpy(&part, x + 4 * (size_t)m->columns[at], sizeof part);
    vf repeated;
    UNROLL for (int i = 0; i < LANES; i++) repeated[i] = part[i % 4];
    UNROLL for (int i = 0; i < 16 / LANES; i++)
        sums[i] = fused(widen(m->values + 16 * at + LANES * i), repeated, sums[i]);
}

/* Two sets of sums, since a float sum waits on the one before it. */
INLINE void block_rows(const pt_pruned *m, size_t first, size_t last, const float *x, float out[4]) {
    vf even[16 / LANES] = {{0}}, odd[16 / LANES] = {{0}};
    for (size_t at = first; at < last; at += 2) {
        prefetch(m->values + 16 * at, PREFETCH_BYTES, 1);
        add_entry(m, at, x, even);
        if (at + 1 < last) add_entry(m, at + 1, x, odd);
    }
    float sums[16];
    UNROLL for (int i = 0; i < 16 / LANES; i++) store(sums + LANES * i, even[i] + odd[i]);
    UNROLL for (int r = 0; r < 4; r++) out[r] = sums[4 * r] + sums[4 * r + 1] + sums[4 * r + 2] + sums[4 * r + 3];
}

static void pruned_product(const pt_pruned *matrix, size_t begin, size_t end, const float *x, float *out) {
    const pt_pruned m = *matrix;
    for (size_t row = begin; row < end; row++) {
        if (m.side == 1) out[row] = compressed_row(&m, m.starts[row], m.starts[row + 1], x);
        else block_rows(&m, m.starts[row], m.starts[row + 1], x, out + 4 * row);
    }
}
