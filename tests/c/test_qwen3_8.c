/* Streams, n-grams, the indexer and a table's reads, on sizes that fit no block. Python checks the
 * values of the first three against transformers. */
#include <errno.h>
#include <unistd.h>

#include "check.h"

enum { HIDDEN = 520, STREAMS = 3, WIDTH = STREAMS * HIDDEN, RANK = 8, NGRAM_WIDTH = 12, TAPS = 3, SPACING = 2 };
enum { TOKENS = 37, CHUNK = 35 }; /* a chunk is more than one batch */

/* outputs: [TOKENS, HIDDEN], what a last block reads after n-grams and one block's output. */
static void run_streams(pt_cpu *cpu, const pt_stream_weights *w, const pt_ngram_weights *ngrams, const float *inputs,
                        size_t step, float *outputs) {
    const size_t values = step * HIDDEN, own_bytes = pt_streams_bytes(HIDDEN, STREAMS, RANK, step);
    const size_t ngram_bytes = pt_ngrams_bytes(HIDDEN, STREAMS, NGRAM_WIDTH, step);
    const pt_decoder d = {.cpu = cpu, .hidden = HIDDEN, .norm_eps = 1e-5f, .residual = random_floats(values),
                          .normed = random_floats(values), .ffn_inputs = random_floats(values),
                          .block_output = random_floats(values), .ffn_outputs = calloc(values, sizeof(double))};
    const pt_streams s = {&d, STREAMS, random_floats(step * WIDTH), random_floats(step * 8),
                          malloc(own_bytes > ngram_bytes ? own_bytes : ngram_bytes)};
    float *history = calloc(((TAPS - 1) * SPACING + 1) * WIDTH, sizeof *history);
    pt_stream_weights last = *w;
    last.strength.data = NULL;
    for (size_t position = 0; position < TOKENS; position += step) {
        const size_t tokens = pt_min(step, TOKENS - position), split = tokens > 1;
        const float *embeddings = inputs + position * NGRAM_WIDTH;
        memcpy(d.residual, inputs + position * HIDDEN, tokens * HIDDEN * sizeof(float));
        pt_streams_begin(&s, tokens);
        pt_ngrams_add(&s, ngrams, embeddings, history, 0, position, split);
        pt_ngrams_add(&s, ngrams, embeddings, history, split, position + split, tokens - split);
        pt_streams_read(&s, w, 0, split);
        pt_streams_read(&s, w, split, tokens - split);
        for (size_t i = 0; i < tokens * HIDDEN; i++) d.block_output[i] = d.normed[i], d.ffn_outputs[i] = 1;
        pt_streams_write(&s, tokens);
        for (size_t i = 0; i < tokens * HIDDEN; i++) CHECK(d.block_output[i] == 0 && d.ffn_outputs[i] == 0);
        pt_streams_read(&s, &last, 0, tokens);
        memcpy(outputs + position * HIDDEN, d.ffn_inputs, tokens * HIDDEN * sizeof(float));
    }
    free(d.residual), free(d.normed), free(d.ffn_inputs), free(d.block_output), free(d.ffn_outputs);
    free(s.values), free(s.strengths), free(s.scratch), free(history);
}

static void check_streams(pt_cpu *cpu, pt_type type) {
    float *inputs = random_floats(TOKENS * HIDDEN), *weights = random_floats(TAPS * WIDTH);
    float *decoded = random_floats(TOKENS * HIDDEN), *prefilled = random_floats(TOKENS * HIDDEN), common[HIDDEN];
    for (size_t i = 0; i < HIDDEN; i++) common[i] = 2;
    const pt_stream_weights w = {weights, common, random_matrix(type, RANK, WIDTH), random_matrix(type, WIDTH, RANK),
                                 random_matrix(PT_F16, STREAMS, WIDTH)};
    const pt_ngram_weights ngrams = {random_matrix(type, WIDTH, NGRAM_WIDTH), random_matrix(type, HIDDEN, NGRAM_WIDTH),
                                     weights, weights, weights, weights, TAPS, SPACING};
    run_streams(cpu, &w, &ngrams, inputs, 1, decoded);
    run_streams(cpu, &w, &ngrams, inputs, CHUNK, prefilled);
    size_t zeros = 0;
    for (size_t i = 0; i < TOKENS * HIDDEN; i++) {
        CHECK(decoded[i] == prefilled[i]);
        zeros += decoded[i] == 0;
    }
    CHECK(zeros < TOKENS * HIDDEN / 2);
    free(inputs), free(weights), free(decoded), free(prefilled), free((void *)w.down.data), free((void *)w.up.data);
    free((void *)w.strength.data), free((void *)ngrams.key.data), free((void *)ngrams.value.data);
}

enum { SMALL = 24, HEADS = 36, KV_HEADS = 2, HEAD_DIM = 34, INDEX_HEADS = 3, INDEX_DIM = 8, CONTEXT = 61, BUDGET = 36 };

