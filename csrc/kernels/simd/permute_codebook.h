/* For AVX-512: looks a small codebook's entries up by permuting it, 64 entries at a time. That is
 * faster than gathering them, by far where a processor's microcode slows gathers down. */

/* Each 16 bits of `indices` choose among 256 entries by their low byte. */
INLINE __m512i permute_256(const uint16_t *table, __m512i indices) {
    __m512i found[4];
    UNROLL for (int i = 0; i < 4; i++)
        found[i] = _mm512_permutex2var_epi16(_mm512_load_si512(table + 64 * i), indices, _mm512_load_si512(table + 64 * i + 32));
    const __mmask32 odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
    return _mm512_mask_mov_epi16(_mm512_mask_mov_epi16(found[0], odd, found[1]),
                                 _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128)),
                                 _mm512_mask_mov_epi16(found[2], odd, found[3]));
}

/* The levels of a part's weights, as if all were positive. Each lane looks two entries up at once. */
INLINE void permuted_levels(const pt_type type, const uint8_t *block, size_t strip, int part, vu levels[8]) {
    const pt_codebook *book = &pt_codebooks[type - PT_IQ1_S];
    const bool is_iq3 = type == PT_IQ3_XXS || type == PT_IQ3_S;
    const int pairs = is_iq3 ? 4 : 2;
    UNROLL for (int pair = 0; pair < pairs; pair++) {
        /* iq2_xs has two indices in a word. The others have four, of which a pair is every second one. */
        const bool is_wide = type == PT_IQ2_XS;
        const int first = is_wide ? 2 * pair : pair / 2 * 4 + pair % 2, second = first + (is_wide ? 1 : 2);
        const vu word = block_word(type, block, strip, 2 * part + (is_wide ? pair : pair / 2));
        const __m512i indices = (__m512i)(is_wide ? word : word >> pair % 2 * 8);
        __m512i found = permute_256(book->shorts, indices);
        if (pt_types[type].entries > 256) {
            const vu ninth_bits = is_wide ? word : repeat_byte(high_bits(type, block, strip, part), 0);
            const uint32_t places = is_wide ? 0x01000100 : 1u << first | 0x10000u << second;
            const __mmask32 upper = _mm512_test_epi16_mask((__m512i)ninth_bits, _mm512_set1_epi32((int)places));
            found = _mm512_mask_mov_epi16(found, upper, permute_256(book->shorts + 256, indices));
        }
        UNROLL for (int side = 0; side < 2; side++) {
            const int k = side ? second : first, fold = is_iq3 ? 4 : 2;
            const vu low = side ? (vu)found >> 16 : (vu)found, high = side ? (vu)found >> fold : (vu)found << (16 - fold);
            const vu codes = (vu)_mm512_mask_mov_epi16((__m512i)low, 0xaaaaaaaa, (__m512i)high);
            if (is_iq3) levels[k] = (vu)look_up(book->levels, codes & 0x07070707);
            else UNROLL for (int j = 0; j < 2; j++) levels[2 * k + j] = (vu)look_up(book->levels, codes >> 4 * j & 0x03030303);
        }
    }
}
