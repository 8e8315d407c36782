/* What each instruction set provides, and the memory layouts that its kernels share.
 *
 * A *panel* is 8 rows, interleaved so that each SIMD lane works on one row. Along the columns it
 * is a series of blocks. A block holds the bytes of the 8 rows' GGUF blocks: first their 16-bit
 * fields (mostly f16 scales) as [fields][8 rows], then the rest as [words][8 rows][4] bytes. So:
 *
 *   f16    [32 columns][8 rows] halves
 *   q4_0   [8 rows] f16 scales, then [4][8 rows][4] bytes
 *   q4_k   [8 rows] f16 scales, [8 rows] f16 scales of the minima, then [35][8 rows][4] bytes
 *   mxfp4  [8 rows] exponent bytes in place of the fields, then [4][8 rows][4] bytes
 *
 * A row's bytes, in that order, are those of its GGUF block, except that GGUF puts the fields last
 * in q2_k, q3_k, q6_k, tq1_0 and tq2_0. q2 is our own, for predictors: after its scale, bits 2k and
 * 2k + 1 of a row's byte i are the level of column 8k + i, whose weight is scale * (level - 1.5).
 *
 * A *long* block has several *parts* of 32 columns, and its matrix's columns are never padded.
 *
 * A *row* stands alone, for neuron records. In f16 it is plain halves. In q8_0 and q4_0, it is a
 * series of groups of 256 columns, each laid out as a panel's block whose 8 "rows" are 8 consecutive
 * blocks of the one row. */
#ifndef PT_KERNELS_H
#define PT_KERNELS_H

#include "pinfer.h"

#define PT_PANEL 8   /* rows in a panel */
#define PT_BLOCK 32  /* columns in a block */
#define PT_GROUP 256 /* columns in a quantised row's group, and in the longest block */
#define PT_ROWS 16   /* the most rows that one call to a row kernel takes */

/* 32 quantised inputs of a panel product. */
typedef struct {
    int8_t values[PT_BLOCK];
    float scale;
    int32_t offset; /* -bias * sum(values) */
    float sums[2];  /* scale * sum(values) of each half; times -bias, in a split type that has one */
} pt_block;

/* 256 quantised inputs of a row product: 8 blocks, interleaved as the weights are. */
typedef struct {
    int8_t values[8][8][4];
    float scales[8];
    int32_t offsets[8];
} pt_group;

/* The weight types, as X(type, ...), grouped by the kernels that they have. */
#define PT_ROW_TYPES(X, ...) X(PT_F16, __VA_ARGS__) X(PT_Q8_0, __VA_ARGS__) X(PT_Q4_0, __VA_ARGS__)
#define PT_QUANTISED_TILE_TYPES(X, ...) \
    X(PT_Q8_0, __VA_ARGS__) X(PT_Q4_0, __VA_ARGS__) X(PT_MXFP4, __VA_ARGS__) X(PT_IQ4_NL, __VA_ARGS__) \
    X(PT_Q4_1, __VA_ARGS__) X(PT_Q5_0, __VA_ARGS__) X(PT_Q5_1, __VA_ARGS__)
#define PT_SHORT_TILE_TYPES(X, ...) X(PT_F16, __VA_ARGS__) X(PT_BF16, __VA_ARGS__) PT_QUANTISED_TILE_TYPES(X, __VA_ARGS__)
#define PT_SHORT_TYPES(X, ...) PT_SHORT_TILE_TYPES(X, __VA_ARGS__) X(PT_Q2, __VA_ARGS__)
#define PT_LONG_TYPES(X, ...) \
    X(PT_Q2_K, __VA_ARGS__) X(PT_Q3_K, __VA_ARGS__) X(PT_Q4_K, __VA_ARGS__) X(PT_Q5_K, __VA_ARGS__) \
    X(PT_Q6_K, __VA_ARGS__) X(PT_IQ4_XS, __VA_ARGS__) X(PT_TQ1_0, __VA_ARGS__) X(PT_TQ2_0, __VA_ARGS__) \
    X(PT_NVFP4, __VA_ARGS__) X(PT_IQ1_S, __VA_ARGS__) X(PT_IQ1_M, __VA_ARGS__) X(PT_IQ2_XXS, __VA_ARGS__) \
    X(PT_IQ2_XS, __VA_ARGS__) X(PT_IQ2_S, __VA_ARGS__) X(PT_IQ3_XXS, __VA_ARGS__) X(PT_IQ3_S, __VA_ARGS__)
