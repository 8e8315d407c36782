/* AArch64 with the dot-product extension. */
#include "kernels/kernels.h"

#if defined(__aarch64__)

#include <arm_neon.h>
#include <math.h>
#include <string.h>

#include "os.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#else
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#include "simd/neon.h"

INLINE vi dot_small(const vi *w, const vi *x, const int count) {
    int32x4_t sum = {0};
    UNROLL for (int j = 0; j < count; j++) sum = vdotq_s32(sum, (int8x16_t)w[j], (int8x16_t)x[j]);
    return sum;
}

INLINE vi dot_q8(const vi w[8], const vi x[8]) { return dot_small(w, x, 8); }

#define TABLE pt_kernels_neon_dot
#define NAME "neon_dot"
#include "simd/table.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif
