/* The victim is the cluster with the lowest score, then the one used longest ago:
 *
 *   PT_LRU      every score is 0
 *   PT_DECAY    the number of uses, each halving in weight every `window` tokens
 *   PT_WINDOW   the number of uses in the last `window` tokens
 *
 * A cluster keeps its score while it is out of the cache. */
#include "io/cache.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    double score;
    uint64_t last_use;
    uint64_t history; /* a bit for each token, the newest lowest */
    uint32_t token;   /* that newest one */
    int32_t slot;
} cluster_state;

typedef struct {
    int32_t cluster, holds;
    int32_t place; /* in the heap, while not held */
} slot_state;

struct pt_cache {
    pt_policy policy;
    size_t window, cluster_count, slot_count;
    size_t filled; /* slots from here on have never been used */
    uint64_t uses;
    uint32_t token;
    double weight; /* PT_DECAY: of a use now. Raising it decays all scores at once. */
    cluster_state *clusters;
    slot_state *slots;
    int32_t *heap; /* the filled slots that nobody holds, the victim first */
    size_t heap_size;
};

static bool goes_before(const pt_cache *cache, int32_t slot_a, int32_t slot_b) {
    const cluster_state *a = &cache->clusters[cache->slots[slot_a].cluster];
    const cluster_state *b = &cache->clusters[cache->slots[slot_b].cluster];
    if (a->score != b->score) return a->score < b->score;
    return a->last_use != b->last_use ? a->last_use < b->last_use : a < b;
}

static void put(pt_cache *cache, size_t place, int32_t slot) {
    cache->heap[place] = slot;
    cache->slots[slot].place = (int32_t)place;
}

static void sift_down(pt_cache *cache, size_t place, int32_t slot) {
    for (size_t child; (child = 2 * place + 1) < cache->heap_size; place = child) {
        if (child + 1 < cache->heap_size && goes_before(cache, cache->heap[child + 1], cache->heap[child]))
            child++;
        if (!goes_before(cache, cache->heap[child], slot)) break;
        put(cache, place, cache->heap[child]);
    }
    put(cache, place, slot);
}

static void sift(pt_cache *cache, size_t place, int32_t slot) {
    for (; place > 0 && goes_before(cache, slot, cache->heap[(place - 1) / 2]); place = (place - 1) / 2)
        put(cache, place, cache->heap[(place - 1) / 2]);
    sift_down(cache, place, slot);
}

static void rebuild_heap(pt_cache *cache) {
    for (size_t place = cache->heap_size / 2; place-- > 0;) sift_down(cache, place, cache->heap[place]);
}

pt_cache *pt_cache_create(size_t clusters, size_t slots, pt_policy policy, size_t window) {
    pt_cache *cache = malloc(sizeof *cache);
    if (!cache) return NULL;
    *cache = (pt_cache){
        .policy = policy,
        .window = window,
        .cluster_count = clusters,
        .slot_count = slots,
        .weight = 1,
        .clusters = calloc(clusters, sizeof *cache->clusters),
        .slots = calloc(slots + 1, sizeof *cache->slots),
        .heap = calloc(slots + 1, sizeof *cache->heap),
    };
    if (!cache->clusters || !cache->slots || !cache->heap) {
        pt_cache_destroy(cache);
        return NULL;
    }
    for (size_t c = 0; c < clusters; c++) cache->clusters[c].slot = PT_NONE;
    return cache;
}

void pt_cache_destroy(pt_cache *cache) {
    if (!cache) return;
    free(cache->clusters);
    free(cache->slots);
    free(cache->heap);
    free(cache);
}

/* With the present token lowest. */
static uint64_t history_of(const pt_cache *cache, const cluster_state *state) {
    const uint32_t age = cache->token - state->token;
    return age < 64 ? state->history << age : 0;
}

void pt_cache_change(pt_cache *cache, pt_policy policy, size_t window) {
    if (policy == cache->policy && window == cache->window) return;
    cache->policy = policy;
    cache->window = window;
    cache->weight = 1;
    double worth[64]; /* of a use so many tokens ago */
    for (size_t age = 0; age < 64; age++)
        worth[age] = policy == PT_DECAY ? exp2(-(double)age / (double)window) : policy == PT_WINDOW && age < window;
    for (cluster_state *c = cache->clusters; c < cache->clusters + cache->cluster_count; c++) {
        c->score = 0;
        for (uint64_t uses = history_of(cache, c); uses; uses &= uses - 1) c->score += worth[__builtin_ctzll(uses)];
    }
    rebuild_heap(cache);
}

