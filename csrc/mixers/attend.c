#include "mixers/attend.h"

#include <math.h>
#include <string.h>

/* Queries that take a span while it is in the processor's cache. */
#define ITEM_QUERIES (4 * PT_QUERIES)
/* Spans whose partial results one token holds at once. */
#define ROUND_SPANS 16
#define LOG2_E 1.44269504f

pt_kv_cache pt_kv_cache_of(const pt_attention_shape *s, void *data) {
    return (pt_kv_cache){data, s->kv_type, s->kv_heads, pt_round_up(s->head_dim, PT_KV_BLOCK), s->slots};
}

/* One span of one head. */
static pt_kv_cache copy_of(pt_kv_cache cache, uint8_t *copies, size_t worker) {
    cache.heads = 1;
    cache.slots = PT_KV_SPAN;
    cache.data = copies ? copies + worker * pt_kv_bytes(&cache) : NULL;
    return cache;
}

pt_attend_memory pt_attend_lay_out(pt_arena *arena, const pt_attention_shape *s, size_t threads) {
    const pt_kv_cache copy = copy_of(pt_kv_cache_of(s, NULL), NULL, 0);
    const size_t partial = pt_partial_floats(copy.dim), spans = pt_min(ROUND_SPANS, s->slots / PT_KV_SPAN + 2);
    pt_attend_memory m = {.work_floats = ITEM_QUERIES * (copy.dim + partial) + PT_QUERIES * partial};
    m.work = pt_take(arena, threads * m.work_floats * sizeof(float));
    m.partials = pt_take(arena, spans * s->heads * partial * sizeof(float));
    m.totals = pt_take(arena, s->heads * partial * sizeof(float));
    m.copies = pt_take(arena, s->indexer.heads ? threads * pt_kv_bytes(&copy) : 0);
    return m;
}

static size_t group_of(const pt_attending *a) { return a->shape->heads / a->shape->kv_heads; }

static pt_seen seen_from(const pt_attending *a, size_t position) {
    return (pt_seen){position + 1 - pt_min(position + 1, a->shape->window), position + 1};
}

/* Makes it query `index` of tiles of [dim][PT_QUERIES], for a softmax in base 2. */
static void pack_query(const pt_attending *a, size_t token, size_t head, size_t index, float *tiles) {
    const size_t dim = a->shape->head_dim;
    const float *query = a->queries + token * a->query_stride + head * dim;
    float *to = tiles + (index - index % PT_QUERIES) * a->cache.dim + index % PT_QUERIES;
    for (size_t i = 0; i < a->cache.dim; i++) to[i * PT_QUERIES] = i < dim ? query[i] * LOG2_E : 0;
}

/* A sink is one more score, which gathers nothing. */
static void begin_total(const pt_attending *a, size_t head, float *total) {
    memset(total, 0, a->cache.dim * sizeof *total);
    total[a->cache.dim + PT_PARTIAL_MOST] = a->sinks ? a->sinks[head] * LOG2_E : -INFINITY;
    total[a->cache.dim + PT_PARTIAL_SUM] = a->sinks != NULL;
}

static void finish_total(const pt_attending *a, size_t token, size_t head, const float *total) {
    const size_t dim = a->shape->head_dim;
    const float inverse = 1 / total[a->cache.dim + PT_PARTIAL_SUM];
    float *out = a->attended + (token * a->shape->heads + head) * dim;
    for (size_t i = 0; i < dim; i++) out[i] = total[i] * inverse;
}

static size_t within_span(size_t position, size_t start) { return pt_min(position - pt_min(position, start), PT_KV_SPAN); }

/* One tile, whose queries are ordered by token. Returns false if none of them sees the span at `start`. */
static bool attend_span(const pt_attending *a, const pt_kv_cache *cache, size_t kv_head, size_t start, const float *tile,
                        const pt_seen *seen, size_t count, float *partials) {
    pt_seen own[PT_QUERIES];
    const size_t first = within_span(seen[0].first, start), end = within_span(seen[count - 1].end, start);
    if (first >= end) return false;
    for (size_t q = 0; q < count; q++) own[q] = (pt_seen){within_span(seen[q].first, start), within_span(seen[q].end, start)};
    pt_kv_span span = {cache->type, cache->dim, first / PT_KV_BLOCK, (end + PT_KV_BLOCK - 1) / PT_KV_BLOCK, {0}};
    for (size_t b = span.first_block; b < span.end_block; b++)
        span.blocks[b] = pt_kv_block(cache, kv_head, start + b * PT_KV_BLOCK);
    pt_cpu_kernels(a->cpu)->attend(&span, tile, own, count, partials);
    return true;
}

/* ---- Several tokens: the threads share the queries ---- */

typedef struct {
    const pt_attending *attending;
    size_t first, position, queries, items; /* the last two, of one KV head */
} batch;

