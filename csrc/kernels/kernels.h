/* What each instruction set provides, and the memory layouts that its kernels share.
 *
 * A *panel* is 8 rows, interleaved so that each SIMD lane works on one row. Along the columns it
 * is a series of blocks of 32:
 *
 *   f16    [32 columns][8 rows] halves
 *   q8_0   [8 rows] f16 scales, then [8][8 rows][4] bytes
 *   q4_0   [8 rows] f16 scales, then [4][8 rows][4] bytes
 *   mxfp4  [8 rows] exponent bytes, then [4][8 rows][4] bytes
 *   q2     [8 rows] f16 scales, then [2][8 rows][4] bytes
 *
 * or, for the K-quants, whose columns are never padded, a series of blocks of 256:
 *
 *   q4_k   [8 rows] f16 scales, [8 rows] f16 scales of the minima, then [35][8 rows][4] bytes
 *   q5_k   the same, then [43][8 rows][4] bytes
 *   q6_k   [8 rows] f16 scales, then [52][8 rows][4] bytes
 *
 * A row's bytes, in that order, are those of the GGUF block of the same type, except that GGUF puts
 * q6_k's scale last. q2 is our own, for predictors: bits 2k and 2k + 1 of a row's byte i are the
 * level of column 8k + i, whose weight is scale * (level - 1.5).
 *
 * A *row* stands alone, for neuron records. In f16 it is plain halves. In q8_0 and q4_0, it is a
 * series of groups of 256 columns, each laid out as a panel's block whose 8 "rows" are 8 consecutive
 * blocks of the one row. */
#ifndef PT_KERNELS_H
#define PT_KERNELS_H

#include "pinfer.h"

#define PT_PANEL 8   /* rows in a panel */
#define PT_BLOCK 32  /* columns in a block */
#define PT_GROUP 256 /* columns in a quantised row's group, and in a K-quant's block */
#define PT_ROWS 16   /* the most rows that one call to a row kernel takes */

/* 32 quantised inputs of a panel product. */
typedef struct {
    int8_t values[PT_BLOCK];
    float scale;
    int32_t offset; /* -pt_level_bias(type) * sum(values) */
    float sums[2];  /* scale * sum(values) of each half, for the K-quants; in q6_k, times -32 */
} pt_block;

/* 256 quantised inputs of a row product: 8 blocks, interleaved as the weights are. */
typedef struct {
    int8_t values[8][8][4];
    float scales[8];
    int32_t offsets[8];
} pt_group;

/* The weight types, as X(type, a block's columns, a block's bytes in one row, ...). They are
 * grouped by the kernels that they have, and model/weight_types.py lists the same. */
#define PT_ROW_TYPES(X, ...) /* all kernels */ \
    X(PT_F16, 32, 64, __VA_ARGS__) X(PT_Q8_0, 32, 34, __VA_ARGS__) X(PT_Q4_0, 32, 18, __VA_ARGS__)
#define PT_TILE_TYPES(X, ...) /* product and accumulate */ PT_ROW_TYPES(X, __VA_ARGS__) \
    X(PT_MXFP4, 32, 17, __VA_ARGS__) \
    X(PT_Q4_K, 256, 144, __VA_ARGS__) X(PT_Q5_K, 256, 176, __VA_ARGS__) X(PT_Q6_K, 256, 210, __VA_ARGS__)
#define PT_ALL_TYPES(X, ...) /* product */ PT_TILE_TYPES(X, __VA_ARGS__) X(PT_Q2, 32, 10, __VA_ARGS__)

#define PT_BLOCK_ENTRY(type, cols, bytes, unused) [type] = {cols, bytes},
static const struct { uint16_t cols, bytes; } pt_blocks[] = {PT_ALL_TYPES(PT_BLOCK_ENTRY, 0)};

static inline size_t pt_block_cols(pt_type type) { return pt_blocks[type].cols; }

static inline size_t pt_block_bytes(pt_type type) { return PT_PANEL * (size_t)pt_blocks[type].bytes; }

static inline bool pt_is_k(pt_type type) { return pt_block_cols(type) == PT_GROUP; }

/* The dot products want weights without a sign, so a kernel may take each as its value plus this. */
static inline int32_t pt_level_bias(pt_type type) {
    return type == PT_Q8_0 ? 128 : type == PT_MXFP4 ? 12 : type == PT_Q4_0 ? 8 : 0;
}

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

#define PT_DELTA_COLS 16 /* columns of a recurrent state that one call to delta_rule takes */

typedef struct {
    const float *query, *key; /* [key_dim] */
    float *value;             /* [PT_DELTA_COLS]; the token's output takes its place */
    float decay, strength;
} pt_delta_token;

typedef struct {
    const char *name;

    /* Turns `cols` floats into the input of a panel product: blocks, or floats for f16. It suits
     * weights of that type only. */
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
extern pt_kernels pt_kernels_avx512; /* filled in as the module loads */

#endif
