/* Reads scattered rows of a table on disk, many at once, through a ring of slots. */
#include <stdlib.h>
#include <string.h>

#include "io/reader.h"
#include "os.h"

struct pt_table {
    pt_reader *reader;
    pt_stats stats;
    uint8_t *slots;
    size_t row_bytes, slot_bytes;
    const int64_t *offsets;
    size_t count;
};

/* A row may start anywhere in a page. */
static size_t slot_bytes(size_t row_bytes) { return pt_round_up(row_bytes, PT_PAGE) + PT_PAGE; }

size_t pt_table_bytes(size_t row_bytes) { return PT_TABLE_SLOTS * slot_bytes(row_bytes); }

pt_table *pt_table_create(int fd, bool direct, const pt_checksums *checksums, size_t row_bytes) {
    pt_table *t = calloc(1, sizeof *t);
    if (!t) return NULL;
    t->row_bytes = row_bytes;
    t->slot_bytes = slot_bytes(row_bytes);
    t->slots = pt_os_map(pt_table_bytes(row_bytes));
    const pt_residency_config config = {.slots = t->slots, .slot_count = PT_TABLE_SLOTS, .slot_bytes = t->slot_bytes,
                                        .fd = fd, .direct = direct, .checksums = checksums,
                                        .settings.io_depth = PT_TABLE_READERS};
    if (t->slots && (t->reader = pt_reader_create(&config, &t->stats))) return t;
    pt_table_destroy(t);
    return NULL;
}

void pt_table_destroy(pt_table *t) {
    if (!t) return;
    pt_reader_destroy(t->reader);
    if (t->slots) pt_os_unmap(t->slots, pt_table_bytes(t->row_bytes));
    free(t);
}

static void start_read(pt_table *t, size_t index) {
    if (index >= t->count) return;
    pt_reader_add(t->reader, (int32_t)(index % PT_TABLE_SLOTS), (uint64_t)t->offsets[index], t->row_bytes, true, true);
    pt_reader_flush(t->reader);
}

void pt_table_request(pt_table *t, const int64_t *offsets, size_t count) {
    if (t->stats.read_errno) pt_reader_reload(t->reader);
    t->offsets = offsets;
    t->count = count;
    for (size_t i = 0; i < PT_TABLE_SLOTS; i++) start_read(t, i);
}

int pt_table_collect(pt_table *t, uint8_t *rows) {
    for (size_t i = 0; i < t->count; i++) {
        const size_t slot = i % PT_TABLE_SLOTS;
        if (!pt_reader_wait(t->reader, (int32_t)slot)) return t->stats.read_errno;
        memcpy(rows + i * t->row_bytes, t->slots + slot * t->slot_bytes + t->offsets[i] % PT_PAGE, t->row_bytes);
        start_read(t, i + PT_TABLE_SLOTS);
    }
    return 0;
}

uint64_t pt_table_read_bytes(const pt_table *t) { return t->stats.read_bytes; }
