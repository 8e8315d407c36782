/* Scores blocks of positions cheaply, and attends to the best. The twin of this file is
 * engine/mixers/indexer.py.
 *
 * Its state is f16, and follows the KV cache, which attention.c lays out:
 *   block keys   [blocks / 8][head_dim][8]     rows are whole blocks
 *   keys         [slots][head_dim]             kept for all positions, so that a text can be cut anywhere
 *
 * Each token chooses its own positions, so the threads share one token's work. They copy the chosen
 * keys and values into panels, a few at a time, and all the queries of a KV head then use that copy. */
#include "mixers/indexer.h"

#include <string.h>

#include "kernels/matrix.h"

#define ITEM_PANELS 4 /* what the kernels take at once */
#define ITEM_ROWS (ITEM_PANELS * PT_PANEL)
#define WIDE_RUN 4 /* neighbouring positions that are copied as one, where blocks are made of such runs */
#define QUERIES 16 /* in one product */

struct pt_indexer {
    pt_attention_shape shape;
    size_t head_dim; /* of attention, padded to whole panels */
    size_t run, most_blocks, most_seen, copy_halves;
    float *queries, *keys; /* [max_tokens, heads, head_dim] and [max_tokens, head_dim] */
    void *scratch;
    pt_turns block_turns;
    float *block_scores; /* [heads, most_blocks]; the first row becomes their sum */
    uint32_t *runs;      /* the first position of each chosen run */
    float *scores;       /* [attention's heads, most_seen] */
    float *mixed;        /* [attention's heads, head_dim] */
    uint16_t *copies;    /* [threads, copy_halves] */

    const pt_decoder *decoder;
    const pt_kernels *kernels;
    const pt_indexer_weights *weights;
    uint16_t *kv_cache, *block_keys;
    size_t position; /* of the call's first token */
    const float *own_queries, *attention_queries;
    size_t seen; /* positions that the present token has chosen */
};

pt_indexer *pt_indexer_lay_out(pt_arena *arena, const pt_attention_shape *s, size_t threads) {
    const pt_indexer_shape *own = &s->indexer;
    pt_indexer *placed = pt_take(arena, sizeof *placed);
    pt_indexer x = {.shape = *s, .head_dim = pt_padded(s->head_dim), .run = own->block % WIDE_RUN ? 1 : WIDE_RUN};
    x.most_blocks = pt_padded(s->slots / own->block);
    x.most_seen = pt_round_up(pt_min(own->budget + own->block, s->slots), ITEM_ROWS);
    x.copy_halves = ITEM_ROWS * (x.most_seen > x.head_dim ? x.most_seen : x.head_dim);
    x.queries = pt_take(arena, s->max_tokens * own->heads * own->head_dim * sizeof(float));
    x.keys = pt_take(arena, s->max_tokens * own->head_dim * sizeof(float));
    x.scratch = pt_take(arena, pt_multiply_bytes(s->hidden, s->max_tokens));
    x.block_turns = (pt_turns){.rotary = s->rotary, .table = pt_take(arena, own->head_dim * sizeof(float))};
    x.block_scores = pt_take(arena, own->heads * x.most_blocks * sizeof(float));
    x.runs = pt_take(arena, x.most_seen * sizeof *x.runs);
    x.scores = pt_take(arena, s->heads * x.most_seen * sizeof(float));
    x.mixed = pt_take(arena, s->heads * x.head_dim * sizeof(float));
    x.copies = pt_take(arena, threads * x.copy_halves * sizeof *x.copies);
    if (placed) *placed = x;
    return placed;
}

size_t pt_indexer_dense_tokens(const pt_indexer *x, size_t position, size_t tokens) {
    const size_t dense = x->shape.indexer.budget + x->shape.indexer.block - 1;
    return pt_min(tokens, dense - pt_min(dense, position));
}

/* ---- Its keys ---- */

static void norm_and_rotate(const pt_indexer *x, const float *weights, const pt_turns *turns, size_t token,
                            float *head) {
    pt_rms_norm(x->kernels, head, weights, x->shape.indexer.head_dim, x->decoder->norm_eps, head);
    pt_rotate(turns, token, false, head);
}

static float widened(uint16_t half) {
    const uint32_t bits = (uint32_t)(half & 0x8000) << 16 | (uint32_t)(half & 0x7fff) << 13;
    float scaled; /* by 2^-112, which is the difference between the two exponents' biases */
    memcpy(&scaled, &bits, sizeof scaled);
    return scaled * 0x1p112f;
}

/* A block's key is the mean of its tokens' keys, at its first position. `mean` is room for one. */
static void cache_block(pt_indexer *x, const uint16_t *keys, size_t block, float *mean) {
    const size_t dim = x->shape.indexer.head_dim, length = x->shape.indexer.block;
    memset(mean, 0, dim * sizeof *mean);
    for (size_t position = block * length; position < (block + 1) * length; position++)
        for (size_t i = 0; i < dim; i++) mean[i] += widened(keys[position * dim + i]) / (float)length;
    pt_find_turns(&x->block_turns, block * length, 1);
    norm_and_rotate(x, x->weights->key_norm, &x->block_turns, 0, mean);
    pt_write_row(x->kernels, mean, dim, block, x->block_keys);
}

