/* The parts of the operating-system layer that only C uses. */
#ifndef PT_OS_H
#define PT_OS_H

#include <pthread.h>
#include <sys/uio.h>

#include "pinfer.h"

/* Offsets, lengths and addresses of direct reads are multiples of this. */
#define PT_PAGE 4096

static inline size_t pt_round_up(size_t value, size_t step) {
    return (value + step - 1) / step * step;
}

static inline size_t pt_min(size_t a, size_t b) { return a < b ? a : b; }

/* Hands out consecutive parts of one block. With a NULL base it only adds up their sizes, so one
 * function both measures an object's memory and lays it out. */
typedef struct {
    uint8_t *base;
    size_t used;
} pt_arena;

static inline void *pt_take(pt_arena *arena, size_t bytes) {
    void *part = arena->base ? arena->base + arena->used : NULL;
    arena->used += pt_round_up(bytes, 64);
    return part;
}

uint64_t pt_os_now_ns(void);
/* Fills the parts, which it may alter. Returns 0 or an errno; EIO if the file ends within `needed` bytes. */
int pt_os_read(int fd, struct iovec *parts, int count, uint64_t offset, size_t needed);
/* One step of a busy wait that has taken `spins` steps so far. */
void pt_os_relax(unsigned spins);
void pt_os_confine(pthread_t thread, const int32_t *processors, size_t count);
bool pt_os_has_neon_dot(void);
bool pt_os_has_neon_i8mm(void);
bool pt_os_has_crc32c(void);

#endif
