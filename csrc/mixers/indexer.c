/* Scores blocks of positions cheaply, and chooses the best. The twin of this file is
 * engine/mixers/indexer.py.
 *
 * Its state is f16:
 *   block keys   [blocks / 8][head_dim][8]     rows are whole blocks
 *   keys         [slots][head_dim]             kept for all positions, so that a text can be cut anywhere */
#include "mixers/indexer.h"

#include <string.h>

#include "kernels/matrix.h"

#define QUERIES 16 /* in one product */

struct pt_indexer {
    pt_attention_shape shape;
    size_t run, most_blocks;
    float *queries, *keys; /* [max_tokens, heads, head_dim] and [max_tokens, head_dim] */
    void *scratch;
    pt_turns block_turns;
    float *block_scores; /* [heads, most_blocks]; the first row becomes their sum */
    uint32_t *runs;      /* the first position of each chosen run */

    const pt_decoder *decoder;
    const pt_kernels *kernels;
    const pt_indexer_weights *weights;
    uint16_t *block_keys;
    size_t position; /* of the call's first token */
    const float *own_queries;
};

pt_indexer *pt_indexer_lay_out(pt_arena *arena, const pt_attention_shape *s) {
    const pt_indexer_shape *own = &s->indexer;
    pt_indexer *placed = pt_take(arena, sizeof *placed);
    pt_indexer x = {.shape = *s, .run = own->block % PT_WIDE_RUN ? 1 : PT_WIDE_RUN};
    x.most_blocks = pt_padded(s->slots / own->block);
    x.queries = pt_take(arena, s->max_tokens * own->heads * own->head_dim * sizeof(float));
    x.keys = pt_take(arena, s->max_tokens * own->head_dim * sizeof(float));
    x.scratch = pt_take(arena, pt_multiply_bytes(s->hidden, s->max_tokens));
    x.block_turns = (pt_turns){.rotary = s->rotary, .table = pt_take(arena, own->head_dim * sizeof(float))};
    x.block_scores = pt_take(arena, own->heads * x.most_blocks * sizeof(float));
    x.runs = pt_take(arena, pt_min(own->budget + own->block, s->slots) * sizeof *x.runs);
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
    pt_find_turns(x->decoder->cpu, &x->block_turns, block * length, 1);
    norm_and_rotate(x, x->weights->key_norm, &x->block_turns, 0, mean);
    pt_write_row(x->kernels, mean, dim, block, x->block_keys);
}

void pt_indexer_begin(pt_indexer *x, const pt_decoder *d, const pt_attention_weights *weights, void *state,
                      size_t row, size_t position, size_t tokens) {
    const pt_indexer_shape *own = &x->shape.indexer;
    const float *inputs = d->normed + row * d->hidden;
    x->decoder = d;
    x->kernels = pt_cpu_kernels(d->cpu);
    x->weights = &weights->indexer;
    x->block_keys = state;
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

/* An item is a panel of blocks. A block's score is the sum of its positive products with the queries. */
static void score_blocks(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_indexer *x = context;
    const size_t heads = x->shape.indexer.heads, dim = x->shape.indexer.head_dim, count = (end - begin) * PT_PANEL;
    float *sums = x->block_scores + begin * PT_PANEL;
    const uint8_t *panels = (const uint8_t *)(x->block_keys + begin * PT_PANEL * dim);
    for (size_t done = 0; done < heads; done += QUERIES) {
        const void *queries[QUERIES];
        float *scores[QUERIES];
        const size_t now = pt_min(QUERIES, heads - done);
        for (size_t i = 0; i < now; i++) {
            queries[i] = x->own_queries + (done + i) * dim;
            scores[i] = sums + (done + i) * x->most_blocks;
        }
        x->kernels->product(PT_F16, panels, dim * PT_PANEL * sizeof *x->block_keys, end - begin, dim, queries, now, scores, 0);
    }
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

/* Lists the best whole blocks in their order, and then the unfinished one. Of equals, the earlier wins.
 * Returns the number of positions. */
static size_t choose(pt_indexer *x, size_t end) {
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
    return wanted * length + end % length;
}

size_t pt_indexer_choose(pt_indexer *x, const pt_turns *turns, size_t token, pt_kv_choice *choice) {
    const pt_indexer_shape *s = &x->shape.indexer;
    float *own = x->queries + token * s->heads * s->head_dim;
    for (size_t head = 0; head < s->heads; head++)
        norm_and_rotate(x, x->weights->query_norm, turns, token, own + head * s->head_dim);
    x->own_queries = own;
    *choice = (pt_kv_choice){x->runs, x->run};
    return choose(x, x->position + token + 1);
}
