/* The part of attention that chooses, past a budget, the positions that a token sees. */
#ifndef PT_INDEXER_H
#define PT_INDEXER_H

#include "mixers/kv_cache.h"
#include "mixers/rotary.h"
#include "os.h"

typedef struct pt_indexer pt_indexer;

/* Returns NULL where the arena only measures. */
pt_indexer *pt_indexer_lay_out(pt_arena *arena, const pt_attention_shape *shape);

/* How many of a call's tokens still see every position. They are its first ones. */
size_t pt_indexer_dense_tokens(const pt_indexer *indexer, size_t position, size_t tokens);

/* Projects a call's rows of `normed`, and caches their keys in the indexer's own state. */
void pt_indexer_begin(pt_indexer *indexer, const pt_decoder *decoder, const pt_attention_weights *weights,
                      void *state, size_t row, size_t position, size_t tokens);

/* Chooses for one of that call's tokens, and returns the number of positions. The next call overwrites them. */
size_t pt_indexer_choose(pt_indexer *indexer, const pt_turns *turns, size_t token, pt_kv_choice *choice);

#endif
