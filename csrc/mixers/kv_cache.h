/* One layer's keys and values, in the blocks that kernels.h describes.
 *
 * It is [spans][KV heads][blocks of a span], and the last span may be short. So a text fills it from the
 * start, and the memory past that is not touched. Position p lies in slot p % slots, so under a window
 * the cache is a ring. */
#ifndef PT_KV_CACHE_H
#define PT_KV_CACHE_H

#include "kernels/kernels.h"

typedef struct {
    uint8_t *data;
    pt_type type;
    size_t heads;
    size_t dim, slots; /* multiples of PT_KV_BLOCK */
} pt_kv_cache;

size_t pt_kv_bytes(const pt_kv_cache *cache);
/* The block that holds a position. */
uint8_t *pt_kv_block(const pt_kv_cache *cache, size_t head, size_t position);
/* key, value: [dim] */
void pt_kv_write(const pt_kernels *kernels, const pt_kv_cache *cache, size_t head, size_t position, const float *key,
                 const float *value);

/* Neighbouring positions that are copied as one. */
#define PT_WIDE_RUN 4

/* Some of a cache's positions, in runs of 1 or of PT_WIDE_RUN that start at a multiple of that. */
typedef struct {
    const uint32_t *starts;
    size_t run;
} pt_kv_choice;

/* Copies the chosen positions [first, first + count) of one head to the start of a cache of one head. */
void pt_kv_gather(const pt_kv_cache *cache, size_t head, const pt_kv_choice *choice, size_t first, size_t count,
                  const pt_kv_cache *to);

#endif