void pt_indexer_begin(pt_indexer *x, const pt_decoder *d, const pt_attention_weights *weights, void *kv_cache,
                      size_t row, size_t position, size_t tokens) {
    const pt_indexer_shape *own = &x->shape.indexer;
    const float *inputs = d->normed + row * d->hidden;
    x->decoder = d;
    x->kernels = pt_cpu_kernels(d->cpu);
    x->weights = &weights->indexer;
    x->kv_cache = kv_cache;
    x->block_keys = x->kv_cache + 2 * x->shape.kv_heads * x->shape.slots * x->head_dim;
    x->position = position;

    uint16_t *keys = x->block_keys + x->most_blocks * own->head_dim;
    pt_multiply(d->cpu, &x->weights->key, inputs, &weights->norm, tokens, x->scratch, x->keys, own->head_dim);
    x->kernels->narrow(x->keys, tokens * own->head_dim, keys + position * own->head_dim);
    for (size_t block = position / own->block; block < (position + tokens) / own->block; block++)
        cache_block(x, keys, block, x->keys);
    if (pt_indexer_dense_tokens(x, position, tokens) < tokens)
        pt_multiply(d->cpu, &x->weights->query, inputs, &weights->norm, tokens, x->scratch, x->queries,
                    x->weights->query.rows);
}

/* ---- Choosing ---- */

/* Rows of a matrix of floats, `stride` apart. */
typedef struct {
    const float *first;
    size_t stride;
} rows;

/* outputs[i] = panels x inputs[i], for panels that follow each other. */
static void multiply(const pt_indexer *x, const uint16_t *panels, size_t panel_count, size_t cols, rows inputs,
                     size_t count, float *outputs, size_t stride) {
    for (size_t done = 0; done < count; done += QUERIES) {
        const void *from[QUERIES];
        float *to[QUERIES];
        const size_t now = pt_min(QUERIES, count - done);
        for (size_t i = 0; i < now; i++) {
            from[i] = inputs.first + (done + i) * inputs.stride;
            to[i] = outputs + (done + i) * stride;
        }
        x->kernels->product(PT_F16, (const uint8_t *)panels, cols * PT_PANEL * sizeof *panels, panel_count, cols,
                            from, now, to, 0);
    }
}

/* An item is a panel of blocks. A block's score is the sum of its positive products with the queries. */
static void score_blocks(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_indexer *x = context;
    const size_t heads = x->shape.indexer.heads, dim = x->shape.indexer.head_dim, count = (end - begin) * PT_PANEL;
    float *sums = x->block_scores + begin * PT_PANEL;
    multiply(x, x->block_keys + begin * PT_PANEL * dim, end - begin, dim, (rows){x->own_queries, dim}, heads, sums,
             x->most_blocks);
    for (size_t head = 0; head < heads; head++) x->kernels->activate(PT_RELU, sums + head * x->most_blocks, count);
    for (size_t head = 1; head < heads; head++)
        for (size_t i = 0; i < count; i++) sums[i] += sums[head * x->most_blocks + i];
}

/* Floats without a sign are in the order of their bits. */
static int32_t rank_of(float score) {
    int32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits & INT32_MAX;
}

static size_t count_above(const float *scores, size_t count, int32_t rank) {
    uint32_t above = 0;
    for (size_t i = 0; i < count; i++) above += rank_of(scores[i]) > rank;
    return above;
}

/* Lists the best whole blocks in their order, and then the unfinished one. Of equals, the earlier wins. */
static void choose(pt_indexer *x, size_t end) {
    const size_t length = x->shape.indexer.block, blocks = end / length, wanted = x->shape.indexer.budget / length;
    const float *scores = x->block_scores;
    pt_parallel(x->decoder->cpu, pt_padded(blocks) / PT_PANEL, score_blocks, x);
    int32_t lowest = 0; /* the rank of the worst chosen block, found bit by bit */
    for (int32_t bit = 1 << 30; bit; bit >>= 1)
        if (count_above(scores, blocks, (lowest | bit) - 1) >= wanted) lowest |= bit;

    size_t equals = wanted - count_above(scores, blocks, lowest), listed = 0;
    for (size_t block = 0; block <= blocks; block++) {
        const int32_t rank = block < blocks ? rank_of(scores[block]) : 0;
        if (block < blocks && (rank < lowest || (rank == lowest && !equals))) continue;
        equals -= block < blocks && rank == lowest;
        for (size_t position = block * length; position < pt_min((block + 1) * length, end); position += x->run)
            x->runs[listed++] = (uint32_t)position;
    }
    x->seen = wanted * length + end % length;
}

/* ---- Attending ---- */

static size_t items_of(size_t count) { return (count + ITEM_ROWS - 1) / ITEM_ROWS; }

/* The chosen keys [first, first + count), into panels. `run` is a constant, so each copy is one move.
 * The last run is repeated to fill them. */