/* Up to ITEM_QUERIES of one KV head's queries, which are ordered by token. */
static void attend_item(const batch *b, size_t kv_head, size_t first, float *tiles) {
    const pt_attending *a = b->attending;
    const size_t dim = a->cache.dim, stride = pt_partial_floats(dim), group = group_of(a);
    const size_t count = pt_min(ITEM_QUERIES, b->queries - first);
    float *totals = tiles + ITEM_QUERIES * dim, *partials = totals + ITEM_QUERIES * stride;
    pt_seen seen[ITEM_QUERIES] = {{0}};
    for (size_t i = 0; i < count; i++) {
        const size_t token = (first + i) / group, head = kv_head * group + (first + i) % group;
        seen[i] = seen_from(a, b->position + token);
        pack_query(a, b->first + token, head, i, tiles);
        begin_total(a, head, totals + i * stride);
    }
    for (size_t start = seen[0].first - seen[0].first % PT_KV_SPAN; start < seen[count - 1].end; start += PT_KV_SPAN) {
        for (size_t done = 0; done < count; done += PT_QUERIES) {
            const size_t now = pt_min(PT_QUERIES, count - done);
            if (!attend_span(a, &a->cache, kv_head, start, tiles + done * dim, seen + done, now, partials)) continue;
            for (size_t i = 0; i < now; i++)
                pt_cpu_kernels(a->cpu)->merge(partials + i * stride, dim, totals + (done + i) * stride);
        }
    }
    for (size_t i = 0; i < count; i++)
        finish_total(a, b->first + (first + i) / group, kv_head * group + (first + i) % group, totals + i * stride);
}

static void attend_items(void *context, size_t begin, size_t end, size_t worker) {
    const batch *b = context;
    const pt_attend_memory *memory = &b->attending->memory;
    for (size_t item = begin; item < end; item++)
        attend_item(b, item / b->items, item % b->items * ITEM_QUERIES, memory->work + worker * memory->work_floats);
}

/* ---- One token: the threads share the spans, so they all have work however few the heads are ---- */

typedef struct {
    const pt_attending *attending;
    const pt_kv_choice *choice; /* or NULL */
    size_t token;
    pt_seen seen;
    size_t start, spans; /* of this round */
} round_of_spans;

/* An item is one span of one KV head, in the order that they have in memory. */
static void attend_spans(void *context, size_t begin, size_t end, size_t worker) {
    const round_of_spans *r = context;
    const pt_attending *a = r->attending;
    const size_t group = group_of(a), stride = pt_partial_floats(a->cache.dim);
    const pt_kv_cache copy = copy_of(a->cache, r->choice ? a->memory.copies : NULL, worker);
    float *tile = a->memory.work + worker * a->memory.work_floats;
    pt_seen seen[PT_QUERIES];
    for (size_t q = 0; q < PT_QUERIES; q++) seen[q] = r->seen;
    for (size_t item = begin; item < end; item++) {
        const size_t kv_head = item % a->cache.heads, start = r->start + item / a->cache.heads * PT_KV_SPAN;
        if (r->choice) pt_kv_gather(&a->cache, kv_head, r->choice, start, within_span(r->seen.end, start), &copy);
        for (size_t done = 0; done < group; done += PT_QUERIES) {
            const size_t now = pt_min(PT_QUERIES, group - done);
            for (size_t q = 0; q < now; q++) pack_query(a, r->token, kv_head * group + done + q, q, tile);
            attend_span(a, r->choice ? &copy : &a->cache, r->choice ? 0 : kv_head, start, tile, seen, now,
                        a->memory.partials + (item * group + done) * stride);
        }
    }
}

/* An item is a head. */
static void merge_spans(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const round_of_spans *r = context;
    const pt_attending *a = r->attending;
    const size_t stride = pt_partial_floats(a->cache.dim);
    for (size_t head = begin; head < end; head++) {
        float *total = a->memory.totals + head * stride;
        if (r->start <= r->seen.first) begin_total(a, head, total);
        for (size_t span = 0; span < r->spans; span++)
            pt_cpu_kernels(a->cpu)->merge(a->memory.partials + (span * a->shape->heads + head) * stride, a->cache.dim, total);
        if (r->start + r->spans * PT_KV_SPAN >= r->seen.end) finish_total(a, r->token, head, total);
    }
}

static void attend_one(const pt_attending *a, size_t token, const pt_kv_choice *choice, pt_seen seen) {
    round_of_spans r = {a, choice, token, seen, .start = seen.first - seen.first % PT_KV_SPAN};
    for (; r.start < seen.end; r.start += r.spans * PT_KV_SPAN) {
        r.spans = pt_min(ROUND_SPANS, (seen.end - r.start + PT_KV_SPAN - 1) / PT_KV_SPAN);
        pt_parallel(a->cpu, r.spans * a->cache.heads, attend_spans, &r);
        pt_parallel(a->cpu, a->shape->heads, merge_spans, &r);
    }
}

void pt_attend(const pt_attending *a, size_t first, size_t position, size_t count) {
    if (count == 1) {
        attend_one(a, first, NULL, seen_from(a, position));
        return;
    }
    const size_t queries = count * group_of(a), items = (queries + ITEM_QUERIES - 1) / ITEM_QUERIES;
    pt_parallel(a->cpu, a->cache.heads * items, attend_items, &(batch){a, first, position, queries, items});
}

void pt_attend_chosen(const pt_attending *a, size_t token, const pt_kv_choice *choice, size_t positions) {
    attend_one(a, token, choice, (pt_seen){0, positions});
}
