/* Turns what a layer needs into batches of clusters in memory.
 *
 * Slots are reserved, and batches cut, by the order of the calls alone. When a read finishes
 * decides only how long pt_residency_next waits. */
#include <stdlib.h>
#include <string.h>

#include "io/cache.h"
#include "os.h"
#include "io/reader.h"
#include "timeline.h"

/* Arriving clusters are lent in batches this large, to spread the cost of each hand-over. */
#define BATCH_BYTES ((size_t)512 << 10)

/* The end of a chunk that counts for its scores: four of the longest half-life. */
#define SCORED_TOKENS 256

typedef struct {
    int32_t *ids;
    size_t count;
} list;

/* How one layer's clusters are numbered. */
typedef struct {
    size_t first, per_expert;
} numbering;

struct pt_residency {
    pt_residency_config config;
    size_t cluster_count, most_in_layer;
    size_t slots; /* those in use */
    numbering *numberings; /* [layers] */
    uint16_t *layer_of;    /* [clusters] */
    pt_stats stats;
    pt_cache *cache;
    pt_reader *reader;
    bool *guessed; /* [slots]: filled by a prefetch, and not needed since */
    bool *checked; /* [clusters]: an earlier read verified it, or has made every later read fail */
    bool *listed;  /* [most_in_layer]: false between calls */

    /* The layer's clusters: those in memory, then the prefetched, then the missing. Each mark
     * moves through them, and released <= lent <= admitted. */
    list needed, prefetched, missing;
    size_t ready, admitted, lent, released;

    list pending; /* guesses that wait for a slot, from `pending_done` on */
    size_t pending_done;
    bool has_quota;
    list reserved;       /* guesses that are held until their layer comes */
    size_t *quota_spent; /* [layers] */
};

static void append(list *to, int32_t id) { to->ids[to->count++] = id; }

static void extend(list *to, const list *from) {
    memcpy(to->ids + to->count, from->ids, from->count * sizeof *from->ids);
    to->count += from->count;
}

static size_t layer_of(const pt_residency *r, int32_t cluster) { return r->layer_of[cluster]; }

static bool is_pinned(const pt_residency *r, int32_t cluster) { return r->config.pinned_offsets[cluster] >= 0; }

static const pt_stored_layer *stored_layer(const pt_residency *r, int32_t cluster) {
    return &r->config.layers[layer_of(r, cluster)];
}

static bool is_in_place(const pt_residency *r, int32_t cluster) { return stored_layer(r, cluster)->matrix_count; }

/* A cluster's neurons, and where the store has them. An expert's last cluster may be short. */
typedef struct {
    size_t first_neuron, neurons, bytes;
    uint64_t offset;
} extent;

static extent extent_of(const pt_residency *r, int32_t cluster) {
    const pt_residency_config *c = &r->config;
    const pt_stored_layer *layer = stored_layer(r, cluster);
    const numbering n = r->numberings[layer_of(r, cluster)];
    const size_t index = (size_t)cluster - n.first, within = index % n.per_expert * c->cluster_neurons;
    const size_t first = index / n.per_expert * layer->expert_neurons + within;
    const size_t neurons = pt_min(c->cluster_neurons, layer->expert_neurons - within);
    return (extent){
        .first_neuron = first,
        .neurons = neurons,
        .bytes = neurons / layer->record_neurons * layer->record_bytes,
        .offset = layer->offset + (uint64_t)(first / layer->record_neurons) * layer->record_bytes,
    };
}

/* Counted from the layer's first. */
static size_t cluster_at(const pt_residency *r, size_t layer, size_t neuron) {
    const size_t width = r->config.layers[layer].expert_neurons;
    return neuron / width * r->numberings[layer].per_expert + neuron % width / r->config.cluster_neurons;
}

