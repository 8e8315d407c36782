/* AArch64 with the instruction that multiplies small matrices of bytes (i8mm).
 *
 * Only the products of panels are here. The other kernels are neon_dot's, and so are the bits of every result. */
#include "kernels/kernels.h"

#if PT_HAS_NEON_I8MM

#include <arm_neon.h>
#include <math.h>
#include <string.h>

#include "os.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod,i8mm"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("arch=armv8.2-a+dotprod+i8mm")
#endif

#include "simd/neon_dot.h"

/* The instruction takes 8 columns of two rows by the same of two tokens, and gives [row][token]. */
#define DOTS_IN_PAIRS
INLINE void dot_pair(const vi *w, const int8_t *first, const int8_t *second, const int count, vi dots[2]) {
    int32x4_t low = {0}, high = {0}; /* rows 0 and 1, and rows 2 and 3 */
    UNROLL for (int j = 0; j < count; j += 2) {
        const int8x16_t x = vcombine_s8(vld1_s8(first + 4 * j), vld1_s8(second + 4 * j));
        low = vmmlaq_s32(low, (int8x16_t)vzip1q_s32(w[j], w[j + 1]), x);
        high = vmmlaq_s32(high, (int8x16_t)vzip2q_s32(w[j], w[j + 1]), x);
    }
    dots[0] = vuzp1q_s32(low, high);
    dots[1] = vuzp2q_s32(low, high);
}

#include "simd/products.h"

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

pt_kernels pt_kernels_neon_i8mm;

/* It runs on any processor, as the module loads. */
__attribute__((constructor)) static void fill_table(void) {
    pt_kernels_neon_i8mm = pt_kernels_neon_dot;
    pt_kernels_neon_i8mm.name = "neon_i8mm";
    pt_kernels_neon_i8mm.product = product;
    pt_kernels_neon_i8mm.accumulate = accumulate;
    pt_kernels_neon_i8mm.accumulate_tiles = accumulate_tiles;
}

#endif
