/* Turns rows of GGUF blocks into panels. kernels/kernels.h describes a panel. No value changes. */
#include "io/interleave.h"

#include <string.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "kernels/kernels.h"
#include "os.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#define LINE_BYTES 64
/* Panels that cannot be stored as aligned vectors are made in a buffer first. It is small enough to
 * stay in the nearest cache, and any block fits. */
#define BUFFER_BYTES 2304

/* Memory bounds this work, so 16 bytes at a time are enough, and every processor has those. */
typedef uint32_t words __attribute__((vector_size(16)));
typedef uint16_t halves __attribute__((vector_size(16)));

#if defined(__clang__)
#define SHUFFLE(type, a, b, ...) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

INLINE words load(const uint8_t *from) {
    words x;
    memcpy(&x, from, sizeof x);
    return x;
}

/* An ordinary store first fetches the line that it overwrites, which halves the speed of writing to
 * memory. One that goes past the cache does not, but it must be aligned. */
INLINE void store(bool past_cache, uint8_t *to, words x) {
#if defined(__x86_64__)
    if (past_cache) {
        _mm_stream_si128((void *)to, (__m128i)x);
        return;
    }
#endif
    (void)past_cache;
    memcpy(to, &x, sizeof x);
}

/* Transposes four vectors of four words, and stores the results `step` bytes apart. */
INLINE void store_transposed(bool past_cache, uint8_t *to, size_t step, const words x[4]) {
    const words pairs[2][2] = {
        {SHUFFLE(words, x[0], x[1], 0, 4, 1, 5), SHUFFLE(words, x[2], x[3], 0, 4, 1, 5)},
        {SHUFFLE(words, x[0], x[1], 2, 6, 3, 7), SHUFFLE(words, x[2], x[3], 2, 6, 3, 7)},
    };
    UNROLL for (size_t i = 0; i < 2; i++) {
        store(past_cache, to + 2 * i * step, SHUFFLE(words, pairs[i][0], pairs[i][1], 0, 1, 4, 5));
        store(past_cache, to + (2 * i + 1) * step, SHUFFLE(words, pairs[i][0], pairs[i][1], 2, 3, 6, 7));
    }
}

INLINE uint32_t load_word(const uint8_t *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word;
}

INLINE void move_words(bool past_cache, const uint8_t *from, size_t stride, size_t bytes, uint8_t *to) {
    size_t at = 0;
    for (; at + 16 <= bytes; at += 16) {
        UNROLL for (size_t first = 0; first < PT_PANEL; first += 4) {
            words x[4];
            UNROLL for (size_t row = 0; row < 4; row++) x[row] = load(from + (first + row) * stride + at);
            store_transposed(past_cache, to + PT_PANEL * at + 4 * first, 4 * PT_PANEL, x);
        }
    }
    for (; at < bytes; at += 4) {
        UNROLL for (size_t first = 0; first < PT_PANEL; first += 4) {
            words x = {0};
            UNROLL for (size_t row = 0; row < 4; row++) x[row] = load_word(from + (first + row) * stride + at);
            store(past_cache, to + PT_PANEL * at + 4 * first, x);
        }
    }
}

INLINE halves not_finite(halves x, uint16_t exponent) { return (halves)((x & exponent) == exponent); }