static inline void copy_keys(const pt_indexer *x, const size_t run, const uint16_t *keys, size_t first, size_t count,
                             uint16_t *restrict copy) {
    const size_t dim = x->shape.head_dim;
    const uint16_t *from[ITEM_ROWS];
    for (size_t row = 0; row < ITEM_ROWS; row += run) {
        const size_t position = x->runs[(first + pt_min(row, count - 1)) / run];
        from[row / run] = keys + (position - position % PT_PANEL) * x->head_dim + position % PT_PANEL;
    }
    for (size_t i = 0; i < dim; i++) /* across all the runs, so that memory fetches them together */
        for (size_t row = 0; row < ITEM_ROWS; row += run)
            memcpy(copy + (row / PT_PANEL * dim + i) * PT_PANEL + row % PT_PANEL, from[row / run] + i * PT_PANEL,
                   run * sizeof *copy);
}

/* An item is ITEM_ROWS of the chosen positions, in one KV head. */
static void score_positions(void *context, size_t begin, size_t end, size_t worker) {
    const pt_indexer *x = context;
    const size_t dim = x->shape.head_dim, group = x->shape.heads / x->shape.kv_heads;
    uint16_t *copy = x->copies + worker * x->copy_halves;
    for (size_t item = begin; item < end; item++) {
        const size_t kv_head = item / items_of(x->seen), first = item % items_of(x->seen) * ITEM_ROWS;
        const size_t count = pt_min(ITEM_ROWS, x->seen - first);
        const uint16_t *keys = x->kv_cache + 2 * kv_head * x->shape.slots * x->head_dim;
        if (x->run == WIDE_RUN) copy_keys(x, WIDE_RUN, keys, first, count, copy);
        else copy_keys(x, 1, keys, first, count, copy);
        multiply(x, copy, pt_padded(count) / PT_PANEL, dim, (rows){x->attention_queries + kv_head * group * dim, dim},
                 group, x->scores + kv_head * group * x->most_seen + first, x->most_seen);
    }
}

static void weigh_heads(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_indexer *x = context;
    for (size_t head = begin; head < end; head++) x->kernels->softmax(x->scores + head * x->most_seen, x->seen);
}

/* The chosen positions of one panel of values. An unfinished run is copied last, and only in part. */
static inline void copy_values(const pt_indexer *x, const size_t run, const uint16_t *values,
                               uint16_t *restrict copy) {
    const size_t whole = x->seen / run, halves = run * PT_PANEL, rest = x->seen % run * PT_PANEL;
    for (size_t i = 0; i < whole; i++) {
        memcpy(copy + i * halves, values + x->runs[i] * PT_PANEL, halves * sizeof *copy);
    }
    if (rest) memcpy(copy + whole * halves, values + x->runs[whole] * PT_PANEL, rest * sizeof *copy);
}

/* An item is ITEM_ROWS of the dimensions, in one KV head. */
static void mix_values(void *context, size_t begin, size_t end, size_t worker) {
    const pt_indexer *x = context;
    const size_t group = x->shape.heads / x->shape.kv_heads, slots = x->shape.slots;
    uint16_t *copy = x->copies + worker * x->copy_halves;
    for (size_t item = begin; item < end; item++) {
        const size_t kv_head = item / items_of(x->head_dim), first = item % items_of(x->head_dim) * ITEM_ROWS;
        const size_t count = pt_min(ITEM_ROWS, x->head_dim - first);
        for (size_t row = 0; row < count; row += PT_PANEL) {
            const uint16_t *values = x->kv_cache + ((2 * kv_head + 1) * x->head_dim + first + row) * slots;
            if (x->run == WIDE_RUN) copy_values(x, WIDE_RUN, values, copy + row * x->seen);
            else copy_values(x, 1, values, copy + row * x->seen);
        }
        multiply(x, copy, count / PT_PANEL, x->seen, (rows){x->scores + kv_head * group * x->most_seen, x->most_seen},
                 group, x->mixed + kv_head * group * x->head_dim + first, x->head_dim);
    }
}

void pt_indexer_attend(pt_indexer *x, const pt_turns *turns, size_t token, const float *queries, float *attended) {
    const pt_attention_shape *s = &x->shape;
    pt_cpu *cpu = x->decoder->cpu;
    float *own = x->queries + token * s->indexer.heads * s->indexer.head_dim;
    for (size_t head = 0; head < s->indexer.heads; head++)
        norm_and_rotate(x, x->weights->query_norm, turns, token, own + head * s->indexer.head_dim);
    x->own_queries = own;
    x->attention_queries = queries;
    choose(x, x->position + token + 1);
    pt_parallel(cpu, s->kv_heads * items_of(x->seen), score_positions, x);
    pt_parallel(cpu, s->heads, weigh_heads, x);
    pt_parallel(cpu, s->kv_heads * items_of(x->head_dim), mix_values, x);
    for (size_t head = 0; head < s->heads; head++)
        memcpy(attended + head * s->head_dim, x->mixed + head * x->head_dim, s->head_dim * sizeof *attended);
}
