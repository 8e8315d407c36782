/* CRC32C against its definition, and the reader's use of it. */
#include <errno.h>
#include <unistd.h>

#include "check.h"

enum { PAGES = 300 }; /* more than one lookup takes */

static uint32_t bit_by_bit(const uint8_t *data, size_t bytes) {
    uint32_t crc = UINT32_MAX;
    for (size_t bit = 0; bit < 8 * bytes; bit++)
        crc = crc >> 1 ^ ((crc ^ data[bit / 8] >> bit % 8) & 1 ? 0x82f63b78 : 0);
    return ~crc;
}

static void check_values(const uint8_t *content) {
    CHECK(bit_by_bit((const uint8_t *)"123456789", 9) == 0xe3069283); /* CRC32C's published check */
    for (size_t pages = 1; pages <= 7; pages++) {
        const uint8_t *data = content + (PAGES - pages) * PT_PAGE;
        uint32_t *found = malloc(pages * sizeof *found);
        for (int portable = 0; portable < 2; portable++) {
            memset(found, 0, pages * sizeof *found);
            pt_checksum_pages(data, pages, portable, found);
            for (size_t page = 0; page < pages; page++) CHECK(found[page] == bit_by_bit(data + page * PT_PAGE, PT_PAGE));
        }
        free(found);
    }
}

static void check_verify(const pt_checksums *stored, uint8_t *content) {
    CHECK(pt_checksums_verify(stored, content, 0, PAGES * PT_PAGE) == 0);
    CHECK(pt_checksums_verify(stored, content + 5 * PT_PAGE, 5 * PT_PAGE, PT_PAGE) == 0);
    CHECK(pt_checksums_verify(stored, content, PT_PAGE, PT_PAGE) == EBADMSG);
    CHECK(pt_checksums_verify(stored, content, PAGES * PT_PAGE, PT_PAGE) == EIO);
    const size_t places[] = {0, PT_PAGE - 1, 256 * PT_PAGE, PAGES * PT_PAGE - 1};
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        content[places[i]] ^= 0x10;
        CHECK(pt_checksums_verify(stored, content, 0, PAGES * PT_PAGE) == EBADMSG);
        content[places[i]] ^= 0x10;
    }
}

enum { NEURONS = 8, RECORD = 3000, SLOT = 2 * PT_PAGE };

/* Asks for every neuron. Whatever is lent must be right. */
static int64_t run_layer(pt_residency *r, const pt_residency_config *c, const uint8_t *content) {
    pt_residency_request(r, 0, &(pt_units){(int32_t[]){0}, 1, NEURONS});
    int64_t count;
    while ((count = pt_residency_next(r)) && count != PT_READ_FAILED) {
        for (const pt_cluster *b = c->batch; b - c->batch < count; b++)
            CHECK(!memcmp(c->slots + b->offset, content + b->first_neuron * RECORD, RECORD));
        if (count == PT_SLOTS_FULL) pt_residency_release(r);
    }
    pt_residency_release(r);
    return count;
}

static void check_reader(int fd, const pt_checksums *stored, const uint8_t *content, size_t slots, size_t damaged) {
    const int64_t cold[NEURONS] = {-1, -1, -1, -1, -1, -1, -1, -1};
    pt_cluster batch[NEURONS];
    const pt_residency_config config = {
        .layer_count = 1, .cluster_neurons = 1,
        .layers = &(pt_stored_layer){.experts = 1, .expert_neurons = NEURONS, .record_neurons = 1, .record_bytes = RECORD},
        .pinned_offsets = cold, .pinned_buffers = cold,
        .slots = malloc(slots * SLOT), .slot_count = slots, .slot_bytes = SLOT,
        .fd = fd, .direct = true, .checksums = stored, .settings = {.window = 1, .io_depth = 2, .merge_bytes = 4 * PT_PAGE},
        .batch = batch};
    pt_residency *r = pt_residency_create(&config);
    CHECK(pwrite(fd, &(uint8_t){content[damaged] ^ 1}, 1, (off_t)damaged) == 1);
    CHECK(run_layer(r, &config, content) == PT_READ_FAILED && pt_residency_stats(r).read_errno == EBADMSG);
    pt_residency_reload(r);
    CHECK(run_layer(r, &config, content) == PT_READ_FAILED); /* nothing has been repaired yet */

    pt_residency_stats(r);
    CHECK(pwrite(fd, content + damaged, 1, (off_t)damaged) == 1);
    pt_residency_reload(r);
    for (int token = 0; token < 2; token++) CHECK(run_layer(r, &config, content) == 0);
    pt_residency_destroy(r);
    free(config.slots);
}

void test_checksums(size_t isa) {
    (void)isa;
    uint8_t *content = random_weights(PT_Q8_0, PAGES * PT_PAGE);
    uint32_t checksums[PAGES];
    pt_checksum_pages(content, PAGES, false, checksums);
    FILE *file = tmpfile();
    CHECK(file && fwrite(content, PT_PAGE, PAGES, file) == PAGES);
    CHECK(fwrite(checksums, sizeof checksums, 1, file) == 1 && !fflush(file));
    const pt_checksums stored = {fileno(file), PAGES * PT_PAGE};

    check_values(content);
    check_verify(&stored, content);
    for (size_t slots = 1; slots <= NEURONS; slots *= 2)
        for (size_t damaged = 0; damaged < NEURONS * RECORD; damaged += 2600)
            check_reader(fileno(file), &stored, content, slots, damaged);
    fclose(file);
    free(content);
}
