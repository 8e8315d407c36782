/* The primitives that all NEON builds share: all but the two dot products. */
#define LANES 4
#include "types.h"

INLINE vf fused(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }

INLINE vf larger(vf a, vf b) { return vmaxq_f32(a, b); }

INLINE vf widen(const void *halves) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(halves))); }

INLINE void narrow_to(uint16_t *halves, vf x) {
    vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

INLINE void add_to(double *sums, vf x) {
    vst1q_f64(sums, vld1q_f64(sums) + vcvt_f64_f32(vget_low_f32(x)));
    vst1q_f64(sums + 2, vld1q_f64(sums + 2) + vcvt_high_f64_f32(x));
}

INLINE vu widen_bytes(const uint8_t *bytes) {
    return vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8((uint8x16_t)splat_word(bytes)))));
}

INLINE vu widen_shorts(const uint8_t *shorts) { return vmovl_u16(vreinterpret_u16_u8(vld1_u8(shorts))); }

INLINE vu repeat_byte(vu words, const int index) {
    const vu firsts = {0, 0x04040404, 0x08080808, 0x0c0c0c0c};
    return (vu)vqtbl1q_u8((uint8x16_t)words, (uint8x16_t)(firsts + 0x01010101u * (uint32_t)index));
}

INLINE vu gather(const uint32_t *table, vu i) { return (vu){table[i[0]], table[i[1]], table[i[2]], table[i[3]]}; }

INLINE vi look_up(const uint8_t table[16], vu indices) { return (vi)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices); }

INLINE void pack_bytes(const vi x[8], int8_t *bytes) {
    UNROLL for (int i = 0; i < 8; i += 2) vst1_s8(bytes + 4 * i, vmovn_s16(vcombine_s16(vmovn_s32(x[i]), vmovn_s32(x[i + 1]))));
}
