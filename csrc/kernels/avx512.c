/* x86-64 with AVX-512 and its byte dot product (VNNI).
 *
 * Only attention and the products of panels are here, and the other kernels are AVX2's. A vector holds the rows
 * of two panels, and a step takes four panels. Every value goes through the same roundings as in
 * AVX2, whose kernels can therefore take any panels that are left over. */
#include "kernels/kernels.h"

#if defined(__x86_64__)

#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "os.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#endif

#define LANES 16
#include "simd/types.h"

/* Each step fetches the next one's weights, so memory is read as four streams. */
#define STEP_PANELS 4
#define STEP_ROWS (STEP_PANELS * PT_PANEL)
/* Tokens that share one unpacking of the weights. Their sums stay in the first-level cache, and
 * their inputs in the second. */
#define BATCH 72

INLINE vf fused(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }

INLINE vf larger(vf a, vf b) { return _mm512_max_ps(a, b); }

INLINE vf widen(const void *halves) { return _mm512_cvtph_ps(_mm256_loadu_si256(halves)); }

INLINE vu widen_bytes(const uint8_t *bytes) { return (vu)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)bytes)); }

INLINE void add_to(double *sums, vf x) {
    _mm512_storeu_pd(sums, _mm512_loadu_pd(sums) + _mm512_cvtps_pd(_mm512_castps512_ps256(x)));
    _mm512_storeu_pd(sums + 8, _mm512_loadu_pd(sums + 8) + _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)));
}

INLINE vi look_up(const uint8_t table[16], vu indices) {
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}

/* As in simd/strips.h, but a strip is two whole panels, which lie `stride` apart. */
INLINE vu strip_words(const uint8_t *at, size_t stride) {
    const __m512i first = _mm512_castsi256_si512(_mm256_loadu_si256((const void *)at));
    return (vu)_mm512_inserti64x4(first, _mm256_loadu_si256((const void *)(at + stride)), 1);
}

INLINE __m256i strip_fields(const uint8_t *at, size_t stride) {
    const __m256i first = _mm256_castsi128_si256(_mm_loadu_si128((const void *)at));
    return _mm256_inserti128_si256(first, _mm_loadu_si128((const void *)(at + stride)), 1);
}

INLINE vf strip_halves(const uint8_t *at, size_t stride) { return _mm512_cvtph_ps(strip_fields(at, stride)); }

INLINE vu strip_bytes(const uint8_t *at, size_t stride) {
    const __m128i first = _mm_loadl_epi64((const void *)at), second = _mm_loadl_epi64((const void *)(at + stride));
    return (vu)_mm512_cvtepu8_epi32(_mm_unpacklo_epi64(first, second));
}

INLINE vu strip_shorts(const uint8_t *at, size_t stride) { return (vu)_mm512_cvtepu16_epi32(strip_fields(at, stride)); }

INLINE vu repeat_byte(vu words, const int index) {
    const vu firsts = (vu){0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
    return (vu)_mm512_shuffle_epi8((__m512i)words, (__m512i)((firsts + (uint32_t)index) * 0x01010101));
}

INLINE vu choose_bytes(vu bits, const int nibble, vu set, vu clear) {
    const vu places = (vu){0} + (0x08040201u << nibble % 2 * 4);
    const __mmask64 mask = _mm512_test_epi8_mask((__m512i)repeat_byte(bits, nibble / 2), (__m512i)places);
    return (vu)_mm512_mask_mov_epi8((__m512i)clear, mask, (__m512i)set);
}

INLINE vu gather(const uint32_t *table, vu indices) { return (vu)_mm512_i32gather_epi32((__m512i)indices, table, 4); }

/* Levels that fill a byte are unsigned too. */
#define BYTE_BIAS 128

#include "simd/attention.h"
#include "simd/unpack.h"
#include "simd/unpack_long.h"

/* sum + unsigned bytes . signed bytes, four to a lane. With the intrinsic, GCC copies each sum. */
INLINE vi add_bytes(vi sum, vi levels, vi x) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(x));
    return sum;
}

/* 32 columns of a step's two strips, which stay in registers while the tokens pass. */
typedef struct {
    weights strips[2];
} part;