/* Appends the clusters that the units touch, once each, in the units' order. */
static void list_clusters(pt_residency *r, size_t layer, const pt_units *units, list *to) {
    const size_t start = to->count, base = r->numberings[layer].first;
    for (size_t i = 0; i < units->count; i++) {
        const size_t first = (size_t)units->ids[i] * units->width;
        const size_t last = cluster_at(r, layer, first + units->width - 1);
        for (size_t c = cluster_at(r, layer, first); c <= last; c++) {
            if (!r->listed[c]) append(to, (int32_t)(base + c));
            r->listed[c] = true;
        }
    }
    for (size_t i = start; i < to->count; i++) r->listed[(size_t)to->ids[i] - base] = false;
}

static bool fetch(pt_residency *r, int32_t cluster, bool needed) {
    const int32_t slot = pt_cache_admit(r->cache, cluster);
    if (slot == PT_NONE) return false;
    const extent where = extent_of(r, cluster);
    const pt_records records = {stored_layer(r, cluster), (uint32_t)where.first_neuron, (uint32_t)where.neurons};
    if (is_in_place(r, cluster)) pt_reader_add_records(r->reader, slot, records, needed);
    else pt_reader_add(r->reader, slot, where.offset, where.bytes, needed, !r->checked[cluster]);
    r->checked[cluster] = true;
    r->guessed[slot] = !needed;
    return true;
}

/* Guesses hold at most half of the slots, so a needed cluster always gets one in the end. */
static void fetch_guesses(pt_residency *r) {
    for (; r->pending_done < r->pending.count && r->reserved.count < r->slots / 2; r->pending_done++) {
        const int32_t cluster = r->pending.ids[r->pending_done];
        if (is_pinned(r, cluster)) continue;
        const int32_t slot = pt_cache_find(r->cache, cluster);
        if (slot != PT_NONE) {
            pt_cache_hold(r->cache, slot);
        } else {
            size_t *spent = &r->quota_spent[layer_of(r, cluster)];
            const size_t bytes = extent_of(r, cluster).bytes;
            if (r->has_quota && *spent + bytes > r->config.settings.quota_bytes) continue;
            if (!fetch(r, cluster, false)) return;
            *spent += bytes;
            r->stats.prefetches++;
        }
        append(&r->reserved, cluster);
    }
}

static void start_reads(pt_residency *r) {
    while (r->admitted < r->needed.count && fetch(r, r->needed.ids[r->admitted], true)) r->admitted++;
    if (r->admitted == r->needed.count) fetch_guesses(r);
    pt_reader_flush(r->reader);
}

static void release_up_to(pt_residency *r, size_t end) {
    for (; r->released < end; r->released++) {
        const int32_t cluster = r->needed.ids[r->released];
        if (!is_pinned(r, cluster)) pt_cache_release(r->cache, pt_cache_find(r->cache, cluster));
    }
}

/* Lets go of the guesses for layers up to this one. */
static void release_reserved(pt_residency *r, size_t layer) {
    size_t kept = 0;
    for (size_t i = 0; i < r->reserved.count; i++) {
        const int32_t cluster = r->reserved.ids[i];
        if (layer_of(r, cluster) > layer) r->reserved.ids[kept++] = cluster;
        else pt_cache_release(r->cache, pt_cache_find(r->cache, cluster));
    }
    r->reserved.count = kept;
}

static void start_token(pt_residency *r) {
    release_reserved(r, r->config.layer_count);
    memset(r->quota_spent, 0, r->config.layer_count * sizeof *r->quota_spent);
    pt_cache_next_token(r->cache);
}

/* Where a needed cluster belongs: with those in memory, the prefetched or the missing. */
static list *claim(pt_residency *r, int32_t cluster) {
    if (is_pinned(r, cluster)) {
        r->stats.pinned_hits++;
        return &r->needed;
    }
    const int32_t slot = pt_cache_find(r->cache, cluster);
    if (slot != PT_NONE) pt_cache_hold(r->cache, slot);
    pt_cache_use(r->cache, cluster);
    if (slot == PT_NONE) {
        r->stats.misses++;
        return &r->missing;
    }
    if (!r->guessed[slot]) {
        r->stats.cache_hits++;
        return &r->needed;
    }
    r->guessed[slot] = false;
    r->stats.prefetch_hits++;
    pt_reader_promote(r->reader, slot);
    return &r->prefetched;
}

