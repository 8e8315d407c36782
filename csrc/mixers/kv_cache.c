#include "mixers/kv_cache.h"

#include <string.h>

#include "os.h"

/* Where a q8_0 square's scales start. */
#define SCALES_AT (PT_KV_BLOCK * PT_KV_BLOCK)

/* Of a block's keys, or of its values. */
static size_t half_bytes(const pt_kv_cache *cache) { return cache->dim / PT_KV_BLOCK * pt_square_bytes(cache->type); }

size_t pt_kv_bytes(const pt_kv_cache *cache) { return cache->heads * cache->slots / PT_KV_BLOCK * 2 * half_bytes(cache); }

uint8_t *pt_kv_block(const pt_kv_cache *cache, size_t head, size_t position) {
    const size_t slot = position % cache->slots, start = slot - slot % PT_KV_SPAN;
    const size_t before = start * cache->heads + head * pt_min(PT_KV_SPAN, cache->slots - start) + slot - start;
    return cache->data + before / PT_KV_BLOCK * 2 * half_bytes(cache);
}

/* 32 dimensions of one position, whose values lie `step` apart from `first`. */
static inline void write_part(const pt_kernels *kernels, pt_type type, const float *x, uint8_t *square, size_t place,
                              size_t first, const size_t step) {
    uint16_t halves[PT_KV_BLOCK];
    if (type == PT_F16) {
        kernels->narrow(x, PT_KV_BLOCK, halves);
        for (size_t i = 0; i < PT_KV_BLOCK; i++) memcpy(square + 2 * (first + i * step), halves + i, 2);
        return;
    }
    pt_block block;
    kernels->prepare(type, x, PT_KV_BLOCK, &block);
    for (size_t i = 0; i < PT_KV_BLOCK; i++) square[first + i * step] = (uint8_t)(block.values[i] + PT_KV_BIAS);
    kernels->narrow((float[8]){block.scale}, 8, halves);
    memcpy(square + SCALES_AT + 2 * place, halves, 2);
}

void pt_kv_write(const pt_kernels *kernels, const pt_kv_cache *cache, size_t head, size_t position, const float *key,
                 const float *value) {
    const size_t place = position % PT_KV_BLOCK;
    uint8_t *square = pt_kv_block(cache, head, position);
    for (size_t i = 0; i < cache->dim; i += PT_KV_BLOCK, square += pt_square_bytes(cache->type)) {
        write_part(kernels, cache->type, key + i, square, place, place, PT_KV_BLOCK);
        write_part(kernels, cache->type, value + i, square + half_bytes(cache), place, place * PT_KV_BLOCK, 1);
    }
}

/* `run` and the bytes of a value are constants, so each copy is one move. */
static inline void copy_run(const pt_kv_cache *cache, const size_t run, const size_t size, const uint8_t *from,
                            size_t place, uint8_t *to, size_t new_place) {
    const size_t values = half_bytes(cache), row = PT_KV_BLOCK * size;
    for (size_t at = 0; at < values; at += pt_square_bytes(cache->type)) {
        for (size_t i = 0; i < PT_KV_BLOCK; i++)
            memcpy(to + at + i * row + new_place * size, from + at + i * row + place * size, run * size);
        memcpy(to + values + at + new_place * row, from + values + at + place * row, run * row);
        for (size_t scales = at + SCALES_AT; size == 1 && scales < 2 * values; scales += values)
            memcpy(to + scales + 2 * new_place, from + scales + 2 * place, 2 * run);
    }
}

void pt_kv_gather(const pt_kv_cache *cache, size_t head, const pt_kv_choice *choice, size_t first, size_t count,
                  const pt_kv_cache *to) {
    for (size_t done = 0; done < count; done += choice->run) {
        const size_t position = choice->starts[(first + done) / choice->run];
        const size_t place = position % PT_KV_BLOCK, new_place = done % PT_KV_BLOCK;
        const uint8_t *from = pt_kv_block(cache, head, position);
        uint8_t *block = pt_kv_block(to, 0, done);
        if (choice->run == 1) copy_run(cache, 1, cache->type == PT_F16 ? 2 : 1, from, place, block, new_place);
        else if (cache->type == PT_F16) copy_run(cache, PT_WIDE_RUN, 2, from, place, block, new_place);
        else copy_run(cache, PT_WIDE_RUN, 1, from, place, block, new_place);
    }
}
