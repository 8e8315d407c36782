/* Dot products of unpacked weights with quantised inputs. */

/* Levels that fill a byte keep their sign, unless the instruction set takes any byte without one. */
INLINE bool keeps_sign(const pt_type type) { return pt_types[type].top > 127 && !BYTE_BIAS; }

/* Whether the input's offset takes the bias out of a dot product. */
INLINE bool has_offset(const pt_type type) { return pt_types[type].bias && !pt_types[type].split && !keeps_sign(type); }

/* How many of `count` words can be summed before their products could overflow 16 bits. */
INLINE int words_in_step(const pt_type type, const int count) {
    const int top = pt_types[type].top;
    return top < 16 || BYTE_BIAS ? count : top < 32 ? 4 : top < 64 ? 2 : 1;
}

/* `count` words of levels by as many of inputs. */
INLINE vi dot_levels(const pt_type type, const vi *levels, const vi *x, const int count) {
#if !BYTE_BIAS
    if (keeps_sign(type)) return dot_q8(levels, x);
#endif
    const int step = words_in_step(type, count);
    vi dot = dot_small(levels, x, step);
    UNROLL for (int j = step; j < count; j += step) dot += dot_small(levels + j, x + j, step);
    return dot;
}

/* All 32 columns, with the bias taken out. */
INLINE vi dot_whole(const pt_type type, const vi levels[8], const vi x[8], vi offsets) {
    return has_offset(type) ? dot_levels(type, levels, x, 8) + offsets : dot_levels(type, levels, x, 8);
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