void pt_cache_next_token(pt_cache *cache) {
    cluster_state *const end = cache->clusters + cache->cluster_count;
    if (cache->policy == PT_WINDOW)
        for (cluster_state *c = cache->clusters; c < end; c++)
            c->score -= (double)(history_of(cache, c) >> (cache->window - 1) & 1);
    cache->token++;
    if (cache->policy == PT_WINDOW) {
        rebuild_heap(cache);
    } else if (cache->policy == PT_DECAY) {
        cache->weight *= exp2(1.0 / (double)cache->window);
        if (cache->weight < 0x1p64) return;
        cache->weight *= 0x1p-64;
        for (cluster_state *c = cache->clusters; c < end; c++) c->score *= 0x1p-64;
        rebuild_heap(cache); /* scores that underflow become ties */
    }
}

int32_t pt_cache_find(const pt_cache *cache, int32_t cluster) { return cache->clusters[cluster].slot; }

void pt_cache_use(pt_cache *cache, int32_t cluster) {
    cluster_state *state = &cache->clusters[cluster];
    state->last_use = ++cache->uses;
    state->history = history_of(cache, state);
    state->token = cache->token;
    if (cache->policy == PT_DECAY) state->score += cache->weight;
    if (cache->policy == PT_WINDOW && !(state->history & 1)) state->score += 1;
    state->history |= 1;
}

void pt_cache_hold(pt_cache *cache, int32_t slot) {
    if (cache->slots[slot].holds++) return;
    const int32_t last = cache->heap[--cache->heap_size];
    if (last != slot) sift(cache, (size_t)cache->slots[slot].place, last);
}

void pt_cache_release(pt_cache *cache, int32_t slot) {
    if (--cache->slots[slot].holds == 0) sift(cache, cache->heap_size++, slot);
}

int32_t pt_cache_admit(pt_cache *cache, int32_t cluster) {
    int32_t slot;
    if (cache->filled < cache->slot_count) {
        slot = (int32_t)cache->filled++;
        cache->slots[slot].holds = 1;
    } else if (cache->heap_size) {
        slot = cache->heap[0];
        pt_cache_hold(cache, slot);
        cache->clusters[cache->slots[slot].cluster].slot = PT_NONE;
    } else {
        return PT_NONE;
    }
    cache->slots[slot].cluster = cluster;
    cache->clusters[cluster].slot = slot;
    return slot;
}

bool pt_cache_resize(pt_cache *cache, size_t slots, pt_slot_move *move) {
    cache->slot_count = slots;
    if (cache->filled <= slots) return false;
    const int32_t victim = cache->heap[0], last = (int32_t)--cache->filled;
    pt_cache_hold(cache, victim);
    cache->clusters[cache->slots[victim].cluster].slot = PT_NONE;
    if (victim != last) {
        cache->slots[victim] = cache->slots[last];
        cache->clusters[cache->slots[victim].cluster].slot = victim;
        put(cache, (size_t)cache->slots[victim].place, victim);
    }
    *move = (pt_slot_move){last, victim};
    return true;
}

pt_chunk_uses pt_cache_begin_chunk(const pt_cache *cache, size_t tokens) {
    return (pt_chunk_uses){.tokens = tokens, .worth = 1, .ageing = exp2(-1.0 / (double)cache->window)};
}

void pt_cache_score_chunk(pt_cache *cache, int32_t cluster, const pt_chunk_uses *uses) {
    cluster_state *state = &cache->clusters[cluster];
    state->history = (uses->tokens < 64 ? history_of(cache, state) << uses->tokens : 0) | uses->history;
    state->token = cache->token;
    if (cache->policy == PT_DECAY) state->score = state->score * uses->worth + cache->weight * uses->score;
    if (cache->policy == PT_WINDOW) state->score = __builtin_popcountll(state->history << (64 - cache->window));
    if (state->slot != PT_NONE && !cache->slots[state->slot].holds)
        sift(cache, (size_t)cache->slots[state->slot].place, state->slot);
}