#define PT_ALL_TYPES(X, ...) PT_SHORT_TYPES(X, __VA_ARGS__) PT_LONG_TYPES(X, __VA_ARGS__)

/* A kernel unpacks each quantised weight into a byte, its *level*. The dot products want levels
 * without a sign, so a weight is factor * (level - bias) + minimum. */
typedef struct {
    uint16_t cols, bytes; /* of one row's block, as in model/weight_types.py */
    uint8_t fields;       /* of 16 bits, at its start */
    uint8_t bias, top;    /* top is the highest level that any bytes can give */
    bool minima;
    bool split;       /* each 16 columns have their own factor, and not each 32 */
    uint16_t entries; /* of its codebook */
} pt_type_traits;

static const pt_type_traits pt_types[] = {
    [PT_F16] = {32, 64, .fields = 32},
    [PT_BF16] = {32, 64, .fields = 32},
    [PT_Q8_0] = {32, 34, 1, .bias = 128, .top = 255},
    [PT_Q4_0] = {32, 18, 1, .bias = 8, .top = 15},
    [PT_Q4_1] = {32, 20, 2, .top = 15, .minima = true},
    [PT_Q5_0] = {32, 22, 1, .bias = 16, .top = 31},
    [PT_Q5_1] = {32, 24, 2, .top = 31, .minima = true},
    [PT_IQ4_NL] = {32, 18, 1, .bias = 128, .top = 255},
    [PT_MXFP4] = {32, 17, 0, .bias = 12, .top = 24},
    [PT_Q2] = {32, 10, 1, .top = 3},
    [PT_NVFP4] = {64, 36, 0, .bias = 12, .top = 24, .split = true},
    [PT_Q2_K] = {256, 84, 2, .top = 3, .minima = true, .split = true},
    [PT_Q3_K] = {256, 110, 1, .bias = 4, .top = 7, .split = true},
    [PT_Q4_K] = {256, 144, 2, .top = 15, .minima = true},
    [PT_Q5_K] = {256, 176, 2, .top = 31, .minima = true},
    [PT_Q6_K] = {256, 210, 1, .bias = 32, .top = 63, .split = true},
    [PT_IQ4_XS] = {256, 136, 2, .bias = 128, .top = 255},
    [PT_TQ1_0] = {256, 54, 1, .bias = 1, .top = 2},
    [PT_TQ2_0] = {256, 66, 1, .bias = 1, .top = 3},
    [PT_IQ1_S] = {256, 50, 1, .bias = 9, .top = 18, .entries = 2048},
    [PT_IQ1_M] = {256, 56, 0, .bias = 9, .top = 18, .split = true, .entries = 2048},
    [PT_IQ2_XXS] = {256, 66, 1, .bias = 43, .top = 86, .entries = 256},
    [PT_IQ2_XS] = {256, 74, 1, .bias = 43, .top = 86, .split = true, .entries = 512},
    [PT_IQ2_S] = {256, 82, 1, .bias = 43, .top = 86, .split = true, .entries = 1024},
    [PT_IQ3_XXS] = {256, 98, 1, .bias = 62, .top = 124, .entries = 256},
    [PT_IQ3_S] = {256, 110, 1, .bias = 15, .top = 30, .entries = 512},
};

#define PT_FEW_ENTRIES 512

/* See codebooks.c. An index has too few bits to pass its type's entries. */
typedef struct {
    _Alignas(64) uint32_t words[2048];
    uint16_t shorts[PT_FEW_ENTRIES];
    uint8_t levels[16];
} pt_codebook;

extern pt_codebook pt_codebooks[PT_IQ3_S - PT_IQ1_S + 1];

