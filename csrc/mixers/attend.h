/* Attention of queries over a KV cache, on all threads.
 *
 * A query takes the cache a span at a time. Each span gives a partial result with a softmax of its own,
 * and those are merged in order. Spans start at multiples of PT_KV_SPAN, so a query's result is the same
 * in any batch, and however the spans are shared among threads. */
#ifndef PT_ATTEND_H
#define PT_ATTEND_H

#include "cpu.h"
#include "mixers/kv_cache.h"
#include "os.h"

/* Working memory. */
typedef struct {
    float *work;     /* [threads, work_floats] */
    float *partials; /* [spans of a round, heads] partial results, for one token */
    float *totals;   /* [heads] of the same */
    uint8_t *copies; /* [threads] spans, for the positions that an indexer chose */
    size_t work_floats;
} pt_attend_memory;

typedef struct {
    pt_cpu *cpu;
    const pt_attention_shape *shape;
    pt_attend_memory memory;
    pt_kv_cache cache;
    const float *sinks;   /* [heads], or NULL */
    const float *queries; /* [tokens, query_stride], already scaled */
    size_t query_stride;
    float *attended; /* out: [tokens, heads * head_dim] */
} pt_attending;

pt_kv_cache pt_kv_cache_of(const pt_attention_shape *shape, void *data);
pt_attend_memory pt_attend_lay_out(pt_arena *arena, const pt_attention_shape *shape, size_t threads);

/* For `count` tokens from `first` on. The first is at `position`, and all are in the cache. */
void pt_attend(const pt_attending *attending, size_t first, size_t position, size_t count);
/* For one token, over so many chosen positions. */
void pt_attend_chosen(const pt_attending *attending, size_t token, const pt_kv_choice *choice, size_t positions);

#endif
