/* Turns one strip of a long block into factors and levels, part by part. */

/* Field `index` of a run of them, each of so many bits, that starts at the word `first`. */
INLINE vu block_field(const pt_type type, const uint8_t *block, size_t strip, const int first, const int bits, int index) {
    return block_word(type, block, strip, first + index / (32 / bits)) >> index % (32 / bits) * bits & ((1u << bits) - 1);
}

#include "unpack_codebook.h"

INLINE vf signed_byte(vu word, const int index) { return to_float((vi)(word << (24 - 8 * index)) >> 24); }

/* q4_k and q5_k. Six bits each: the first four parts' lie whole, and the others' in two pieces. */
INLINE void scales_and_minima(const pt_type type, const uint8_t *block, size_t strip, vf factors[8][4]) {
    const vf scales[2] = {block_half(block, strip, 0), -block_half(block, strip, 1)};
    UNROLL for (int kind = 0; kind < 2; kind++) {
        const vu own = block_word(type, block, strip, kind), shared = block_word(type, block, strip, 2);
        const vu words[2] = {own & 0x3f3f3f3f, (shared >> 4 * kind & 0x0f0f0f0f) | (own >> 2 & 0x30303030)};
        UNROLL for (int part = 0; part < 8; part++)
            factors[part][kind] = scales[kind] * signed_byte(words[part / 4], part % 4);
    }
}

/* Half of a float with four bits of exponent, three of fraction and no sign. Its NaN counts as 0. */
INLINE vf nvfp4_scales(vu bytes) {
    return (vf)((vi)(from_half_bits((bytes & 0x7f) << 7) * 128) & (bytes != 0x7f));
}

/* Each part's factors, as `weights` has them. */
INLINE void long_factors(const pt_type type, const uint8_t *block, size_t strip, vf factors[8][4]) {
    if (pt_types[type].entries) {
        codebook_factors(type, block, strip, factors);
        return;
    }
    if (type == PT_Q4_K || type == PT_Q5_K) {
        scales_and_minima(type, block, strip, factors);
        return;
    }
    if (type == PT_NVFP4) {
        UNROLL for (int i = 0; i < 4; i++) factors[i / 2][i % 2] = nvfp4_scales(block_field(type, block, strip, 0, 8, i));
        return;
    }
    const vf scale = block_half(block, strip, 0);
    if (type == PT_Q2_K) {
        const vf minimum = -block_half(block, strip, 1);
        UNROLL for (int i = 0; i < 16; i++) {
            factors[i / 2][i % 2] = scale * to_float((vi)block_field(type, block, strip, 0, 4, 2 * i));
            factors[i / 2][2 + i % 2] = minimum * to_float((vi)block_field(type, block, strip, 0, 4, 2 * i + 1));
        }
    } else if (type == PT_Q3_K) {
        UNROLL for (int word = 0; word < 4; word++) {
            /* Six bits less 32, moved to the top of a signed byte. */
            const vu low = block_word(type, block, strip, 24 + word % 2) >> word / 2 * 4 & 0x0f0f0f0f;
            const vu high = block_word(type, block, strip, 26) >> 2 * word & 0x03030303;
            const vu bytes = (low << 2 | high << 6) ^ 0x80808080;
            UNROLL for (int i = 0; i < 4; i++) factors[2 * word + i / 2][i % 2] = scale * 0.25f * signed_byte(bytes, i);
        }
    } else if (type == PT_Q6_K) {
        UNROLL for (int i = 0; i < 16; i++)
            factors[i / 2][i % 2] = scale * signed_byte(block_word(type, block, strip, 48 + i / 4), i % 4);
    } else if (type == PT_IQ4_XS) {
        const vu high = strip_shorts(block + 2 * PT_PANEL, strip) << 4;
        UNROLL for (int part = 0; part < 8; part++)
            factors[part][0] = scale * to_float((vi)(block_field(type, block, strip, 0, 4, part) | (high >> 2 * part & 0x30)) - 32);
    } else {
        UNROLL for (int part = 0; part < 8; part++) factors[part][0] = scale;
    }
}

/* The four levels at word `at` of a tq1_0 block's 64. A byte is a fraction with up to five digits in
 * base 3, and its runs of 8, 4 and 1 words each give all their first digits first. */
INLINE vu ternary_levels(const uint8_t *block, size_t strip, int at) {
    static const uint16_t powers[] = {1, 3, 9, 27, 81};
    const int word = at < 40 ? at % 8 : at < 60 ? 8 + at % 4 : 12;
    const uint16_t power = powers[at < 40 ? at / 8 : at < 60 ? (at - 40) / 4 : at - 60];
    const unsigned_pairs bytes = (unsigned_pairs)block_word(PT_TQ1_0, block, strip, word);
    return (vu)((bytes * power & 0xff) * 3 >> 8 | (((bytes >> 8) * power & 0xff) * 3 & 0x300));
}

/* Parts whose levels share bytes, and which a kernel therefore unrolls. */
INLINE int parts_in_step(const pt_type type) {
    return pt_types[type].entries || type == PT_IQ4_XS || type == PT_NVFP4 || type == PT_TQ1_0 ? 1 : 4;
}

/* The levels of part i of a step. */
INLINE void long_levels(const pt_type type, const uint8_t *block, size_t strip, int step, const int i, vi levels[8]) {
    if (pt_types[type].entries) {
        codebook_levels(type, block, strip, step, levels);
        return;
    }
    UNROLL for (int j = 0; j < 8; j++) {
        vu level;
        if (type == PT_IQ4_XS) {
            level = (vu)nibble_levels(type, block_word(type, block, strip, 1 + 4 * step + j % 4), j / 4);
        } else if (type == PT_NVFP4) {
            level = (vu)nibble_levels(type, block_word(type, block, strip, 1 + 4 * step + j / 4 * 2 + j % 2), j / 2 % 2);
        } else if (type == PT_TQ1_0) {
            level = ternary_levels(block, strip, 8 * step + j);
        } else if (type == PT_Q6_K) {
            const vu low = block_word(type, block, strip, 16 * step + 8 * (i % 2) + j);
            const vu high = block_word(type, block, strip, 32 + 8 * step + j);
            level = (low >> 4 * (i / 2) & 0x0f0f0f0f) | ((i == 3 ? high >> 2 : high << (4 - 2 * (i % 3))) & 0x30303030);
        } else if (type == PT_Q4_K || type == PT_Q5_K) {
            const int first = (type == PT_Q5_K ? 11 : 3) + 16 * step + 8 * (i / 2);
            level = block_word(type, block, strip, first + j) >> 4 * (i % 2) & 0x0f0f0f0f;
            if (type == PT_Q5_K) {
                const vu high = block_word(type, block, strip, 3 + j);
                level |= (step ? high >> i : high << (4 - i)) & 0x10101010;
            }
        } else {
            const int first = type == PT_Q3_K ? 8 : type == PT_Q2_K ? 4 : 0;
            level = block_word(type, block, strip, first + 8 * step + j) >> 2 * i & 0x03030303;
            if (type == PT_Q3_K) {
                const vu high = block_word(type, block, strip, j);
                level |= (step ? high >> (2 + i) : i == 3 ? high >> 1 : high << (2 - i % 3)) & 0x04040404;
            }
        }
        levels[j] = (vi)level;
    }
}