/* Without a block size, there is no indexer. */
static void run_attention(pt_cpu *cpu, const pt_attention_weights *w, float *inputs, size_t block, size_t step,
                          float *outputs) {
    static const float frequencies[] = {1, 0.3f, 0.1f};
    const size_t slots = 64, index_halves = block ? (pt_padded(slots / block) + slots) * INDEX_DIM : 0;
    pt_decoder d = {.cpu = cpu, .hidden = SMALL, .norm_eps = 1e-5f};
    const pt_attention_shape shape = {
        .hidden = SMALL, .heads = HEADS, .kv_heads = KV_HEADS, .head_dim = HEAD_DIM, .slots = slots, .max_tokens = step,
        .window = CONTEXT, .scale = 0.01f, .rotary = {3, frequencies, 1},
        .indexer = {block ? INDEX_HEADS : 0, INDEX_DIM, block, BUDGET}};
    uint16_t *state = calloc(2 * KV_HEADS * slots * 64 + index_halves, sizeof *state);
    pt_attention *attention = pt_attention_create(&d, &shape);
    d.normed = inputs;
    d.block_output = outputs;
    for (size_t position = 0; position < CONTEXT; position += step)
        pt_attention_run(attention, w, position, &(pt_segment){state, position, pt_min(step, CONTEXT - position)}, 1);
    pt_attention_destroy(attention);
    free(state);
}

static void check_indexer(pt_cpu *cpu, size_t block) {
    float *inputs = random_floats(CONTEXT * SMALL), *norm = random_floats(INDEX_DIM);
    const pt_attention_weights w = {
        .qkv = {{random_matrix(PT_Q8_0, HEADS * HEAD_DIM + 2 * pt_padded(KV_HEADS * HEAD_DIM), SMALL), NULL}},
        .out = {random_matrix(PT_F16, SMALL, HEADS * HEAD_DIM), NULL},
        .indexer = {random_matrix(PT_F16, INDEX_HEADS * INDEX_DIM, SMALL), random_matrix(PT_F16, INDEX_DIM, SMALL),
                    norm, norm}};
    float dense[CONTEXT * SMALL], decoded[CONTEXT * SMALL], prefilled[CONTEXT * SMALL];
    run_attention(cpu, &w, inputs, 0, 23, dense);
    run_attention(cpu, &w, inputs, block, 1, decoded);
    run_attention(cpu, &w, inputs, block, 23, prefilled);
    for (size_t t = 0; t < CONTEXT; t++) {
        size_t as_dense = 0;
        for (size_t i = t * SMALL; i < (t + 1) * SMALL; i++) {
            CHECK(decoded[i] == prefilled[i]);
            as_dense += decoded[i] == dense[i];
        }
        CHECK((as_dense == SMALL) == (t + 1 < BUDGET + block));
    }
    free(inputs), free(norm), free((void *)w.qkv[0].matrix.data), free((void *)w.out.matrix.data);
    free((void *)w.indexer.query.data), free((void *)w.indexer.key.data);
}

enum { PAGES = 5, ROW_BYTES = 170, ROWS = 150 }; /* more rows than slots */

static void check_table(void) {
    uint8_t *data = malloc(PAGES * PT_PAGE), *rows = malloc(ROWS * ROW_BYTES);
    for (size_t i = 0; i < PAGES * PT_PAGE; i++) data[i] = (uint8_t)random_below(256);
    uint32_t sums[PAGES];
    pt_checksum_pages(data, PAGES, false, sums);
    FILE *file = tmpfile();
    const int fd = fileno(file);
    CHECK(write(fd, data, PAGES * PT_PAGE) == PAGES * PT_PAGE && write(fd, sums, sizeof sums) == sizeof sums);
    const pt_checksums checksums = {fd, PAGES * PT_PAGE};
    pt_table *table = pt_table_create(fd, false, &checksums, ROW_BYTES);

    int64_t offsets[ROWS];
    uint64_t pages = 0;
    for (size_t i = 0; i < ROWS; i++) {
        offsets[i] = i ? (int64_t)random_below(PAGES * PT_PAGE - ROW_BYTES) : PT_PAGE - 1;
        pages += 1 + (offsets[i] % PT_PAGE + ROW_BYTES > PT_PAGE);
    }
    pt_table_request(table, offsets, ROWS);
    CHECK(pt_table_collect(table, rows) == 0 && pt_table_read_bytes(table) == pages * PT_PAGE);

    CHECK(pwrite(fd, &(uint8_t){data[PT_PAGE] ^ 1}, 1, PT_PAGE) == 1);
    pt_table_request(table, offsets, 1);
    CHECK(pt_table_collect(table, rows) == EBADMSG);
    CHECK(pwrite(fd, data + PT_PAGE, 1, PT_PAGE) == 1);
    pt_table_request(table, offsets + 9, 20); /* which is never collected */
    pt_table_request(table, offsets, ROWS);
    memset(rows, 0, ROWS * ROW_BYTES);
    CHECK(pt_table_collect(table, rows) == 0);
    for (size_t i = 0; i < ROWS; i++) CHECK(!memcmp(rows + i * ROW_BYTES, data + offsets[i], ROW_BYTES));
    pt_table_destroy(table);
    fclose(file), free(data), free(rows);
}

void test_qwen3_8(size_t isa) {
    pt_cpu *cpu = pt_cpu_create(2, isa);
    check_streams(cpu, PT_Q8_0);
    check_indexer(cpu, 3);
    check_indexer(cpu, 4);
    check_table();
    pt_cpu_destroy(cpu);
}
