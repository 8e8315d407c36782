/* What the C tests share. They run under sanitizers, so every buffer has its exact size. */
#ifndef CHECK_H
#define CHECK_H

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/matrix.h"
#include "os.h"

#define CHECK(condition)                                                    \
    do {                                                                    \
        if (!(condition)) {                                                 \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            exit(1);                                                        \
        }                                                                   \
    } while (0)

size_t random_below(size_t limit);
float *random_floats(size_t count);
/* Whole blocks of random weights, which serve as panels, rows or records. */
uint8_t *random_weights(pt_type type, size_t bytes);
pt_matrix random_matrix(pt_type type, size_t rows, size_t cols);
double half_at(const uint8_t *at);
/* Reads one weight, following the description in kernels.h. */
double panel_weight(pt_type type, const uint8_t *panels, size_t cols, size_t row, size_t col);
double row_weight(pt_type type, const uint8_t *row, size_t col);
/* The values that a product with weights of this type takes x for: x itself at f16, and otherwise
 * each 32 of them rounded to 255 levels between their extremes. */
void dequantised(pt_type type, const float *x, size_t count, double *out);
/* Whether found is within a relative error of 1e-5, which only single-precision sums can use up. */
bool is_close(const double *found, const double *expected, size_t count);
/* 9 panels and many tokens in one call must give the bits of one panel and one token at a time. */
void check_same_bits(const pt_kernels *kernels, pt_type type, const uint8_t *panels, size_t cols);

void test_product(size_t isa);
void test_gguf_types(size_t isa);
void test_pruned(size_t isa);
void test_elementwise(size_t isa);
void test_ffn(size_t isa);
void test_decoder(size_t isa);
void test_qwen3_8(size_t isa);
void test_router(size_t isa);
void test_predictor(size_t isa);
void test_pool(size_t isa);
void test_residency(size_t isa);
void test_checksums(size_t isa);
void test_packing(void);
void test_in_place(size_t isa);
void test_attention(size_t isa);

#endif
