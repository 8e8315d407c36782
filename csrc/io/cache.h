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

#endif
