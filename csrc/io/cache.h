/* Which cluster is in which slot, and which to evict. No bytes move here. */
#ifndef PT_CACHE_H
#define PT_CACHE_H

#include "pinfer.h"

#define PT_NONE (-1)

typedef struct pt_cache pt_cache;

pt_cache *pt_cache_create(size_t clusters, size_t slots, pt_policy policy, size_t window);
void pt_cache_destroy(pt_cache *cache);
void pt_cache_change(pt_cache *cache, pt_policy policy, size_t window);
void pt_cache_next_token(pt_cache *cache);
/* The cluster's slot, or PT_NONE. */
int32_t pt_cache_find(const pt_cache *cache, int32_t cluster);
/* Records a use. The cluster is either held or not cached. */
void pt_cache_use(pt_cache *cache, int32_t cluster);
/* A slot is safe from eviction until it has been released as often as held. */
void pt_cache_hold(pt_cache *cache, int32_t slot);
void pt_cache_release(pt_cache *cache, int32_t slot);
/* Gives the cluster a slot, held once. Returns PT_NONE when every slot is held. */
int32_t pt_cache_admit(pt_cache *cache, int32_t cluster);

typedef struct {
    int32_t from, to; /* the same, if the cluster is dropped */
} pt_slot_move;

/* While no slot is held. Call it until it returns false: each other call evicts one cluster, and empties
 * the last filled slot. */
bool pt_cache_resize(pt_cache *cache, size_t slots, pt_slot_move *move);

/* A cluster's uses by the tokens of a chunk, which are added from the last one back. */
typedef struct {
    size_t tokens, age;
    uint64_t history;
    double score, worth, ageing; /* the worth of a use at this age, and its factor for each token */
} pt_chunk_uses;

pt_chunk_uses pt_cache_begin_chunk(const pt_cache *cache, size_t tokens);

static inline void pt_chunk_add(pt_chunk_uses *uses, bool used) {
    if (uses->age < 64) uses->history |= (uint64_t)used << uses->age;
    uses->score += used * uses->worth;
    uses->worth *= uses->ageing;
    uses->age++;
}

/* Ages this cluster alone by the chunk's tokens, and adds their uses. So the layers that the chunk has yet
 * to reach keep their scores, and their clusters are not the first to go. */
void pt_cache_score_chunk(pt_cache *cache, int32_t cluster, const pt_chunk_uses *uses);

#endif
