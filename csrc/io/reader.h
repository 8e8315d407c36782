/* Fills cache slots from storage, on a pool of threads. One thread makes all these calls. */
#ifndef PT_READER_H
#define PT_READER_H

#include "io/in_place.h"

typedef struct pt_reader pt_reader;

/* Adds its reads to *stats. */
pt_reader *pt_reader_create(const pt_residency_config *config, pt_stats *stats);
void pt_reader_destroy(pt_reader *reader);
void pt_reader_change(pt_reader *reader, const pt_residency_settings *settings);
/* Reads the whole pages around a range of the file into a slot, where the range then starts at
 * offset % PT_PAGE. A range that follows the previous one joins its read. With `verify`, the
 * read fails unless the pages match their checksums. */
void pt_reader_add(pt_reader *reader, int32_t slot, uint64_t offset, size_t bytes, bool urgent, bool verify);
/* The same for records that are read in place, which start at the slot's first byte. */
void pt_reader_add_records(pt_reader *reader, int32_t slot, pt_records records, bool urgent);
/* Starts what has been added. */
void pt_reader_flush(pt_reader *reader);
/* Makes a slot's read urgent, if it has not started. */
void pt_reader_promote(pt_reader *reader, int32_t slot);
/* Returns once the slot is filled, or false if any read so far has failed. */
bool pt_reader_wait(pt_reader *reader, int32_t slot);
/* Waits for both slots, moves the first one's cluster to the second, and leaves the first unused. */
void pt_reader_move(pt_reader *reader, int32_t from, int32_t to);
/* Forgets a failure, and fills and verifies every used slot again, on the caller's thread. */
void pt_reader_reload(pt_reader *reader);

#endif
