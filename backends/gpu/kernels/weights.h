/* Unpacks weights from panels of 8 rows, whose layout csrc/kernels/kernels.h gives.
 *
 * An item takes one part of a *quad*, which is the first or the last 4 rows of a panel. A word of
 * each of those rows is then one load of 16 bytes. A `type` is a constant, or one of two. */

#include "inputs.h"

enum { F16, Q8_0, Q4_0, MXFP4, Q4_K, Q5_K, Q6_K };

#define PANEL 8
#define LOW_NIBBLES 0x0F0F0F0Fu
#define LOW_BITS 0x01010101u
#define SIGN_BITS 0x80808080u

FUNCTION int block_parts(int type) { return type >= Q4_K ? 8 : 1; }

/* A *span* is the parts that lie in the same bytes. Where one item takes them all, it loads those once. */
FUNCTION int span_parts(int type) { return type == Q4_K || type == Q5_K ? 2 : 1; }

FUNCTION int block_bytes(int type) {
    return PANEL * (type == F16 ? 64 : type == Q8_0 ? 34 : type == Q4_0 ? 18 : type == MXFP4 ? 17 :
                    type == Q4_K ? 144 : type == Q5_K ? 176 : 210);
}

FUNCTION size_t panel_start(int type, int panel, int parts) {
    return (size_t)panel * (parts / block_parts(type) * block_bytes(type));
}

FUNCTION bool has_minima(int type) { return type == Q4_0 || type == Q4_K || type == Q5_K; }

/* A weight is scale * level + minimum. In Q6_K, the last 16 columns have a scale of their own. */
typedef struct {
    int levels[4][8]; /* signed bytes */
    float scales[4], last_scales[4], minima[4];
} Unpacked;

/* MXFP4's blocks are no multiple of 16 bytes, and what follows them in a record may not start at one. */
FUNCTION void read_words(int type, GLOBAL const uchar *words, int word, int quad, uint *out) {
    GLOBAL const uchar *start = words + 32 * word + 16 * quad;
    if (type == MXFP4 || UNALIGNED) {
        const uint2 first = READ_WEIGHTS((GLOBAL const uint2 *)start), last = READ_WEIGHTS((GLOBAL const uint2 *)start + 1);
        out[0] = first.x, out[1] = first.y, out[2] = last.x, out[3] = last.y;
    } else {
        const uint4 all = READ_WEIGHTS((GLOBAL const uint4 *)start);
        out[0] = all.x, out[1] = all.y, out[2] = all.z, out[3] = all.w;
    }
}

/* One of a block's 16-bit fields. In f16, that is a column. */
FUNCTION void read_halves(GLOBAL const uchar *block, int field, int quad, float *out) {
    const uint2 bits = READ_WEIGHTS((GLOBAL const uint2 *)(block + 16 * field + 8 * quad));
    out[0] = from_half((ushort)bits.x), out[1] = from_half((ushort)(bits.x >> 16));
    out[2] = from_half((ushort)bits.y), out[3] = from_half((ushort)(bits.y >> 16));
}

/* Each byte is a sign and an index into 0, 1, 2, 3, 4, 6, 8, 12. */
FUNCTION uint mxfp4_levels(uint codes) {
    const uint past_four = codes & (codes >> 2 & LOW_BITS) * 3;
    const uint sizes = (codes & 0x07070707u) + past_four + 2 * (past_four >> 1 & past_four & LOW_BITS);
    const uint negative = (codes >> 3 & LOW_BITS) * 255;
    return (sizes & ~negative) | (((SIGN_BITS - sizes) ^ SIGN_BITS) & negative);
}

