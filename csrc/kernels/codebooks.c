/* The codebooks of the iq1, iq2 and iq3 types.
 *
 * In `words`, an iq3 entry is a level in each byte. The others have 8 weights, each one of three values,
 * so they hold codes from 0 to 2: the first four in the low halves of the bytes, and the rest in the high.
 *
 * `shorts` has the entries of a small codebook once more, for AVX-512. They are words of codes, with the
 * upper two bytes folded into the unused bits of the lower two. `levels` has the level of each code. */
#include "kernels/kernels.h"

pt_codebook pt_codebooks[PT_IQ3_S - PT_IQ1_S + 1];

static uint32_t code_of(pt_type type, int value) {
    if (type == PT_IQ1_S || type == PT_IQ1_M) return (uint32_t)(value + 1) & 3; /* -1, 0 or 1 */
    if (type == PT_IQ3_S) return (uint32_t)(value / 2) & 7;                     /* odd, up to 15 */
    if (type == PT_IQ3_XXS) return (uint32_t)(value / 8) & 7;                   /* about 8 apart, up to 62 */
    return (uint32_t)(value / 16) & 3;                                          /* 8, 25 or 43 */
}

bool pt_set_codebook(pt_type type, const int8_t *values, size_t count) {
    const bool is_iq3 = type == PT_IQ3_XXS || type == PT_IQ3_S;
    const size_t width = is_iq3 ? 4 : 8;
    if (count != pt_types[type].entries * width) return false;
    for (size_t entry = 0; entry < pt_types[type].entries; entry++) {
        pt_codebook *book = &pt_codebooks[type - PT_IQ1_S];
        uint32_t codes = 0, levels = 0;
        for (size_t i = 0; i < width; i++) {
            const int value = values[entry * width + i];
            const uint32_t code = code_of(type, value);
            book->levels[code] = (uint8_t)(value + pt_types[type].bias);
            codes |= code << (i % 4 * 8 + i / 4 * 4);
            levels |= (uint32_t)book->levels[code] << i % 4 * 8;
        }
        book->words[entry] = is_iq3 ? levels : codes;
        if (entry < PT_FEW_ENTRIES) book->shorts[entry] = (uint16_t)(codes | codes >> 16 << (is_iq3 ? 4 : 2));
    }
    return true;
}