/* The caller may have been interrupted in the middle of a layer. */
static void leave_layer(pt_residency *r) {
    for (size_t i = r->lent; i < r->admitted; i++)
        if (!is_pinned(r, r->needed.ids[i])) pt_reader_wait(r->reader, pt_cache_find(r->cache, r->needed.ids[i]));
    release_up_to(r, r->admitted);
    r->needed.count = r->ready = r->admitted = r->lent = r->released = r->pending.count = r->pending_done = 0;
}

void pt_residency_request(pt_residency *r, size_t layer, const pt_units *needed) {
    const uint64_t begin = pt_span_begin();
    leave_layer(r);
    if (layer == 0) start_token(r);

    list all = {.ids = r->needed.ids}; /* sorted out in place */
    list_clusters(r, layer, needed, &all);
    r->prefetched.count = r->missing.count = 0;
    for (size_t i = 0; i < all.count; i++) append(claim(r, all.ids[i]), all.ids[i]);
    r->ready = r->needed.count;
    extend(&r->needed, &r->prefetched);
    r->admitted = r->needed.count;
    extend(&r->needed, &r->missing);

    release_reserved(r, layer);
    start_reads(r);
    pt_span_end(begin, PT_SPAN_CACHE, 0, r->needed.count);
}

static void guess(pt_residency *r, size_t layer, const pt_units *guessed, bool has_quota) {
    const size_t in_layer = r->config.layers[layer].experts * r->numberings[layer].per_expert;
    if (r->pending.count + in_layer > r->cluster_count) return;
    const uint64_t begin = pt_span_begin();
    r->has_quota = has_quota;
    list_clusters(r, layer, guessed, &r->pending);
    start_reads(r);
    pt_span_end(begin, PT_SPAN_CACHE, 0, r->pending.count);
}

void pt_residency_prefetch(pt_residency *r, size_t layer, const pt_units *guessed) { guess(r, layer, guessed, true); }

void pt_residency_read_ahead(pt_residency *r, size_t layer, const pt_units *guessed) { guess(r, layer, guessed, false); }

void pt_residency_score(pt_residency *r, size_t layer, const float *uses, size_t tokens, size_t width) {
    const uint64_t begin = pt_span_begin();
    const pt_stored_layer *stored = &r->config.layers[layer];
    const size_t units = stored->experts * stored->expert_neurons / width, oldest = tokens - pt_min(tokens, SCORED_TOKENS);
    const numbering n = r->numberings[layer];
    const pt_chunk_uses none = pt_cache_begin_chunk(r->cache, tokens);
    for (size_t cluster = n.first; cluster < n.first + stored->experts * n.per_expert; cluster++) {
        const extent where = extent_of(r, (int32_t)cluster);
        const size_t first = where.first_neuron / width, last = (where.first_neuron + where.neurons - 1) / width;
        pt_chunk_uses own = none;
        for (size_t t = tokens; t-- > oldest;) {
            bool used = false;
            for (size_t unit = first; unit <= last; unit++) used |= uses[t * units + unit] != 0;
            pt_chunk_add(&own, used);
        }
        pt_cache_score_chunk(r->cache, (int32_t)cluster, &own);
    }
    pt_span_end(begin, PT_SPAN_CACHE, 0, 0);
}

void pt_residency_resize(pt_residency *r, size_t slots) {
    leave_layer(r);
    release_reserved(r, r->config.layer_count);
    r->slots = pt_min(slots, r->config.slot_count);
    for (pt_slot_move move; pt_cache_resize(r->cache, r->slots, &move);) {
        pt_reader_move(r->reader, move.from, move.to);
        r->guessed[move.to] = r->guessed[move.from];
    }
}

