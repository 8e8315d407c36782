/* A whole matrix by a batch of tokens, on all threads. */
#ifndef PT_MATRIX_H
#define PT_MATRIX_H

#include "cpu.h"

/* Rows, with the padding that fills their last panel. */
static inline size_t pt_padded(size_t rows) { return (rows + PT_PANEL - 1) / PT_PANEL * PT_PANEL; }

static inline size_t pt_segment_tokens(const pt_segment *segments, size_t count) {
    size_t tokens = 0;
    for (size_t i = 0; i < count; i++) tokens += segments[i].tokens;
    return tokens;
}

/* Bytes of scratch for `tokens` inputs of `cols` columns. */
size_t pt_multiply_bytes(size_t cols, size_t tokens);

/* out[t] = matrix x norm(x[t]). x is [tokens, cols], and norm may be NULL. Each token's part of out
 * starts `stride` after the last, and has room for the rows padded to 8. */
void pt_multiply(pt_cpu *cpu, const pt_matrix *matrix, const float *x, const pt_norm *norm,
                 size_t tokens, void *scratch, float *out, size_t stride);

/* out = x * weights + bias */
void pt_apply_norm(const pt_norm *norm, const float *x, size_t count, float *out);

/* out = x / sqrt(mean(x * x) + eps) * weights */
void pt_rms_norm(const pt_kernels *kernels, const float *x, const float *weights, size_t count, float eps, float *out);

float pt_dot(const float *a, const float *b, size_t count);

/* Rounds x to f16, as one row of a matrix in panels. cols is a multiple of 8. */
void pt_write_row(const pt_kernels *kernels, const float *x, size_t cols, size_t row, uint16_t *panels);

#endif
