/* The two thread pools under load. */
#include <unistd.h>

#include "check.h"
#include "cpu.h"

static void count_items(void *counts, size_t begin, size_t end, size_t worker) {
    CHECK(worker < 4);
    for (size_t i = begin; i < end; i++) ((int *)counts)[i]++;
}

void test_pool(size_t isa) {
    pt_cpu *cpu = pt_cpu_create(4, isa);
    for (size_t round = 0; round < 3000; round++) {
        int counts[40] = {0};
        const size_t items = random_below(41);
        pt_parallel(cpu, items, count_items, counts);
        for (size_t i = 0; i < 40; i++) CHECK(counts[i] == (i < items));
        if (round % 1000 == 0) usleep(20000); /* long enough for the workers to fall asleep */
    }

    uint32_t *words = malloc(3 << 20), sum = 0;
    for (size_t i = 0; i < (3 << 20) / sizeof *words; i++) sum += words[i] = (uint32_t)random_below(1 << 30);
    for (size_t streams = 1; streams <= 8; streams *= 2) CHECK(pt_sweep(cpu, (uint8_t *)words, 3, streams, 512) == sum);
    free(words);
    pt_cpu_destroy(cpu);
}

enum { LAYERS = 3, NEURONS = 50, RECORD = 1000, CLUSTER = 3, PER_LAYER = 17, SLOT = 2 * PT_PAGE };

static pt_units random_units(int32_t *ids) {
    pt_units units = {ids, 0, 1};
    for (int32_t n = 0; n < NEURONS; n++)
        if (!random_below(4)) ids[units.count++] = n;
    return units;
}

static void check_layer(pt_residency *r, const pt_residency_config *c, const uint8_t *content, size_t layer) {
    int32_t needed_ids[NEURONS], guessed_ids[NEURONS];
    const pt_units needed = random_units(needed_ids), guessed = random_units(guessed_ids);
    pt_residency_request(r, layer, &needed);
    if (layer + 1 < LAYERS) pt_residency_prefetch(r, layer + 1, &guessed);
    int lent[PER_LAYER] = {0};
    for (int64_t count; (count = pt_residency_next(r));) {
        CHECK(count > 0 || count == PT_SLOTS_FULL);
        if (count < 0) pt_residency_release(r);
        for (const pt_cluster *b = c->batch; b - c->batch < count; b++) {
            const uint8_t *expected = content + (layer * NEURONS + (size_t)b->first_neuron) * RECORD;
            CHECK(!memcmp(c->slots + b->offset, expected, (size_t)b->neurons * RECORD));
            lent[b->first_neuron / CLUSTER]++;
        }
    }
    pt_residency_release(r);
    for (size_t i = 0; i < needed.count; i++) CHECK(lent[needed_ids[i] / CLUSTER] == 1);
}

/* Each layer needs neuron 0, and guesses it: one read for each layer, and all but one are guesses. */
static void check_replay(pt_residency_config config) {
    enum { TOKENS = 2, STEPS = TOKENS * LAYERS };
    int32_t ids[] = {0};
    int64_t spans[STEPS * 2][2], batches[STEPS];
    pt_stats totals[STEPS];
    for (size_t i = 0; i < STEPS * 2; i++) spans[i][0] = 0, spans[i][1] = 1;
    config.fd = -1;
    pt_residency *r = pt_residency_create(&config);
    pt_residency_replay(r, &(pt_trace){TOKENS, true, 1, spans[0], ids}, 2, totals, batches);
    const pt_stats *last = &totals[STEPS - 1];
    CHECK(last->reads == LAYERS && last->prefetch_reads == LAYERS - 1 && last->cache_hits == LAYERS);
    pt_residency_destroy(r);
}

void test_residency(size_t isa) {
    (void)isa;
    const size_t bytes = pt_round_up(LAYERS * NEURONS * RECORD, PT_PAGE);
    uint8_t *content = random_weights(PT_Q8_0, bytes);
    FILE *file = tmpfile();
    CHECK(file && fwrite(content, 1, bytes, file) == bytes && !fflush(file));
    pt_stored_layer layers[LAYERS];
    for (size_t i = 0; i < LAYERS; i++)
        layers[i] = (pt_stored_layer){.offset = i * NEURONS * RECORD, .experts = 1, .expert_neurons = NEURONS,
                                      .record_neurons = 1, .record_bytes = RECORD};
    int64_t cold[LAYERS * PER_LAYER];
    for (size_t i = 0; i < LAYERS * PER_LAYER; i++) cold[i] = -1;

    for (size_t slots = 1; slots < 60; slots += 1 + slots / 2) {
        pt_cluster batch[PER_LAYER];
        const pt_residency_config config = {
            .layer_count = LAYERS, .layers = layers, .cluster_neurons = CLUSTER,
            .pinned_offsets = cold, .pinned_buffers = cold,
            .slots = malloc(slots * SLOT), .slot_count = slots, .slot_bytes = SLOT,
            .settings = {.policy = (pt_policy)(slots % 3), .window = 1 + slots % 4, .quota_bytes = 20000,
                         .io_depth = 1 + slots % 5, .merge_bytes = 40000},
            .fd = fileno(file), .direct = true, .batch = batch};
        pt_residency *r = pt_residency_create(&config);
        for (size_t step = 0; step < 100 * LAYERS; step++) check_layer(r, &config, content, step % LAYERS);
        pt_residency_destroy(r); /* with guesses still in flight */
        if (slots >= 2 * LAYERS) check_replay(config);
        free(config.slots);
    }
    fclose(file);
    free(content);
}
