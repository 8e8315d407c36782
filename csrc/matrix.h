/* A whole matrix by a batch of tokens, on all threads. */
#ifndef PT_MATRIX_H
#define PT_MATRIX_H

#include "cpu.h"

/* The most tokens in a batch. */
#define PT_MAX_TOKENS 256

/* Bytes of scratch for `tokens` inputs of `cols` columns. */
size_t pt_multiply_bytes(size_t cols, size_t tokens);

/* out[t] = matrix x (x[t] * weights). x is [tokens, cols]; weights is [cols] or NULL; out is
 * [tokens, rows padded to 8]. */
void pt_multiply(pt_cpu *cpu, const pt_matrix *matrix, const float *x, const float *weights,
                 size_t tokens, void *scratch, float *out);

#endif
