/* The primitives that both builds of 256 bits share: all but the dot products. */
#define LANES 8
#include "types.h"

INLINE vf fused(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }

INLINE vf larger(vf a, vf b) { return _mm256_max_ps(a, b); }

INLINE vf widen(const void *halves) { return _mm256_cvtph_ps(_mm_loadu_si128(halves)); }

INLINE void narrow_to(uint16_t *halves, vf x) {
    _mm_storeu_si128((void *)halves, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void add_to(double *sums, vf x) {
    _mm256_storeu_pd(sums, _mm256_loadu_pd(sums) + _mm256_cvtps_pd(_mm256_castps256_ps128(x)));
    _mm256_storeu_pd(sums + 4,
                     _mm256_loadu_pd(sums + 4) + _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)));
}

INLINE vu widen_bytes(const uint8_t *bytes) { return (vu)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)bytes)); }

INLINE vu widen_shorts(const uint8_t *shorts) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)shorts)); }

INLINE vu repeat_byte(vu words, const int index) {
    const vu firsts = (vu){0, 4, 8, 12, 0, 4, 8, 12};
    return (vu)_mm256_shuffle_epi8((__m256i)words, (__m256i)((firsts + (uint32_t)index) * 0x01010101));
}

/* By single loads, since many processors run the gather instruction several times slower. The indices
 * pass through memory, two to a load, which costs less than extracting them. */
INLINE vu gather(const uint32_t *table, vu indices) {
    __m256i pairs = (__m256i)indices;
    __asm__("" : "+m"(pairs));
    __m128i halves[2];
    UNROLL for (int i = 0; i < 2; i++) {
        uint64_t first = (uint64_t)pairs[2 * i], second = (uint64_t)pairs[2 * i + 1];
        __asm__("" : "+r"(first), "+r"(second)); /* or the compiler would load each index alone */
        halves[i] = _mm_cvtsi32_si128((int)table[(uint32_t)first]);
        halves[i] = _mm_insert_epi32(halves[i], (int)table[first >> 32], 1);
        halves[i] = _mm_insert_epi32(halves[i], (int)table[(uint32_t)second], 2);
        halves[i] = _mm_insert_epi32(halves[i], (int)table[second >> 32], 3);
    }
    return (vu)_mm256_set_m128i(halves[1], halves[0]);
}

INLINE vi look_up(const uint8_t table[16], vu indices) {
    return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)indices);
}

INLINE void pack_bytes(const vi x[4], int8_t *bytes) {
    const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                              _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
    _mm256_storeu_si256((void *)bytes, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
