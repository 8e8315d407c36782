/* Turns one strip of a block of 32 columns into a byte for each weight, and its factors. */

/* 32 columns of a strip. The factors are a scale, or one for each half in a split type, and then as
 * many minima where the type has them. */
typedef struct {
    vi levels[8];
    vf factors[4];
} weights;

INLINE int factor_count(const pt_type type) { return (1 + pt_types[type].split) * (1 + pt_types[type].minima); }

/* The word at `index` of each of a strip's rows, counted from the end of the block's fields. */
INLINE vu block_word(const pt_type type, const uint8_t *block, size_t strip, int index) {
    return strip_words(block + (type == PT_MXFP4 ? 1 : 2 * pt_types[type].fields) * PT_PANEL + 32 * index, strip);
}

INLINE vf block_half(const uint8_t *block, size_t strip, const int index) {
    return strip_halves(block + 2 * PT_PANEL * index, strip);
}

/* One column of an f16 or bf16 panel. */
INLINE vf float_column(const pt_type type, const uint8_t *column, size_t strip) {
    return type == PT_F16 ? strip_halves(column, strip) : (vf)(strip_shorts(column, strip) << 16);
}

/* Twice the value of each code, plus the bias. */
static const uint8_t fp4_levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

#define LEVEL(value) (uint8_t)((value) + BYTE_BIAS)
static const uint8_t iq4_levels[16] = {
    LEVEL(-127), LEVEL(-104), LEVEL(-83), LEVEL(-65), LEVEL(-49), LEVEL(-35), LEVEL(-22), LEVEL(-10),
    LEVEL(1),    LEVEL(13),   LEVEL(25),  LEVEL(38),  LEVEL(53),  LEVEL(69),  LEVEL(89),  LEVEL(113),
};

/* The levels of the low (0) or the high (1) four bits of each byte. */
INLINE vi nibble_levels(const pt_type type, vu packed, const int high) {
    const vu codes = packed >> 4 * high & 0x0f0f0f0f;
    if (type == PT_MXFP4 || type == PT_NVFP4) return look_up(fp4_levels, codes);
    return type == PT_IQ4_NL || type == PT_IQ4_XS ? look_up(iq4_levels, codes) : (vi)codes;
}

/* 2^(exponent - 128). Past 2^31, a sound file has only blocks of zeros, so the scale stops there:
 * an infinite product of scales would turn those zeros into NaN. */
INLINE vf mxfp4_scales(vu exponents) {
    const vf negated = (vf)(exponents << 23 | 0x80000000);
    return larger(larger(negated, splat(-0x1p32f)) * -0.5f, splat(0x1p-128f));
}

INLINE weights unpack(const pt_type type, const uint8_t *block, size_t strip) {
    weights w;
    w.factors[0] = type == PT_MXFP4 ? mxfp4_scales(strip_bytes(block, strip)) : block_half(block, strip, 0);
    if (pt_types[type].minima) w.factors[1] = block_half(block, strip, 1);
    if (type == PT_Q8_0) {
        UNROLL for (int j = 0; j < 8; j++) w.levels[j] = (vi)(block_word(type, block, strip, j) ^ 0x01010101u * BYTE_BIAS);
        return w;
    }
    if (type == PT_Q2) {
        UNROLL for (int j = 0; j < 8; j++)
            w.levels[j] = (vi)(block_word(type, block, strip, j % 2) >> 2 * (j / 2) & 0x03030303);
        return w;
    }
    const bool five_bits = type == PT_Q5_0 || type == PT_Q5_1; /* the first word has each column's fifth */
    UNROLL for (int j = 0; j < 8; j++) {
        const vu low = (vu)nibble_levels(type, block_word(type, block, strip, five_bits + j % 4), j / 4);
        w.levels[j] = (vi)(five_bits ? choose_bytes(block_word(type, block, strip, 0), j, low | 0x10101010, low) : low);
    }
    return w;
}

/* A sum after 32 more columns. `dots` are their levels by the input: in a split type, one for each half,
 * and otherwise one that includes the input's offset. All instruction sets round as this does. */
INLINE vf add_scaled(const pt_type type, const vi dots[2], const vf factors[4], const pt_block *input, vf sum) {
    const vf dot = to_float(dots[0]), scale = splat(input->scale);
    if (pt_types[type].split && pt_types[type].minima) {
        const vf minima = fused(factors[3], splat(input->sums[1]), factors[2] * input->sums[0]);
        return sum + fused(fused(factors[1], to_float(dots[1]), factors[0] * dot), scale, minima);
    }
    if (pt_types[type].split) {
        const vf first = fused(factors[0], fused(dot, scale, splat(input->sums[0])), splat(0));
        return sum + fused(factors[1], fused(to_float(dots[1]), scale, splat(input->sums[1])), first);
    }
    const float total = input->sums[0] + input->sums[1];
    if (pt_types[type].minima) return sum + fused(dot, factors[0] * scale, factors[1] * total);
    if (type == PT_Q2) return fused(factors[0], fused(dot, scale, splat(-1.5f * total)), sum);
    return fused(dot, factors[0] * scale, sum);
}
