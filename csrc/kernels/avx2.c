/* x86-64 with AVX2, FMA and F16C. */
#include "kernels/kernels.h"

#if defined(__x86_64__)

#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "os.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "simd/avx2.h"

INLINE vi add_pairs(__m256i x) { return (vi)_mm256_madd_epi16(x, _mm256_set1_epi16(1)); }

INLINE vi dot_small(const vi *w, const vi *x, const int count) {
    /* 2 * count products, each below 128 / count * 127, fit in an int16. */
    __m256i sum = _mm256_maddubs_epi16((__m256i)w[0], (__m256i)x[0]);
    UNROLL for (int j = 1; j < count; j++)
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16((__m256i)w[j], (__m256i)x[j]));
    return add_pairs(sum);
}

/* The instruction wants one side unsigned, so the weights' signs move to the inputs. */
INLINE vi dot_signed(vi w, vi x) {
    return add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), _mm256_sign_epi8((__m256i)x, (__m256i)w)));
}

INLINE vi dot_q8(const vi w[8], const vi x[8]) {
    vi sum = {0};
    UNROLL for (int j = 0; j < 8; j++) sum += dot_signed(w[j], x[j]);
    return sum;
}

/* The same, a word at a time. The empty statement keeps the compiler from reordering a tile's sums. */
#define DOTS_IN_STEPS
INLINE vi add_products(const bool is_signed, const bool is_first, vi sum, vi w, vi x) {
    const vi products = is_signed ? dot_signed(w, x) : (vi)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
    if (is_first) sum = products;
    else sum = is_signed ? sum + products : (vi)_mm256_add_epi16((__m256i)sum, (__m256i)products);
    __asm__("" : "+x"(sum));
    return sum;
}

INLINE vi total_products(const bool is_signed, vi sum) { return is_signed ? sum : add_pairs((__m256i)sum); }

#define TABLE pt_kernels_avx2
#define NAME "avx2"
#include "simd/table.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif
