/* x86-64 with the byte dot product on 256 bits (AVX-VNNI), as in Intel's cores for laptops and desktops.
 *
 * Only the products of panels are here. The other kernels are AVX2's, and so are the bits of every result. */
#include "kernels/kernels.h"

#if PT_HAS_AVX_VNNI

#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "os.h"

/* AVX-512 has the same instruction in another encoding, which lets the tests run this file on more machines. */
#if defined(PT_VNNI_BY_AVX512)
#define FEATURES "avx2,fma,f16c,avx512f,avx512vl,avx512vnni"
#define ADD_BYTES _mm256_dpbusd_epi32
#else
#define FEATURES "avx2,fma,f16c,avxvnni"
#define ADD_BYTES _mm256_dpbusd_avx_epi32
#endif

#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#if defined(__clang__)
#define TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#else
#pragma GCC push_options
#define TARGET(features) PRAGMA(GCC target(features))
#endif
TARGET(FEATURES)

#include "simd/avx2.h"

/* It takes any level without a sign. Two sums, since each instruction waits on the one before it. */
#define BYTE_BIAS 128
INLINE vi dot_small(const vi *w, const vi *x, const int count) {
    __m256i sums[2] = {{0}, {0}};
    UNROLL for (int j = 0; j < count; j++) sums[j / 4] = ADD_BYTES(sums[j / 4], (__m256i)w[j], (__m256i)x[j]);
    return (vi)sums[0] + (vi)sums[1];
}

#define DOTS_IN_STEPS
INLINE vi add_products(const bool is_signed, const bool is_first, vi sum, vi w, vi x) {
    (void)is_signed; /* never, with that bias */
    return (vi)ADD_BYTES((__m256i)(is_first ? (vi){0} : sum), (__m256i)w, (__m256i)x);
}

INLINE vi total_products(const bool is_signed, vi sum) { return (void)is_signed, sum; }

#include "simd/products.h"

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

pt_kernels pt_kernels_avx_vnni;

/* It runs on any processor, as the module loads. */
__attribute__((constructor)) static void fill_table(void) {
    pt_kernels_avx_vnni = pt_kernels_avx2;
    pt_kernels_avx_vnni.name = "avx_vnni";
    pt_kernels_avx_vnni.product = product;
    pt_kernels_avx_vnni.accumulate = accumulate;
    pt_kernels_avx_vnni.accumulate_tiles = accumulate_tiles;
}

#endif