/* Returns lanes that are not 0 where a float is not finite. */
INLINE halves move_halves(bool past_cache, const pt_block_form form, const uint8_t *from, size_t stride, uint8_t *to) {
    halves bad = {0};
    size_t at = 0;
    for (; at + 16 <= form.half_bytes; at += 16) {
        words low[4], high[4];
        UNROLL for (size_t pair = 0; pair < 4; pair++) {
            const words a = load(from + 2 * pair * stride + at), b = load(from + (2 * pair + 1) * stride + at);
            bad |= not_finite((halves)a, form.exponent_bits) | not_finite((halves)b, form.exponent_bits);
            low[pair] = (words)SHUFFLE(halves, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
            high[pair] = (words)SHUFFLE(halves, a, b, 4, 12, 5, 13, 6, 14, 7, 15);
        }
        store_transposed(past_cache, to + PT_PANEL * at, 16, low);
        store_transposed(past_cache, to + PT_PANEL * (at + 8), 16, high);
    }
    for (; at < form.half_bytes; at += 2) {
        halves x = {0};
        UNROLL for (size_t row = 0; row < PT_PANEL; row++) {
            uint16_t half;
            memcpy(&half, from + row * stride + at, 2);
            x[row] = half;
        }
        if (at < form.float_bytes) bad |= not_finite(x, form.exponent_bits);
        store(past_cache, to + PT_PANEL * at, (words)x);
    }
    return bad;
}

/* Whole blocks of 8 rows. */
INLINE bool move_blocks(bool past_cache, const pt_block_form form, const uint8_t *from, size_t stride, size_t blocks,
                        uintptr_t upcoming, uint8_t *to) {
    const size_t lead = form.single_bytes + form.half_bytes, block_bytes = PT_PANEL * form.bytes;
    const size_t first_half = form.halves_last ? form.bytes - form.half_bytes : form.single_bytes;
    const size_t first_word = form.halves_last ? form.single_bytes : lead;
    halves bad = {0};
    for (size_t block = 0; block < blocks; block++, from += form.bytes, to += block_bytes, upcoming += block_bytes) {
        for (size_t at = 0; at < block_bytes; at += LINE_BYTES) __builtin_prefetch((const void *)(upcoming + at));
        for (size_t at = 0; at < form.single_bytes; at++)
            UNROLL for (size_t row = 0; row < PT_PANEL; row++) to[PT_PANEL * at + row] = from[row * stride + at];
        bad |= move_halves(past_cache, form, from + first_half, stride, to + PT_PANEL * form.single_bytes);
        move_words(past_cache, from + first_word, stride, form.bytes - lead, to + PT_PANEL * lead);
    }
    const words any = (words)bad;
    return !(any[0] | any[1] | any[2] | any[3]);
}

/* Whole blocks of so many panels, whose results are `step` bytes apart. */
typedef struct {
    size_t panels, blocks, step;
    uintptr_t upcoming;
    uint8_t *to;
} whole_panels;

INLINE bool move_panels(bool past_cache, const pt_block_form form, const pt_rows rows, const whole_panels job) {
    bool finite = true;
    for (size_t p = 0; p < job.panels; p++)
        finite &= move_blocks(past_cache, form, rows.data + p * PT_PANEL * rows.stride, rows.stride, job.blocks,
                              job.upcoming + p * job.step, job.to + p * job.step);
    return finite;
}

/* Short blocks would spend much of their time on the loops, so the common ones get their own. */
#define IF_FORM(past_cache, size, singles, half_size) \
    if (form->bytes == size && form->single_bytes == singles && form->half_bytes == half_size && !form->halves_last) \
        return move_panels(past_cache, (pt_block_form){32, size, singles, half_size, false, 0x7c00, half_size}, *rows, \
                           job);

static bool move_past_cache(const pt_block_form *form, const pt_rows *rows, whole_panels job) {
    IF_FORM(true, 18, 0, 2)
    IF_FORM(true, 22, 0, 2)
    IF_FORM(true, 34, 0, 2)
    return move_panels(true, *form, *rows, job);
}

static bool move_to_buffer(const pt_block_form *form, const pt_rows *rows, whole_panels job) {
    IF_FORM(false, 17, 1, 0)
    return move_panels(false, *form, *rows, job);
}

/* One block of one panel, some of whose rows or columns are missing. */
static bool move_padded(const pt_block_form *form, const pt_rows *rows, size_t panel, size_t block, uint8_t *to) {
    uint8_t padded[PT_PANEL][PT_MAX_BLOCK_BYTES] = {{0}};
    const size_t at = block * form->bytes, first = panel * PT_PANEL;
    for (size_t row = first; row < pt_min(first + PT_PANEL, rows->count) && at < rows->bytes; row++)
        memcpy(padded[row - first], rows->data + row * rows->stride + at, pt_min(form->bytes, rows->bytes - at));
    const pt_rows whole = {.data = padded[0], .stride = sizeof padded[0]};
    return move_to_buffer(form, &whole, (whole_panels){1, 1, 0, (uintptr_t)padded, to});
}

static bool fill_buffer(const pt_block_form *form, const pt_rows *rows, size_t panels, size_t blocks,
                        uintptr_t upcoming, uint8_t *out) {
    const size_t block_bytes = PT_PANEL * form->bytes, step = blocks * block_bytes;
    const whole_panels whole = {pt_min(rows->count / PT_PANEL, panels), pt_min(rows->bytes / form->bytes, blocks), step,
                                upcoming, out};
    bool finite = move_to_buffer(form, rows, whole);
    for (size_t panel = whole.blocks < blocks ? 0 : whole.panels; panel < panels; panel++)
        for (size_t block = panel < whole.panels ? whole.blocks : 0; block < blocks; block++)
            finite &= move_padded(form, rows, panel, block, out + panel * step + block * block_bytes);
    return finite;
}

static void copy_past_cache(uint8_t *to, const uint8_t *from, size_t bytes) {
    size_t at = pt_min(-(uintptr_t)to % 16, bytes);
    if (at) memcpy(to, from, at);
    for (; at + 16 <= bytes; at += 16) store(true, to + at, load(from + at));
    if (at < bytes) memcpy(to + at, from + at, bytes - at);
}

void pt_interleave_finish(void) {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

bool pt_interleave_start(const pt_block_form *form, const pt_rows *rows, size_t panels, size_t blocks,
                         uintptr_t upcoming, uint8_t *out) {
    const size_t block_bytes = PT_PANEL * form->bytes;
    const bool padded = rows->count < panels * PT_PANEL || rows->bytes < blocks * form->bytes;
    if (!padded && !form->single_bytes && (uintptr_t)out % 16 == 0)
        return move_past_cache(form, rows, (whole_panels){panels, blocks, blocks * block_bytes, upcoming, out});

    _Alignas(LINE_BYTES) uint8_t buffer[BUFFER_BYTES];
    const size_t fit = sizeof buffer / block_bytes, panels_at_once = blocks && fit > blocks ? fit / blocks : 1;
    size_t done = 0;
    bool finite = true;
    for (size_t panel = 0; panel < panels; panel += panels_at_once) {
        for (size_t block = 0; block < blocks; block += fit) {
            const size_t down = pt_min(panels_at_once, panels - panel), across = pt_min(fit, blocks - block);
            const pt_rows part = pt_rows_from(rows, panel * PT_PANEL, block * form->bytes);
            finite &= fill_buffer(form, &part, down, across, upcoming + done, buffer);
            copy_past_cache(out + done, buffer, down * across * block_bytes);
            done += down * across * block_bytes;
        }
    }
    return finite;
}

bool pt_interleave(const pt_block_form *form, const pt_rows *rows, size_t panels, size_t blocks, uint8_t *out) {
    const bool finite = pt_interleave_start(form, rows, panels, blocks, pt_row_address(rows, PT_PANEL), out);
    pt_interleave_finish();
    return finite;
}
