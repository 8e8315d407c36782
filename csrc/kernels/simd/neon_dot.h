/* The primitives of NEON with its dot-product extension. */
#include "neon.h"

INLINE vi dot_small(const vi *w, const vi *x, const int count) {
    int32x4_t sum = {0};
    UNROLL for (int j = 0; j < count; j++) sum = vdotq_s32(sum, (int8x16_t)w[j], (int8x16_t)x[j]);
    return sum;
}

INLINE vi dot_q8(const vi w[8], const vi x[8]) { return dot_small(w, x, 8); }