void pt_residency_shares(const pt_residency *r, size_t layer, float *shares) {
    const numbering n = r->numberings[layer];
    int32_t cluster = (int32_t)n.first;
    for (size_t expert = 0; expert < r->config.layers[layer].experts; expert++) {
        size_t placed = 0;
        for (size_t i = 0; i < n.per_expert; i++, cluster++)
            placed += is_pinned(r, cluster) || pt_cache_find(r->cache, cluster) != PT_NONE;
        shares[expert] = (float)placed / (float)n.per_expert;
    }
}

/* Adds a cluster to the batch, and returns its size in bytes. */
static size_t lend(pt_residency *r, int32_t cluster, pt_cluster *to) {
    const pt_residency_config *c = &r->config;
    const extent where = extent_of(r, cluster);
    *to = (pt_cluster){c->pinned_buffers[layer_of(r, cluster)], c->pinned_offsets[cluster],
                       (int64_t)where.first_neuron, (int64_t)where.neurons};
    if (!is_pinned(r, cluster)) {
        const int32_t slot = pt_cache_find(r->cache, cluster);
        pt_reader_wait(r->reader, slot);
        to->buffer = c->slot_buffer;
        to->offset = (int64_t)((size_t)slot * c->slot_bytes + (is_in_place(r, cluster) ? 0 : where.offset % PT_PAGE));
    }
    return where.bytes;
}

int64_t pt_residency_next(pt_residency *r) {
    /* While clusters wait for slots, ask for them back at the half, so that reading and
     * computing overlap in a cache smaller than the layer. */
    const bool waiting = r->admitted < r->needed.count;
    const size_t half = (r->admitted - r->released + 1) / 2;
    if (waiting && r->lent - r->released >= half) return PT_SLOTS_FULL;

    const uint64_t begin = pt_span_begin();
    const size_t first = r->lent, end = waiting ? r->released + half : r->admitted;
    if (first < r->ready) {
        for (; r->lent < r->ready; r->lent++) lend(r, r->needed.ids[r->lent], &r->config.batch[r->lent - first]);
    } else {
        for (size_t bytes = 0; r->lent < end && bytes < BATCH_BYTES; r->lent++)
            bytes += lend(r, r->needed.ids[r->lent], &r->config.batch[r->lent - first]);
    }
    pt_span_end(begin, PT_SPAN_CACHE, 0, r->lent - first);
    return r->stats.read_errno ? PT_READ_FAILED : (int64_t)(r->lent - first);
}

size_t pt_residency_left(const pt_residency *r) { return r->needed.count - r->lent; }

void pt_residency_release(pt_residency *r) {
    const uint64_t begin = pt_span_begin();
    release_up_to(r, r->lent);
    start_reads(r);
    pt_span_end(begin, PT_SPAN_CACHE, 0, 0);
}

pt_stats pt_residency_stats(pt_residency *r) {
    for (size_t slot = 0; slot < r->config.slot_count; slot++) pt_reader_wait(r->reader, (int32_t)slot);
    return r->stats;
}

void pt_residency_change(pt_residency *r, const pt_residency_settings *settings) {
    r->config.settings = *settings;
    pt_cache_change(r->cache, settings->policy, settings->window);
    pt_reader_change(r->reader, settings);
}

void pt_residency_reload(pt_residency *r) {
    memset(r->checked, 0, r->cluster_count * sizeof *r->checked);
    pt_reader_reload(r->reader);
}

static pt_units traced(const pt_residency *r, const pt_trace *trace, size_t token, size_t layer, size_t ahead) {
    const int64_t *span = trace->spans + 2 * ((token * r->config.layer_count + layer) * (1 + trace->guesses) + ahead);
    const size_t width = trace->by_neuron ? 1 : r->config.layers[layer + ahead].expert_neurons;
    return (pt_units){trace->ids + span[0], (size_t)span[1], width};
}

