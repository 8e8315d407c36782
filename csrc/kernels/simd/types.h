/* Vectors of LANES 32-bit values, in the compiler's generic vector extension.
 *
 * An instruction set's file defines LANES (4 or 8), includes this, defines the primitives below
 * with its own intrinsics, and then includes simd/table.h, which builds every kernel from them:
 *
 *   vf  fused(vf a, vf b, vf c)          a * b + c
 *   vf  larger(vf a, vf b)
 *   vf  widen(const void *halves)        LANES f16 values
 *   void narrow_to(uint16_t *halves, vf x)
 *   void add_to(double *sums, vf x)
 *   vu  widen_bytes(const uint8_t *bytes)       LANES unsigned bytes
 *   vu  widen_shorts(const uint8_t *shorts)     LANES unsigned 16-bit values
 *   vu  repeat_byte(vu words, int index)        one byte of each word, in all four of its bytes
 *   vu  gather(const uint32_t *table, vu indices)
 *   vi  look_up(const uint8_t table[16], vu indices)   table[i] for each byte i, which is below 16
 *   void pack_bytes(const vi *x, int8_t *bytes)        32 values, which fit
 *   vi  dot_q8(const vi w[8], const vi x[8])   per lane, 32 bytes of -128..127 by 32 of -127..127
 *   vi  dot_small(const vi *w, const vi *x, int count)
 *                                        the same for `count` vectors of weights below 128 / count
 *
 * For batches of tokens, batches.h can also use add_products and total_products, or dot_pair.
 *
 * One that differs from another only in its dot products includes simd/products.h instead. avx512.c has 16
 * lanes and products of its own. */
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"
#include "os.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

#ifndef FEW_LOOPS
#define FEW_LOOPS 0
#endif

/* Vectors across a panel's 8 rows. */
#define STRIPS (PT_PANEL / LANES)

typedef float vf __attribute__((vector_size(LANES * 4)));
typedef int32_t vi __attribute__((vector_size(LANES * 4)));
typedef uint32_t vu __attribute__((vector_size(LANES * 4)));
typedef uint16_t unsigned_pairs __attribute__((vector_size(LANES * 4)));
typedef uint8_t unsigned_octets __attribute__((vector_size(LANES * 4)));

/* This calls function(type, ...) with the type as a constant, so that each gets its own loop. */
#define TYPE_CASE(type, function, ...) case type: function(type, __VA_ARGS__); break;
#define FOR_TYPE(TYPES, type, ...) switch (type) { TYPES(TYPE_CASE, __VA_ARGS__) default: break; }

/* The same for long loops, which compile faster and better with a function for each type. DEFINE_EACH
 * defines those, given their parameters in brackets and then their names. CALL_ONE calls one. */
#define TYPE_FUNCTION(type, function, parameters, ...) \
    static __attribute__((noinline)) void function##_##type parameters { function(type, __VA_ARGS__); }
#define TYPE_CALL(type, function, ...) case type: function##_##type(__VA_ARGS__); break;
#define DEFINE_EACH(TYPES, ...) TYPES(TYPE_FUNCTION, __VA_ARGS__)
#define CALL_ONE(TYPES, type, ...) switch (type) { TYPES(TYPE_CALL, __VA_ARGS__) default: break; }

/* Weights are fetched this far ahead of their use. */
#define PREFETCH_BYTES 1536

/* (x + GRID) - GRID is a multiple of 2^-33. Doubles add such terms without rounding while the sum
 * stays below 2^20, so neither the order of clusters nor their split among threads matters. */
#define GRID 0x1.8p-9f

/* Adding this to a float below 2^22 leaves the nearest integer in the low bits. */
#define ROUNDER 0x1.8p23f

INLINE vf splat(float x) { return x - (vf){0}; }

INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }

/* The f16 in the low bits of each lane. An infinity or a NaN comes out as 2^16 or more. */
INLINE vf from_half_bits(vu bits) {
    const vi size = (vi)(bits & 0x7fff), tiny = size < 0x400;
    const vi normal = (size << 13) + (112 << 23), subnormal = (vi)(to_float(size) * 0x1p-24f);
    return (vf)((vu)((subnormal & tiny) | (normal & ~tiny)) | (bits & 0x8000) << 16);
}

INLINE vf load(const float *from) {
    vf x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, vf x) { memcpy(to, &x, sizeof x); }

INLINE vi load_ints(const void *from) {
    vi x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE vi splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word + (vi){0};
}

INLINE float sum_lanes(vf x) {
    float sum = 0;
    UNROLL for (int i = 0; i < LANES; i++) sum += x[i];
    return sum;
}

typedef float quarter __attribute__((vector_size(16)));
typedef int32_t int_quarter __attribute__((vector_size(16)));

INLINE quarter larger_quarter(quarter a, quarter b) {
    UNROLL for (int i = 0; i < 4; i++) a[i] = a[i] > b[i] ? a[i] : b[i];
    return a;
}

INLINE float max_lanes(vf x) {
    const union { vf whole; quarter parts[LANES / 4]; } all = {x};
    quarter most = all.parts[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) most = larger_quarter(most, all.parts[i]);
    most = larger_quarter(most, (quarter){most[2], most[3], most[0], most[1]});
    return most[0] > most[1] ? most[0] : most[1];
}

INLINE int32_t sum_int_lanes(vi x) {
    const union { vi whole; int_quarter parts[LANES / 4]; } all = {x};
    int_quarter sum = all.parts[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += all.parts[i];
    sum += (int_quarter){sum[2], sum[3], sum[0], sum[1]};
    return sum[0] + sum[1];
}

INLINE void prefetch(const void *from, size_t offset, size_t bytes) {
    /* Through an integer, because the address may lie past the end of the buffer. */
    UNROLL for (size_t at = 0; at < bytes; at += 64)
        __builtin_prefetch((const void *)((uintptr_t)from + offset + at), 0, 3);
}

/* The same, for data that is needed later, and would crowd the first-level cache until then. */
INLINE void prefetch_far(const void *from, size_t offset, size_t bytes) {
    UNROLL for (size_t at = 0; at < bytes; at += 64)
        __builtin_prefetch((const void *)((uintptr_t)from + offset + at), 0, 2);
}