/* Hides where the levels came from. GCC would otherwise keep some twice, and run out of registers. */
INLINE void settle(part *w) {
    UNROLL for (int s = 0; s < 2; s++)
        UNROLL for (int j = 0; j < 8; j++) __asm__("" : "+v"(w->strips[s].levels[j]));
}

INLINE void unpack_block(const pt_type type, const uint8_t *block, size_t stride, part *w) {
    UNROLL for (int s = 0; s < 2; s++) w->strips[s] = unpack(type, block + 2 * s * stride, stride);
    settle(w);
}

/* sums[t] += a part by block `index` of T tokens. Each dot product waits on the one before it, so
 * it takes twelve of them to keep the processor busy. */
INLINE void add_part(const pt_type type, const int T, const part *w, const void *const *inputs, size_t index,
                     vf sums[][2]) {
    const bool split = pt_types[type].split;
    const pt_block *blocks[6];
    vi dots[6][2][2]; /* [token][strip][half]; only a split type keeps the halves apart */
    UNROLL for (int t = 0; t < T; t++) {
        blocks[t] = (const pt_block *)inputs[t] + index;
        prefetch(blocks[t], 2 * sizeof(pt_block), 1);
        UNROLL for (int s = 0; s < 2; s++) {
            dots[t][s][0] = pt_types[type].bias && !split ? splat_word(&blocks[t]->offset) : (vi){0};
            dots[t][s][1] = (vi){0};
        }
    }
    UNROLL for (int i = 0; i < 8; i++) {
        const int half = split ? i % 2 : 0, j = split ? 4 * half + i / 2 : i;
        UNROLL for (int t = 0; t < T; t++) {
            const vi x = splat_word(blocks[t]->values + 4 * j);
            UNROLL for (int s = 0; s < 2; s++) dots[t][s][half] = add_bytes(dots[t][s][half], w->strips[s].levels[j], x);
        }
    }
    UNROLL for (int t = 0; t < T; t++) {
        const pt_block block = *blocks[t]; /* a copy, which the first store below leaves alone */
        UNROLL for (int s = 0; s < 2; s++) sums[t][s] = add_scaled(type, dots[t][s], w->strips[s].factors, &block, sums[t][s]);
    }
}

INLINE void add_tokens(const pt_type type, const part *w, const void *const *inputs, size_t tokens, size_t index,
                       vf sums[][2]) {
    const int T = pt_types[type].split ? 3 : 6;
    size_t t = 0;
    for (; t + T <= tokens; t += T) add_part(type, T, w, inputs + t, index, sums + t);
    if (T > 4 && t + 4 <= tokens) {
        add_part(type, 4, w, inputs + t, index, sums + t);
        t += 4;
    }
    if (T > 2 && t + 2 <= tokens) {
        add_part(type, 2, w, inputs + t, index, sums + t);
        t += 2;
    }
    if (t < tokens) add_part(type, 1, w, inputs + t, index, sums + t);
}

INLINE void multiply_long(const pt_type type, const uint8_t *panels, size_t stride, size_t cols,
                          const void *const *inputs, size_t tokens, vf sums[][2]) {
    const size_t bytes = pt_block_bytes(type), parts = pt_block_cols(type) / PT_BLOCK;
    const int in_step = parts_in_step(type), steps = (int)parts / in_step;
    for (size_t b = 0; b < cols / pt_block_cols(type); b++) {
        const uint8_t *block = panels + b * bytes;
        vf factors[2][8][4];
        UNROLL for (int s = 0; s < 2; s++) long_factors(type, block + 2 * s * stride, stride, factors[s]);
        ROLLED for (int step = 0; step < steps; step++) {
            UNROLL for (int i = 0; i < in_step; i++) {
                const size_t index = (size_t)(in_step * step + i);
                UNROLL for (int p = 0; p < STEP_PANELS; p++)
                    prefetch(block + p * stride, STEP_PANELS * stride + index * (bytes / parts), bytes / parts);
                part w;
                UNROLL for (int s = 0; s < 2; s++) {
                    long_levels(type, block + 2 * s * stride, stride, step, i, w.strips[s].levels);
                    UNROLL for (int f = 0; f < factor_count(type); f++) w.strips[s].factors[f] = factors[s][index][f];
                }
                settle(&w);
                add_tokens(type, &w, inputs, tokens, parts * b + index, sums);
            }
        }
    }
}