FUNCTION void unpack_short(int type, GLOBAL const uchar *block, int quad, Unpacked *out) {
#pragma unroll
    for (int word = 0; word < (type == Q8_0 ? 8 : 4); word++) {
        uint words[4];
        read_words(type, block + (type == MXFP4 ? 8 : 16), word, quad, words);
#pragma unroll
        for (int row = 0; row < 4; row++) {
            const uint low = words[row] & LOW_NIBBLES, high = words[row] >> 4 & LOW_NIBBLES;
            out->levels[row][word] = type == Q8_0 ? words[row] : type == Q4_0 ? low : mxfp4_levels(low);
            if (type != Q8_0) out->levels[row][word + 4] = type == Q4_0 ? high : mxfp4_levels(high);
        }
    }
    if (type == MXFP4) {
        const uint exponents = READ_WEIGHTS((GLOBAL const uint *)block + quad);
#pragma unroll
        for (int row = 0; row < 4; row++) { /* 2 ^ (exponent - 128), since the levels are doubled */
            const int exponent = exponents >> 8 * row & 255;
            out->scales[row] = as_float(exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23);
        }
    } else {
        read_halves(block, 0, quad, out->scales);
#pragma unroll
        for (int row = 0; row < 4; row++) out->minima[row] = -8 * out->scales[row];
    }
}

/* The words are 3 of six-bit scales and minima, then in Q5_K 8 of fifth bits, and then the nibbles. */
FUNCTION void unpack_with_minima(int type, GLOBAL const uchar *block, int span, int which, int quad, Unpacked *out) {
    GLOBAL const uchar *words = block + 32;
    const int part = 2 * span + which;
#pragma unroll
    for (int word = 0; word < 8; word++) {
        uint low[4], high[4];
        read_words(type, words, (type == Q5_K ? 11 : 3) + span * 8 + word, quad, low);
        if (type == Q5_K) read_words(type, words, 3 + word, quad, high);
#pragma unroll
        for (int row = 0; row < 4; row++)
            out->levels[row][word] =
                (low[row] >> which * 4 & LOW_NIBBLES) | (type == Q5_K ? (high[row] >> part & LOW_BITS) << 4 : 0);
    }
    uint scales[4], minima[4], shared[4];
    read_words(type, words, 0, quad, scales);
    read_words(type, words, 1, quad, minima);
    read_words(type, words, 2, quad, shared);
    read_halves(block, 0, quad, out->scales);
    read_halves(block, 1, quad, out->minima);
#pragma unroll
    for (int row = 0; row < 4; row++) {
        const uint scale = scales[row] >> part % 4 * 8, minimum = minima[row] >> part % 4 * 8, both = shared[row] >> part % 4 * 8;
        out->scales[row] *= (int)(part < 4 ? scale & 63 : (both & 15) | (scale >> 2 & 48));
        out->minima[row] *= -(int)(part < 4 ? minimum & 63 : (both >> 4 & 15) | (minimum >> 2 & 48));
    }
}

/* The words are 32 of nibbles, 16 of the top two bits, and 4 of signed scales. */
FUNCTION void unpack_q6_k(GLOBAL const uchar *block, int part, int quad, Unpacked *out) {
    GLOBAL const uchar *words = block + 16;
#pragma unroll
    for (int word = 0; word < 8; word++) {
        uint low[4], high[4];
        read_words(Q6_K, words, part / 4 * 16 + part % 2 * 8 + word, quad, low);
        read_words(Q6_K, words, 32 + part / 4 * 8 + word, quad, high);
#pragma unroll
        for (int row = 0; row < 4; row++) {
            const uint six = (low[row] >> (part & 2) * 2 & LOW_NIBBLES) | (high[row] >> part % 4 * 2 & 0x03030303u) << 4;
            out->levels[row][word] = (six + 0x60606060u) ^ SIGN_BITS; /* less 32, with no borrow between bytes */
        }
    }
    uint scales[4];
    read_words(Q6_K, words, 48 + part / 2, quad, scales);
    read_halves(block, 0, quad, out->scales);
#pragma unroll
    for (int row = 0; row < 4; row++) {
        const uint pair = scales[row] >> part % 2 * 16;
        out->last_scales[row] = out->scales[row] * ((int)(pair << 16) >> 24);
        out->scales[row] *= (int)(pair << 24) >> 24;
    }
}

/* One part of a span, in any type but f16. */
FUNCTION void unpack(int type, GLOBAL const uchar *panel, uint span, int which, int quad, Unpacked *out) {
    GLOBAL const uchar *block = panel + span / (block_parts(type) / span_parts(type)) * block_bytes(type);
    if (type == Q6_K) unpack_q6_k(block, span % 8, quad, out);
    else if (type >= Q4_K) unpack_with_minima(type, block, span % 4, which, quad, out);
    else unpack_short(type, block, quad, out);
}
