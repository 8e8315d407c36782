/* Any processor: no intrinsics. */
#define LANES 4
/* These primitives are long, so loops unrolled for each number of tokens would take minutes to compile. */
#define FEW_LOOPS 1
#include "simd/types.h"

INLINE vf fused(vf a, vf b, vf c) { return a * b + c; }

INLINE vf larger(vf a, vf b) {
    const vi take_a = a > b;
    return (vf)(((vi)a & take_a) | ((vi)b & ~take_a));
}

INLINE vu widen_shorts(const uint8_t *shorts) {
    uint16_t own[LANES];
    memcpy(own, shorts, sizeof own);
    return (vu){own[0], own[1], own[2], own[3]};
}

/* Neither conversion meets an infinity: weights are finite, and narrow() saturates. */
INLINE vf widen(const void *halves) { return from_half_bits(widen_shorts(halves)); }

INLINE void narrow_to(uint16_t *halves, vf x) {
    for (int i = 0; i < LANES; i++) {
        const uint32_t bits = ((vu)x)[i], size = bits & 0x7fffffff;
        const uint32_t rounded = size < 113u << 23
                                     ? (uint32_t)lrintf(fabsf(x[i]) * 0x1p24f)
                                     : (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
        halves[i] = (uint16_t)((bits >> 16 & 0x8000) | rounded);
    }
}

INLINE void add_to(double *sums, vf x) {
    UNROLL for (int i = 0; i < LANES; i++) sums[i] += x[i];
}

INLINE vu widen_bytes(const uint8_t *bytes) { return (vu){bytes[0], bytes[1], bytes[2], bytes[3]}; }

INLINE vu repeat_byte(vu words, const int index) {
    const vu byte = words >> 8 * index & 0xff, pair = byte | byte << 8;
    return pair | pair << 16;
}

INLINE vu gather(const uint32_t *table, vu i) { return (vu){table[i[0]], table[i[1]], table[i[2]], table[i[3]]}; }

INLINE void pack_bytes(const vi x[8], int8_t *bytes) {
    for (int i = 0; i < PT_BLOCK; i++) bytes[i] = (int8_t)x[i / LANES][i % LANES];
}

typedef int16_t pairs __attribute__((vector_size(LANES * 4)));
typedef int8_t octets __attribute__((vector_size(LANES * 4)));

/* Not every processor can shuffle bytes, so this adds a ramp wherever the table's slope changes.
 * The compiler makes one copy for each table, in which the ramps of its straight parts vanish.
 * Carries between the two bytes of a pair cancel, since both end within 0..255. */
static __attribute__((noinline)) vi look_up(const uint8_t table[16], vu indices) {
    unsigned_pairs sum = (uint16_t)(0x101 * table[0]) + (unsigned_pairs){0};
    UNROLL for (int i = 0; i < 15; i++) {
        const int bend = table[i + 1] - table[i] - (i ? table[i] - table[i - 1] : 0);
        const octets past = (octets)indices - (int8_t)i;
        sum += (unsigned_pairs)(i ? past & (past > 0) : past) * (uint16_t)bend;
    }
    return (vi)sum;
}

INLINE pairs low_bytes(vi x) { return (pairs)((unsigned_pairs)x << 8) >> 8; }

/* Two products of bytes fit in an int16, because no input is -128. */
INLINE pairs multiply_bytes(vi w, vi x) {
    return low_bytes(w) * low_bytes(x) + ((pairs)w >> 8) * ((pairs)x >> 8);
}

INLINE vi add_pairs(pairs x) { return ((vi)((vu)x << 16) >> 16) + ((vi)x >> 16); }

INLINE vi dot_small(const vi *w, const vi *x, const int count) {
    pairs sum = {0};
    for (int j = 0; j < count; j++) sum += multiply_bytes(w[j], x[j]);
    return add_pairs(sum);
}

INLINE vi dot_q8(const vi w[8], const vi x[8]) {
    vi sum = {0};
    for (int j = 0; j < 8; j++) sum += add_pairs(multiply_bytes(w[j], x[j]));
    return sum;
}

#define TABLE pt_kernels_portable
#define NAME "portable"
#include "simd/table.h"
