/* Any AArch64 processor. */
#include "kernels/kernels.h"

#if defined(__aarch64__)

#include <arm_neon.h>

#include "simd/neon.h"

/* Sums the products of `count` vectors in int16, a byte to an element, and then each lane's four
 * elements in int32. */
INLINE vi dot_small(const vi *w, const vi *x, const int count) {
    int16x8_t low = {0}, high = {0};
    UNROLL for (int j = 0; j < count; j++) {
        low = vmlal_s8(low, vget_low_s8((int8x16_t)w[j]), vget_low_s8((int8x16_t)x[j]));
        high = vmlal_high_s8(high, (int8x16_t)w[j], (int8x16_t)x[j]);
    }
    return vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
}

INLINE vi dot_q8(const vi w[8], const vi x[8]) {
    /* Only two products of at most 128 * 127 fit in an int16. */
    vi sum = {0};
    UNROLL for (int j = 0; j < 8; j += 2) sum += dot_small(w + j, x + j, 2);
    return sum;
}

#define TABLE pt_kernels_neon
#define NAME "neon"
#include "simd/table.h"

#endif