INLINE void multiply_blocks(const pt_type type, const uint8_t *panels, size_t stride, size_t cols,
                            const void *const *inputs, size_t tokens, vf sums[][2]) {
    for (size_t b = 0; b * PT_BLOCK < cols; b++) {
        const uint8_t *block = panels + b * pt_block_bytes(type);
        UNROLL for (int p = 0; p < STEP_PANELS; p++) prefetch(block + p * stride, STEP_PANELS * stride, pt_block_bytes(type));
        part w;
        unpack_block(type, block, stride, &w);
        add_tokens(type, &w, inputs, tokens, b, sums);
    }
}

/* T is a constant, so these sums stay in registers. */
INLINE void multiply_halves(const pt_type type, const int T, const uint8_t *panels, size_t stride, size_t cols,
                            const void *const *inputs, vf sums[][2]) {
    vf own[8][2];
    UNROLL for (int t = 0; t < T; t++) own[t][0] = own[t][1] = splat(0);
    for (size_t c = 0; c < cols; c++) {
        const uint8_t *column = panels + c * 2 * PT_PANEL;
        prefetch(column + c % STEP_PANELS * stride, STEP_PANELS * stride, 1);
        UNROLL for (int s = 0; s < 2; s++) {
            const vf w = float_column(type, column + 2 * s * stride, stride);
            UNROLL for (int t = 0; t < T; t++) own[t][s] = fused(w, splat(((const float *)inputs[t])[c]), own[t][s]);
        }
    }
    UNROLL for (int t = 0; t < T; t++) sums[t][0] = own[t][0], sums[t][1] = own[t][1];
}

INLINE void multiply_of(const pt_type type, const uint8_t *panels, size_t stride, size_t cols,
                        const void *const *inputs, size_t tokens, vf sums[][2]) {
    if (pt_is_float(type)) {
        size_t t = 0;
        for (; t + 8 <= tokens; t += 8) multiply_halves(type, 8, panels, stride, cols, inputs + t, sums + t);
        for (; t + 4 <= tokens; t += 4) multiply_halves(type, 4, panels, stride, cols, inputs + t, sums + t);
        for (; t + 2 <= tokens; t += 2) multiply_halves(type, 2, panels, stride, cols, inputs + t, sums + t);
        if (t < tokens) multiply_halves(type, 1, panels, stride, cols, inputs + t, sums + t);
        return;
    }
    for (size_t t = 0; t < tokens; t++) sums[t][0] = sums[t][1] = splat(0);
    if (pt_is_long(type)) multiply_long(type, panels, stride, cols, inputs, tokens, sums);
    else multiply_blocks(type, panels, stride, cols, inputs, tokens, sums);
}

DEFINE_EACH(PT_ALL_TYPES, multiply_of,
            (const uint8_t *panels, size_t stride, size_t cols, const void *const *inputs, size_t tokens, vf sums[restrict][2]),
            panels, stride, cols, inputs, tokens, sums)

/* sums[t] = one step's panels x inputs[t] */
static void multiply(pt_type type, const uint8_t *panels, size_t stride, size_t cols, const void *const *inputs,
                     size_t tokens, vf sums[][2]) {
    CALL_ONE(PT_ALL_TYPES, type, multiply_of, panels, stride, cols, inputs, tokens, sums)
}

static void product(pt_type type, const uint8_t *panels, size_t stride, size_t panel_count, size_t cols,
                    const void *const *inputs, size_t tokens, float *const *outputs, size_t first_row) {
    const size_t whole = panel_count - panel_count % STEP_PANELS;
    for (size_t first = 0; first < tokens; first += BATCH) {
        const size_t count = pt_min(BATCH, tokens - first);
        for (size_t p = 0; p < whole; p += STEP_PANELS) {
            vf sums[BATCH][2];
            multiply(type, panels + p * stride, stride, cols, inputs + first, count, sums);
            for (size_t t = 0; t < count; t++)
                UNROLL for (int s = 0; s < 2; s++)
                    store(outputs[first + t] + first_row + p * PT_PANEL + s * LANES, sums[t][s]);
        }
    }
    if (whole < panel_count)
        pt_kernels_avx2.product(type, panels + whole * stride, stride, panel_count - whole, cols, inputs, tokens,
                                outputs, first_row + whole * PT_PANEL);
}

