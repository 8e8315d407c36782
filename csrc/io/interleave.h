/* pt_interleave in two steps, for a caller that makes many small calls. */
#ifndef PT_INTERLEAVE_H
#define PT_INTERLEAVE_H

#include "pinfer.h"

/* The processor does not foresee reads of 8 rows at once. So for each byte that is moved, one from the
 * address `upcoming` on is prefetched, for later panels. It need not be valid. */
bool pt_interleave_start(const pt_block_form *form, const pt_rows *rows, size_t panels, size_t blocks,
                         uintptr_t upcoming, uint8_t *out);
/* Until this returns, other threads may not see what this thread has written. */
void pt_interleave_finish(void);

static inline uintptr_t pt_row_address(const pt_rows *all, size_t row) { return (uintptr_t)all->data + row * all->stride; }

/* The rows from `row` on, and their bytes from `byte` on. */
static inline pt_rows pt_rows_from(const pt_rows *all, size_t row, size_t byte) {
    if (row >= all->count || byte >= all->bytes) return (pt_rows){.data = all->data};
    return (pt_rows){all->data + row * all->stride + byte, all->stride, all->count - row, all->bytes - byte};
}

#endif
