/* The part of attention that chooses, past a budget, the positions that a token sees. */
#ifndef PT_INDEXER_H
#define PT_INDEXER_H

#include "mixers/rotary.h"
#include "os.h"

typedef struct pt_indexer pt_indexer;

/* Returns NULL where the arena only measures. */
pt_indexer *pt_indexer_lay_out(pt_arena *arena, const pt_attention_shape *shape, size_t threads);

/* How many of a call's tokens still see every position. They are its first ones. */
size_t pt_indexer_dense_tokens(const pt_indexer *indexer, size_t position, size_t tokens);

/* Projects a call's rows of `normed`, and caches their keys after attention's own in kv_cache. */
void pt_indexer_begin(pt_indexer *indexer, const pt_decoder *decoder, const pt_attention_weights *weights,
                      void *kv_cache, size_t row, size_t position, size_t tokens);

/* Attention for one of that call's tokens, whose keys and values are cached, over the positions that
 * it chooses. queries, attended: [heads, head_dim] */
void pt_indexer_attend(pt_indexer *indexer, const pt_turns *turns, size_t token, const float *queries,
                       float *attended);

#endif