static inline size_t pt_block_cols(pt_type type) { return pt_types[type].cols; }

static inline size_t pt_block_bytes(pt_type type) { return PT_PANEL * (size_t)pt_types[type].bytes; }

static inline bool pt_is_long(pt_type type) { return pt_block_cols(type) > PT_BLOCK; }

static inline bool pt_is_float(pt_type type) { return type == PT_F16 || type == PT_BF16; }

static inline size_t pt_panel_bytes(pt_type type, size_t cols) {
    return (cols + pt_block_cols(type) - 1) / pt_block_cols(type) * pt_block_bytes(type);
}

static inline size_t pt_row_cols(pt_type type, size_t cols) {
    const size_t step = type == PT_F16 ? PT_BLOCK : PT_GROUP;
    return (cols + step - 1) / step * step;
}

static inline size_t pt_row_bytes(pt_type type, size_t cols) {
    return pt_panel_bytes(type, pt_row_cols(type, cols)) / PT_PANEL;
}

/* Room for one prepared input of any type, for panels or rows. */
static inline size_t pt_input_bytes(size_t cols) {
    return pt_row_cols(PT_Q8_0, cols) * sizeof(float) + 64; /* 64 staggers the cache sets */
}

/* What `prepare` writes, for whole blocks. */
static inline size_t pt_prepared_bytes(pt_type type, size_t cols) {
    return pt_is_float(type) ? cols * sizeof(float) : cols / PT_BLOCK * sizeof(pt_block);
}

#define PT_DOWN_ROWS 32
#define PT_DOWN_TOKENS 72

/* The same rows of several tiles' columns of down, with their inputs. */
typedef struct {
    pt_type type;
    const uint8_t *const *tiles; /* each one's panels of those rows */
    size_t tile_count, cols;     /* a tile has 32 or 256 columns */
    size_t rows, tokens;         /* at most PT_DOWN_ROWS and PT_DOWN_TOKENS */
    const uint8_t *inputs;       /* [tiles, tokens], prepared */
} pt_down_step;

/* A KV cache is made of *blocks* of 32 positions of one head. A block has a *square* of keys for each 32
 * dimensions, and then as many of values:
 *
 *   keys     [32 dimensions][32 positions]
 *   values   [32 positions][32 dimensions]
 *
 * In q8_0, those are bytes with a bias, and an f16 scale for each position follows them. */
#define PT_KV_BLOCK 32
#define PT_KV_BIAS 128
#define PT_KV_SPAN 256 /* positions that share one softmax */
#define PT_QUERIES 12  /* that share one pass over a span */

static inline size_t pt_square_bytes(pt_type type) { return PT_KV_BLOCK * (size_t)pt_types[type].bytes; }

typedef struct {
    pt_type type;
    size_t dim;                    /* a multiple of 32 */
    size_t first_block, end_block; /* those that any query sees */
    const uint8_t *blocks[PT_KV_SPAN / PT_KV_BLOCK];
} pt_kv_span;

/* The positions that a query sees. */
typedef struct {
    size_t first, end;
} pt_seen;

/* A *partial result* of attention is the values, each weighted by 2^(score - most) and added up. After
 * them come that highest score, and the sum of the weights. */
enum { PT_PARTIAL_MOST, PT_PARTIAL_SUM };
static inline size_t pt_partial_floats(size_t dim) { return dim + 16; }

#define PT_DELTA_COLS 16 /* columns of a recurrent state that one call to delta_rule takes */

typedef struct {
    const float *query, *key; /* [key_dim] */
    float *value;             /* [PT_DELTA_COLS]; the token's output takes its place */
    float decay, strength;
} pt_delta_token;