void pt_residency_replay(pt_residency *r, const pt_trace *trace, size_t depth, pt_stats *totals, int64_t *batches) {
    const size_t layers = r->config.layer_count;
    for (size_t step = 0; step < trace->tokens * layers; step++) {
        const size_t token = step / layers, layer = step % layers;
        const pt_units needed = traced(r, trace, token, layer, 0);
        pt_residency_request(r, layer, &needed);
        /* As look_ahead in engine/ffn.py. The trace's furthest guess stands in for a further one. */
        for (size_t later = layer ? layer + depth : 1; depth && later <= layer + depth && later < layers; later++) {
            const size_t ahead = pt_min(later - layer, trace->guesses);
            const pt_units guessed = traced(r, trace, token, later - ahead, ahead);
            pt_residency_prefetch(r, later, &guessed);
        }
        batches[step] = 0;
        for (int64_t count; (count = pt_residency_next(r)) > 0 || count == PT_SLOTS_FULL;) {
            if (count > 0) batches[step]++;
            else pt_residency_release(r);
        }
        pt_residency_release(r);
        totals[step] = r->stats;
    }
}

static bool number_clusters(pt_residency *r) {
    const pt_residency_config *c = &r->config;
    if (!(r->numberings = calloc(c->layer_count, sizeof *r->numberings))) return false;
    for (size_t layer = 0; layer < c->layer_count; layer++) {
        const size_t per_expert = (c->layers[layer].expert_neurons + c->cluster_neurons - 1) / c->cluster_neurons;
        const size_t count = c->layers[layer].experts * per_expert;
        r->numberings[layer] = (numbering){r->cluster_count, per_expert};
        r->cluster_count += count;
        if (count > r->most_in_layer) r->most_in_layer = count;
    }
    if (!(r->layer_of = calloc(r->cluster_count, sizeof *r->layer_of))) return false;
    for (size_t cluster = 0, layer = 0; cluster < r->cluster_count; cluster++) {
        layer += layer + 1 < c->layer_count && cluster == r->numberings[layer + 1].first;
        r->layer_of[cluster] = (uint16_t)layer;
    }
    return true;
}

static bool allocate(pt_residency *r) {
    const pt_residency_config *c = &r->config;
    r->cache = pt_cache_create(r->cluster_count, c->slot_count, c->settings.policy, c->settings.window);
    r->reader = pt_reader_create(c, &r->stats);
    r->guessed = calloc(c->slot_count + 1, sizeof *r->guessed);
    r->checked = calloc(r->cluster_count, sizeof *r->checked);
    r->listed = calloc(r->most_in_layer, sizeof *r->listed);
    r->quota_spent = calloc(c->layer_count, sizeof *r->quota_spent);
    r->needed.ids = calloc(3 * r->most_in_layer + r->cluster_count + c->slot_count, sizeof(int32_t));
    return r->cache && r->reader && r->guessed && r->checked && r->listed && r->quota_spent && r->needed.ids;
}

pt_residency *pt_residency_create(const pt_residency_config *config) {
    pt_residency *r = calloc(1, sizeof *r);
    if (!r) return NULL;
    r->config = *config;
    r->slots = config->slot_count;
    if (!number_clusters(r) || !allocate(r)) {
        pt_residency_destroy(r);
        return NULL;
    }
    r->prefetched.ids = r->needed.ids + r->most_in_layer;
    r->missing.ids = r->prefetched.ids + r->most_in_layer;
    r->pending.ids = r->missing.ids + r->most_in_layer;
    r->reserved.ids = r->pending.ids + r->cluster_count;
    return r;
}

void pt_residency_destroy(pt_residency *r) {
    if (!r) return;
    pt_reader_destroy(r->reader);
    pt_cache_destroy(r->cache);
    free(r->numberings);
    free(r->layer_of);
    free(r->guessed);
    free(r->checked);
    free(r->listed);
    free(r->quota_spent);
    free(r->needed.ids);
    free(r);
}
