/* CRC32C (Castagnoli) of whole pages, on the processor's own instruction where it has one. */
#include <errno.h>
#include <string.h>

#include "os.h"

#define POLYNOMIAL 0x82f63b78u /* with its bits reversed */
#define PAGES_PER_LOOKUP 256

static uint64_t word_at(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

/* remainders[n][b] is that of the byte b followed by n zero bytes. */
static uint32_t remainders[8][256];

static void fill_remainders(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (size_t zeros = 0; zeros < 8; zeros++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? POLYNOMIAL : 0);
            remainders[zeros][byte] = crc;
        }
    }
}

static void checksum_portably(const uint8_t *data, size_t pages, uint32_t *checksums) {
    static pthread_once_t filled = PTHREAD_ONCE_INIT;
    pthread_once(&filled, fill_remainders);
    for (size_t page = 0; page < pages; page++) {
        uint32_t crc = UINT32_MAX;
        for (size_t at = 0; at < PT_PAGE; at += 8) {
            const uint64_t word = word_at(data + page * PT_PAGE + at) ^ crc;
            crc = 0;
            for (size_t byte = 0; byte < 8; byte++) crc ^= remainders[7 - byte][word >> 8 * byte & 255];
        }
        checksums[page] = ~crc;
    }
}

#if defined(__x86_64__)
#define HARDWARE __attribute__((target("sse4.2")))
#define ADD_WORD(crc, word) (uint32_t)__builtin_ia32_crc32di(crc, word)
#elif defined(__aarch64__) && defined(__clang__)
#define HARDWARE __attribute__((target("crc")))
#define ADD_WORD __builtin_arm_crc32cd
#elif defined(__aarch64__)
#define HARDWARE __attribute__((target("+crc")))
#define ADD_WORD __builtin_aarch64_crc32cx
#endif

#if defined(HARDWARE)
/* The instruction takes three cycles, and one can start in each, so three pages go side by side.
 * Where fewer are left, the last page fills the spare places, which costs no time. */
HARDWARE static void checksum_in_hardware(const uint8_t *data, size_t pages, uint32_t *checksums) {
    for (size_t a = 0; a < pages; a += 3) {
        const size_t b = pt_min(a + 1, pages - 1), c = pt_min(a + 2, pages - 1);
        uint32_t crc_a = UINT32_MAX, crc_b = UINT32_MAX, crc_c = UINT32_MAX;
        for (size_t at = 0; at < PT_PAGE; at += 8) {
            crc_a = ADD_WORD(crc_a, word_at(data + a * PT_PAGE + at));
            crc_b = ADD_WORD(crc_b, word_at(data + b * PT_PAGE + at));
            crc_c = ADD_WORD(crc_c, word_at(data + c * PT_PAGE + at));
        }
        checksums[a] = ~crc_a;
        checksums[b] = ~crc_b;
        checksums[c] = ~crc_c;
    }
}
#else
#define checksum_in_hardware checksum_portably
#endif

void pt_checksum_pages(const uint8_t *data, size_t pages, bool portable, uint32_t *checksums) {
    if (portable || !pt_os_has_crc32c()) checksum_portably(data, pages, checksums);
    else checksum_in_hardware(data, pages, checksums);
}

int pt_checksums_verify(const pt_checksums *stored, const uint8_t *data, uint64_t offset, size_t bytes) {
    uint32_t expected[PAGES_PER_LOOKUP], found[PAGES_PER_LOOKUP];
    for (size_t done = 0; done < bytes / PT_PAGE; done += PAGES_PER_LOOKUP) {
        const size_t pages = pt_min(bytes / PT_PAGE - done, PAGES_PER_LOOKUP);
        const uint64_t place = stored->offset + (offset / PT_PAGE + done) * sizeof *expected;
        const size_t size = pages * sizeof *expected;
        const int error = pt_os_read(stored->fd, &(struct iovec){expected, size}, 1, place, size);
        if (error) return error;
        pt_checksum_pages(data + done * PT_PAGE, pages, false, found);
        if (memcmp(found, expected, pages * sizeof *expected)) return EBADMSG;
    }
    return 0;
}
