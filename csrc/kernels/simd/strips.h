/* A *strip* is the LANES rows of a panel that one vector holds. Each of these reads one strip's part
 * of a value that all 8 rows have, side by side, at `at`. */

INLINE vu strip_words(const uint8_t *at, size_t strip) { return (vu)load_ints(at + 4 * LANES * strip); }

INLINE vf strip_halves(const uint8_t *at, size_t strip) { return widen(at + 2 * LANES * strip); }

INLINE vu strip_bytes(const uint8_t *at, size_t strip) { return widen_bytes(at + LANES * strip); }
