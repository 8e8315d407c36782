/* The long blocks whose weights are entries of a codebook: 8 columns to an entry, or 4 in iq3. */

/* An iq1_m block's scale lies in the top four bits of its last four 16-bit values. */
INLINE vf iq1_m_scales(const uint8_t *block, size_t strip) {
    const vu low = block_word(PT_IQ1_M, block, strip, 12), high = block_word(PT_IQ1_M, block, strip, 13);
    return from_half_bits((low >> 12 & 0xf) | (low >> 24 & 0xf0) | (high >> 4 & 0xf00) | (high >> 16 & 0xf000));
}

/* Every factor is the block's scale times 2 * code + 1, over a power of two. */
INLINE void codebook_factors(const pt_type type, const uint8_t *block, size_t strip, vf factors[8][4]) {
    const float unit = type == PT_IQ3_S ? 1 : type == PT_IQ3_XXS ? 0.25f : 0.125f;
    const vf scale = unit * (type == PT_IQ1_M ? iq1_m_scales(block, strip) : block_half(block, strip, 0));
    const int each = 1 + pt_types[type].split, count = 8 * each;
    UNROLL for (int i = 0; i < count; i++) {
        const vu code = type == PT_IQ1_S     ? block_field(type, block, strip, 8, 4, 4 * i + 3) & 7
                        : type == PT_IQ1_M   ? block_field(type, block, strip, 12, 16, i / 4) >> i % 4 * 3 & 7
                        : type == PT_IQ2_XXS ? block_word(type, block, strip, 2 * i + 1) >> 28
                        : type == PT_IQ2_XS  ? block_field(type, block, strip, 16, 4, i)
                        : type == PT_IQ2_S   ? block_field(type, block, strip, 18, 4, i)
                        : type == PT_IQ3_XXS ? block_word(type, block, strip, 16 + i) >> 28
                                             : block_field(type, block, strip, 26, 4, i);
        factors[i / each][i % each] = fused(to_float((vi)code), scale + scale, scale);
    }
}

/* Fills the top bit of each byte, so that it has an even number of ones. */
INLINE vu with_parity(vu sevens) {
    vu parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    return sevens | ((parity ^ parity << 1) & 0x80808080);
}

/* A bit for each of a part's columns, set where the weight is negative. */
INLINE vu codebook_signs(const pt_type type, const uint8_t *block, size_t strip, int part) {
    if (type == PT_IQ2_S || type == PT_IQ3_S) return block_word(type, block, strip, (type == PT_IQ2_S ? 8 : 18) + part);
    const vu word = block_word(type, block, strip, type == PT_IQ3_XXS ? 16 + part : 2 * part + 1);
    if (type != PT_IQ2_XS)
        return with_parity((word & 0x7f) | (word << 1 & 0x7f00) | (word << 2 & 0x7f0000) | (word << 3 & 0x7f000000));
    const vu first = block_word(type, block, strip, 2 * part);
    return with_parity((first >> 9 & 0x7f) | (first >> 17 & 0x7f00) | (word << 7 & 0x7f0000) | (word >> 1 & 0x7f000000));
}

/* The bits that a part keeps apart from the low bytes of its indices. */
INLINE vu high_bits(const pt_type type, const uint8_t *block, size_t strip, int part) {
    return type == PT_IQ1_S || type == PT_IQ1_M ? block_field(type, block, strip, 8, 16, part)
                                                : block_field(type, block, strip, 16, 8, part);
}

/* Entry k of a part, as codebooks.c lays it out. */
INLINE vu codebook_entry(const pt_type type, const uint8_t *block, size_t strip, int part, const int k) {
    const bool one_word = type == PT_IQ1_S || type == PT_IQ1_M || type == PT_IQ2_S;
    vu index = type == PT_IQ2_XS ? block_field(type, block, strip, 2 * part, 16, k)
                                 : block_field(type, block, strip, one_word ? part : 2 * part, 8, k);
    if (one_word || type == PT_IQ3_S) {
        const int apart = type == PT_IQ1_M ? 4 : type == PT_IQ1_S ? 3 : type == PT_IQ2_S ? 2 : 1;
        const vu high = high_bits(type, block, strip, part);
        index |= (apart * k > 8 ? high >> (apart * k - 8) : high << (8 - apart * k)) & (pt_types[type].entries - 256u);
    }
    return gather(pt_codebooks[type - PT_IQ1_S].words, type == PT_IQ2_XS ? index & 511 : index);
}

/* The three sizes of an iq2 weight, plus the bias. */
static const uint8_t iq2_levels[16] = {43 + 8, 43 + 25, 43 + 43};

#if LANES == 16
#include "permute_codebook.h"
#endif

/* The levels of an iq2 or iq3 part's weights, as if all were positive. */
INLINE void positive_levels(const pt_type type, const uint8_t *block, size_t strip, int part, vu levels[8]) {
#if LANES == 16
    if (pt_types[type].entries <= PT_FEW_ENTRIES) {
        permuted_levels(type, block, strip, part, levels);
        return;
    }
#endif
    if (type == PT_IQ3_XXS || type == PT_IQ3_S) {
        UNROLL for (int k = 0; k < 8; k++) levels[k] = codebook_entry(type, block, strip, part, k);
        return;
    }
    UNROLL for (int k = 0; k < 4; k++) {
        const vu entry = codebook_entry(type, block, strip, part, k);
        UNROLL for (int j = 0; j < 2; j++) levels[2 * k + j] = (vu)look_up(iq2_levels, entry >> 4 * j & 0x0f0f0f0f);
    }
}

/* iq3_s has only even levels, so taking them from its top of 30 just flips bits, which is cheaper. */
INLINE vu negated(const pt_type type, vu levels) {
    const unsigned_octets bytes = (unsigned_octets)levels;
    return (vu)(type == PT_IQ3_S ? pt_types[type].top ^ bytes : pt_types[type].top - bytes);
}

INLINE void codebook_levels(const pt_type type, const uint8_t *block, size_t strip, int part, vi levels[8]) {
    if (type == PT_IQ1_S || type == PT_IQ1_M) {
        /* In eighths: -8, 0 or 8, and then one more, or one less where a bit says so. */
        const vu above = ~high_bits(type, block, strip, part);
        UNROLL for (int k = 0; k < 4; k++) {
            const vu entry = codebook_entry(type, block, strip, part, k);
            const vu shift = repeat_byte(above >> (type == PT_IQ1_S ? 14 : 4 * k + 2) & 2, 0);
            levels[2 * k] = (vi)((entry << 3 & 0x18181818) | shift);
            levels[2 * k + 1] = (vi)((entry >> 1 & 0x18181818) | shift);
        }
        return;
    }
    const vu signs = codebook_signs(type, block, strip, part);
    vu positive[8];
    positive_levels(type, block, strip, part, positive);
    UNROLL for (int j = 0; j < 8; j++) levels[j] = (vi)choose_bytes(signs, j, negated(type, positive[j]), positive[j]);
}
