/* Dot products of unpacked weights with quantised inputs. */

/* `count` words of levels by as many of inputs, in as few steps as the type's levels allow. */
INLINE vi dot_levels(const pt_type type, const vi *levels, const vi *x, const int count) {
    const int top = pt_types[type].top, step = top < 16 ? count : top < 32 ? 4 : top < 64 ? 2 : 1;
    vi dot = dot_small(levels, x, step);
    UNROLL for (int j = step; j < count; j += step) dot += dot_small(levels + j, x + j, step);
    return dot;
}

/* All 32 columns, with the bias taken out. */
INLINE vi dot_whole(const pt_type type, const vi levels[8], const vi x[8], vi offsets) {
    if (pt_types[type].top > 127) return dot_q8(levels, x);
    return pt_types[type].bias ? dot_levels(type, levels, x, 8) + offsets : dot_levels(type, levels, x, 8);
}

INLINE vf add_block(const pt_type type, const vi levels[8], const vf factors[4], const pt_block *input, vf sum) {
    vi x[8], dots[2];
    UNROLL for (int j = 0; j < 8; j++) x[j] = splat_word(input->values + 4 * j);
    if (pt_types[type].split) {
        UNROLL for (int half = 0; half < 2; half++) dots[half] = dot_levels(type, levels + 4 * half, x + 4 * half, 4);
    } else {
        dots[0] = dots[1] = dot_whole(type, levels, x, splat_word(&input->offset));
    }
    return add_scaled(type, dots, factors, input, sum);
}
