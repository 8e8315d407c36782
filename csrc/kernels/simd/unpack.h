/* Turns one strip of a quantised block into a byte for each weight, and its scales. */

typedef struct {
    vi values[8];
    vf scales;
} weights;

/* The word at `index` of each of a strip's rows, in a block of 32 columns. */
INLINE vu block_word(const pt_type type, const uint8_t *block, size_t strip, int index) {
    return strip_words(block + (type == PT_MXFP4 ? 1 : 2) * PT_PANEL + 32 * index, strip);
}

/* Twice the value of each code, plus pt_level_bias. */
static const uint8_t mxfp4_levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* 2^(exponent - 128). Past 2^31, the packer accepts only blocks of zeros, so the scale stops there:
 * an infinite product of scales would turn those zeros into NaN. */
INLINE vf mxfp4_scales(vu exponents) {
    const vf negated = (vf)(exponents << 23 | 0x80000000);
    return larger(larger(negated, splat(-0x1p32f)) * -0.5f, splat(0x1p-128f));
}

INLINE weights unpack(const pt_type type, const uint8_t *block, size_t strip) {
    weights w;
    w.scales = type == PT_MXFP4 ? mxfp4_scales(strip_bytes(block, strip)) : strip_halves(block, strip);
    if (type == PT_Q8_0) {
        UNROLL for (int j = 0; j < 8; j++) w.values[j] = (vi)block_word(type, block, strip, j);
        return w;
    }
    if (type == PT_Q2) {
        UNROLL for (int j = 0; j < 8; j++)
            w.values[j] = (vi)(block_word(type, block, strip, j % 2) >> 2 * (j / 2) & 0x03030303);
        return w;
    }
    UNROLL for (int j = 0; j < 4; j++) {
        const vu packed = block_word(type, block, strip, j), low = packed & 0x0f0f0f0f, high = packed >> 4 & 0x0f0f0f0f;
        w.values[j] = type == PT_MXFP4 ? look_up(mxfp4_levels, low) : (vi)low;
        w.values[j + 4] = type == PT_MXFP4 ? look_up(mxfp4_levels, high) : (vi)high;
    }
    return w;
}

/* A K-quant's block of 256 columns is 8 parts of 32, each with small integer scales. This is the word
 * at `index` of each of a strip's rows. */
INLINE vu k_word(const pt_type type, const uint8_t *block, size_t strip, int index) {
    const int halves = type == PT_Q6_K ? 1 : 2;
    return strip_words(block + 2 * PT_PANEL * halves + 32 * index, strip);
}

INLINE vf k_byte(vu word, const int index) { return to_float((vi)(word << (24 - 8 * index)) >> 24); }

/* In q6_k, the scales of each part's two halves. Otherwise its scale, and minus its minimum. */
INLINE void k_factors(const pt_type type, const uint8_t *block, size_t strip, vf factors[8][2]) {
    const vf scale = strip_halves(block, strip);
    if (type == PT_Q6_K) {
        UNROLL for (int i = 0; i < 16; i++)
            factors[i / 2][i % 2] = scale * k_byte(k_word(type, block, strip, 48 + i / 4), i % 4);
        return;
    }
    const vf scales[2] = {scale, -strip_halves(block + 2 * PT_PANEL, strip)};
    UNROLL for (int kind = 0; kind < 2; kind++) {
        /* Six bits each: the first four parts' lie whole, and the others' in two pieces. */
        const vu own = k_word(type, block, strip, kind), shared = k_word(type, block, strip, 2);
        const vu words[2] = {own & 0x3f3f3f3f, (shared >> 4 * kind & 0x0f0f0f0f) | (own >> 2 & 0x30303030)};
        UNROLL for (int part = 0; part < 8; part++)
            factors[part][kind] = scales[kind] * k_byte(words[part / 4], part % 4);
    }
}

/* The unsigned levels of part 4 * half + quarter, a byte each. */
INLINE void k_levels(const pt_type type, const uint8_t *block, size_t strip, int half, const int quarter,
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
