/* Tile records, for many tokens.
 *
 * A *run* is some tiles of one expert, with some of the tokens that use it. A *wave* is as many runs as
 * have room for their factors. The threads first share a wave's tiles, for the gate and up. Then they
 * share the rows of down, so each adds straight to the outputs, and needs no sums of its own. */
#include <string.h>

#include "ffn/ffn.h"
#include "os.h"

#define WAVE_BYTES ((size_t)768 << 10) /* of factors, which stay in the processor's cache */
#define WAVE_RUNS 64
#define RUN_NEURONS 1024

struct pt_ffn_run {
    const pt_ffn_record *tiles;
    size_t count, first_item; /* the tiles of the wave's earlier runs come before its own */
    uint8_t *factors;         /* [tiles, users] */
    pt_ffn_users users;
};

void pt_ffn_lay_out_wave(pt_arena *arena, pt_ffn *ffn, size_t max_tokens) {
    const size_t all = max_tokens * ffn->neurons / ffn->shape.record_neurons * pt_ffn_factor_bytes(&ffn->shape);
    ffn->wave.room = pt_min(WAVE_BYTES, all);
    ffn->wave.factors = pt_take(arena, ffn->wave.room);
    ffn->wave.runs = pt_take(arena, WAVE_RUNS * sizeof(pt_ffn_run));
}

static size_t tile_factor_bytes(const pt_ffn *ffn, const pt_ffn_users *who) {
    return who->count * pt_ffn_factor_bytes(&ffn->shape);
}

/* An item is a tile of a run. */
static void activate_tiles(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_ffn *ffn = context;
    const pt_ffn_run *run = ffn->wave.runs;
    for (size_t item = begin; item < end; item++) {
        while (item >= run->first_item + run->count) run++;
        const size_t tile = item - run->first_item;
        pt_ffn_activate_tile(ffn, run->tiles + tile, &run->users, run->factors + tile * tile_factor_bytes(ffn, &run->users));
    }
}

/* An item is PT_DOWN_ROWS rows. */
static void add_downs(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_ffn *ffn = context;
    const pt_ffn_shape *shape = &ffn->shape;
    const size_t panel_bytes = pt_panel_bytes(shape->down_type, shape->record_neurons);
    for (const pt_ffn_run *run = ffn->wave.runs; run < ffn->wave.runs + ffn->wave.count; run++) {
        const uint8_t *tiles[RUN_NEURONS / PT_BLOCK];
        double *outputs[PT_FFN_USERS];
        pt_down_step step = {.type = shape->down_type, .tiles = tiles, .tile_count = run->count,
                             .cols = shape->record_neurons, .inputs = run->factors, .tokens = run->users.count};
        for (size_t row = begin * PT_DOWN_ROWS; row < end * PT_DOWN_ROWS; row += PT_DOWN_ROWS) {
            for (size_t i = 0; i < run->count; i++)
                tiles[i] = run->tiles[i].data + ffn->gate_bytes + ffn->part_bytes + row / PT_PANEL * panel_bytes;
            for (size_t i = 0; i < run->users.count; i++)
                outputs[i] = ffn->task->outputs + run->users.tokens[i] * shape->hidden + row;
            step.rows = pt_min(PT_DOWN_ROWS, shape->hidden - row);
            ffn->kernels->accumulate_tiles(&step, outputs);
        }
    }
}

static void finish_wave(pt_ffn *ffn) {
    pt_ffn_wave *wave = &ffn->wave;
    if (!wave->count) return;
    pt_parallel(ffn->cpu, wave->tiles, activate_tiles, ffn);
    pt_parallel(ffn->cpu, (ffn->shape.hidden + PT_DOWN_ROWS - 1) / PT_DOWN_ROWS, add_downs, ffn);
    wave->count = wave->tiles = wave->used = 0;
}

static void add_run(pt_ffn *ffn, const pt_ffn_record *tiles, size_t count, const pt_ffn_users *who) {
    pt_ffn_wave *wave = &ffn->wave;
    const size_t bytes = count * tile_factor_bytes(ffn, who);
    if (wave->count == WAVE_RUNS || wave->used + bytes > wave->room) finish_wave(ffn);
    wave->runs[wave->count++] = (pt_ffn_run){tiles, count, wave->tiles, wave->factors + wave->used, *who};
    wave->tiles += count;
    wave->used += bytes;
}

/* Under a mask, each tile has other users. */
static size_t run_length(const pt_ffn *ffn, const pt_ffn_record *first, const pt_ffn_record *end) {
    const size_t most = ffn->task->mask ? 1 : RUN_NEURONS / ffn->shape.record_neurons, width = ffn->shape.expert_neurons;
    size_t count = 1;
    while (count < most && first + count < end && first[count].neuron / width == first->neuron / width) count++;
    return count;
}

/* Runs of equal size: a last one of a few tokens would unpack all the weights for little. The widest
 * kernel takes 6 tokens at once. */
static size_t users_per_run(const pt_ffn *ffn, const pt_ffn_record *tile) {
    pt_ffn_users who;
    size_t users = 0;
    for (size_t token = 0; token < ffn->tokens; users += who.count)
        token = pt_ffn_find_users(ffn, tile, token, PT_FFN_USERS, &who);
    const size_t runs = (users + PT_FFN_USERS - 1) / PT_FFN_USERS;
    return runs ? pt_round_up((users + runs - 1) / runs, 6) : 0;
}

void pt_ffn_waves(pt_ffn *ffn) {
    const pt_ffn_record *const end = ffn->records + ffn->record_count;
    for (const pt_ffn_record *tile = ffn->records; tile < end;) {
        const size_t count = run_length(ffn, tile, end), most = users_per_run(ffn, tile);
        for (size_t token = 0; most && token < ffn->tokens;) {
            pt_ffn_users who;
            token = pt_ffn_find_users(ffn, tile, token, most, &who);
            if (who.count) add_run(ffn, tile, count, &who);
        }
        tile += count;
    }
    finish_wave(ffn);
}
