/* A *strip* is the LANES rows of a panel that one vector holds. Each of these reads one strip's part
 * of a value that all 8 rows have, side by side, at `at`. */

INLINE vu strip_words(const uint8_t *at, size_t strip) { return (vu)load_ints(at + 4 * LANES * strip); }

INLINE vf strip_halves(const uint8_t *at, size_t strip) { return widen(at + 2 * LANES * strip); }

INLINE vu strip_bytes(const uint8_t *at, size_t strip) { return widen_bytes(at + LANES * strip); }

INLINE vu strip_shorts(const uint8_t *at, size_t strip) { return widen_shorts(at + 2 * LANES * strip); }

/* Byte i of each lane comes from `set` where bit 4 * nibble + i of `bits` is, and else from `clear`. */
INLINE vu choose_bytes(vu bits, const int nibble, vu set, vu clear) {
    const vu places = (vu){0} + (0x08040201u << nibble % 2 * 4);
    const vu mask = (vu)((unsigned_octets)(repeat_byte(bits, nibble / 2) & places) == (unsigned_octets)places);
    return clear ^ (mask & (set ^ clear));
}

/* Levels that fill a byte keep their sign here, for dot_q8, unless dot_small takes any byte without one. */
#ifndef BYTE_BIAS
#define BYTE_BIAS 0
#endif