/* For panels of a single block, whose one rounding has GRID as its addend. */
INLINE void accumulate_part(const pt_type type, const int T, const part *w, const void *const *inputs,
                            double *const *sums, size_t row) {
    vf terms[6][2];
    UNROLL for (int t = 0; t < T; t++) terms[t][0] = terms[t][1] = splat(GRID);
    add_part(type, T, w, inputs, 0, terms);
    UNROLL for (int t = 0; t < T; t++) {
        double *to = sums[t] + row;
        UNROLL for (int s = 0; s < 2; s++) add_to(to + s * LANES, terms[t][s] - GRID);
    }
}

INLINE void accumulate_blocks(const pt_type type, const uint8_t *panels, size_t panel_count,
                              const void *const *inputs, size_t tokens, double *const *sums) {
    const size_t bytes = pt_block_bytes(type);
    for (size_t p = 0; p < panel_count; p += STEP_PANELS) {
        prefetch(panels + p * bytes, panel_count * bytes, STEP_PANELS * bytes); /* the next tile's first part */
        part w;
        unpack_block(type, panels + p * bytes, bytes, &w);
        size_t t = 0;
        for (; t + 6 <= tokens; t += 6) accumulate_part(type, 6, &w, inputs + t, sums + t, p * PT_PANEL);
        for (; t + 2 <= tokens; t += 2) accumulate_part(type, 2, &w, inputs + t, sums + t, p * PT_PANEL);
        if (t < tokens) accumulate_part(type, 1, &w, inputs + t, sums + t, p * PT_PANEL);
    }
}

static void accumulate_steps(pt_type type, const uint8_t *panels, size_t panel_count, size_t cols,
                             const void *const *inputs, size_t tokens, double *const *sums) {
    if (!pt_is_float(type) && cols == PT_BLOCK) {
        FOR_TYPE(PT_QUANTISED_TILE_TYPES, type, accumulate_blocks, panels, panel_count, inputs, tokens, sums)
        return;
    }
    const size_t stride = pt_panel_bytes(type, cols);
    for (size_t p = 0; p < panel_count; p += STEP_PANELS) {
        vf terms[BATCH][2];
        multiply(type, panels + p * stride, stride, cols, inputs, tokens, terms);
        for (size_t t = 0; t < tokens; t++)
            UNROLL for (int s = 0; s < 2; s++) add_to(sums[t] + p * PT_PANEL + s * LANES, terms[t][s] + GRID - GRID);
    }
}

static void accumulate(pt_type type, const uint8_t *panels, size_t panel_count, size_t cols,
                       const void *const *inputs, size_t tokens, double *const *sums) {
    const size_t whole = panel_count - panel_count % STEP_PANELS;
    for (size_t first = 0; first < tokens; first += BATCH) {
        const size_t count = pt_min(BATCH, tokens - first);
        accumulate_steps(type, panels, whole, cols, inputs + first, count, sums + first);
        if (whole == panel_count) continue;
        double *rest[BATCH];
        for (size_t t = 0; t < count; t++) rest[t] = sums[first + t] + whole * PT_PANEL;
        pt_kernels_avx2.accumulate(type, panels + whole * pt_panel_bytes(type, cols), panel_count - whole, cols,
                                   inputs + first, count, rest);
    }
}

#include "simd/down.h"

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

pt_kernels pt_kernels_avx512;

/* It runs on any processor, as the module loads. */
__attribute__((constructor)) static void fill_table(void) {
    pt_kernels_avx512 = pt_kernels_avx2;
    pt_kernels_avx512.name = "avx512";
    pt_kernels_avx512.product = product;
    pt_kernels_avx512.accumulate = accumulate;
    pt_kernels_avx512.accumulate_tiles = accumulate_tiles;
    pt_kernels_avx512.attend = attend;
    pt_kernels_avx512.merge = merge;
}

#endif