typedef struct {
    const char *name;

    /* Turns `cols` floats into the input of a panel product: blocks, or floats for f16 and bf16. It
     * suits weights of that type only. */
    void (*prepare)(pt_type type, const float *x, size_t cols, void *input);
    /* outputs[t][first_row...] = panels x inputs[t]. Each value is summed in column order,
     * whatever the number of panels or inputs. f16 takes any number of columns. */
    void (*product)(pt_type type, const uint8_t *panels, size_t stride, size_t panel_count,
                    size_t cols, const void *const *inputs, size_t tokens, float *const *outputs,
                    size_t first_row);
    /* sums[t] += panels x inputs[t], for panels of 32 or 256 columns. The order of calls has no
     * effect on the sums. */
    void (*accumulate)(pt_type type, const uint8_t *panels, size_t panel_count, size_t cols,
                       const void *const *inputs, size_t tokens, double *const *sums);
    /* The same sums, for several tiles at once. */
    void (*accumulate_tiles)(const pt_down_step *step, double *const *sums);

    /* As prepare, for rows: groups, or floats for f16. */
    void (*prepare_row)(pt_type type, const float *x, size_t cols, void *input);
    /* outputs[i] = rows[i] . input, while fetching ahead[i] into the processor's cache. */
    void (*row_dots)(pt_type type, const uint8_t *const *rows, const uint8_t *const *ahead,
                     size_t count, size_t cols, const void *input, float *outputs);
    /* sums += factors[i] * rows[i], while fetching ahead[i] and ahead[PT_ROWS + i]. Quantised, each
     * group's sums are [32 columns][8 blocks]. */
    void (*row_sums)(pt_type type, const uint8_t *const *rows, const uint8_t *const *ahead,
                     size_t count, size_t cols, const float *factors, double *sums);

    /* Rows [begin, end) of out = matrix x x. */
    void (*pruned_product)(const pt_pruned *matrix, size_t begin, size_t end, const float *x, float *out);

    /* In place, on a multiple of 8 values. */
    void (*activate)(pt_activation activation, float *x, size_t count);
    void (*sigmoid)(float *x, size_t count);
    /* In place on the first `count` values; the rest, up to a multiple of 8, become 0. */
    void (*softmax)(float *x, size_t count);
    /* out = x / sqrt(mean(x * x) + eps) */
    void (*normalise)(const float *x, size_t count, float eps, float *out);
    /* Rounds a multiple of 8 values to f16, saturating. */
    void (*narrow)(const float *x, size_t count, uint16_t *halves);

    /* Partial results for `count` queries, which are [dim][PT_QUERIES]. `seen` counts from the span's start. */
    void (*attend)(const pt_kv_span *span, const float *queries, const pt_seen *seen, size_t count, float *partials);
    /* Adds one partial result to another. */
    void (*merge)(const float *partial, size_t dim, float *total);

    /* For each token in turn, on a state S of [key_dim, PT_DELTA_COLS]:
     * S *= decay; S += key x strength * (value - key . S); output = query . S */
    void (*delta_rule)(float *state, size_t key_dim, const pt_delta_token *tokens, size_t count);
    /* outputs[t] = inputs[t] x panels, for an even number of their first columns. The panels are
     * f16, and an input has a value for each of their rows. */
    void (*transposed_product)(const uint8_t *panels, size_t stride, size_t panel_count, size_t cols,
                               const float *const *inputs, size_t tokens, float *const *outputs);

    /* Adds up 32-bit words, in `streams` equal parts at once, fetching `ahead` bytes early. */
    uint32_t (*sum_words)(const uint8_t *data, size_t bytes, size_t streams, size_t ahead);
} pt_kernels;

/* The instruction sets that this processor runs, best first; NULL past the last. */
const pt_kernels *pt_isa(size_t index);

extern const pt_kernels pt_kernels_portable, pt_kernels_avx2, pt_kernels_neon, pt_kernels_neon_dot;
extern pt_kernels pt_kernels_avx512, pt_kernels_avx_vnni, pt_kernels_neon_i8mm; /* filled in as the module loads */

/* Older compilers lack these two. */
#if defined(__clang__)
#define PT_NEW_COMPILER (__clang_major__ >= 16)
#else
#define PT_NEW_COMPILER (__GNUC__ >= 11)
#endif
#if defined(__x86_64__) && PT_NEW_COMPILER
#define PT_HAS_AVX_VNNI 1
#elif defined(__aarch64__) && PT_NEW_COMPILER
#define PT_HAS_NEON_I8MM 1
#endif

#endif
