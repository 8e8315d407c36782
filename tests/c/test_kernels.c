/* Products and element-wise kernels, against plain loops in double. */
#include "check.h"
#include "kernels/matrix.h"

static void check_product(pt_cpu *cpu, pt_type type, size_t rows, size_t cols, size_t tokens) {
    const size_t stride = pt_round_up(rows, 8);
    uint8_t *data = random_weights(type, stride / 8 * pt_panel_bytes(type, cols));
    float *x = random_floats(tokens * cols), *out = malloc(tokens * stride * sizeof *out);
    void *scratch = malloc(pt_multiply_bytes(cols, tokens));
    pt_multiply(cpu, &(pt_matrix){data, type, rows, cols}, x, NULL, tokens, scratch, out, stride);

    double *found = calloc(2 * rows, sizeof *found), *expected = found + rows, *input = malloc(cols * sizeof *input);
    for (size_t t = 0; t < tokens; t++) {
        dequantised(type, x + t * cols, cols, input);
        for (size_t r = 0; r < rows; r++) {
            found[r] = out[t * stride + r];
            expected[r] = 0;
            for (size_t c = 0; c < cols; c++) expected[r] += panel_weight(type, data, cols, r, c) * input[c];
        }
        CHECK(is_close(found, expected, rows));
    }
    free(data), free(x), free(out), free(scratch), free(found), free(input);
}

/* Token t picks column t out exactly. Past 2^15, weights are too large for the packer unless they are 0. */
static void check_every_mxfp4_exponent(pt_cpu *cpu) {
    enum { ROWS = 256 };
    const size_t bytes = pt_block_bytes(PT_MXFP4);
    const pt_matrix matrix = random_matrix(PT_MXFP4, ROWS, PT_BLOCK);
    uint8_t *data = (uint8_t *)matrix.data;
    for (size_t r = 0; r < ROWS; r++) data[r / 8 * bytes + r % 8] = (uint8_t)r;
    for (size_t p = 144 / 8; p < ROWS / 8; p++) memset(data + p * bytes + 8, 0, bytes - 8);
    float x[PT_BLOCK][PT_BLOCK] = {{0}}, out[PT_BLOCK][ROWS];
    for (size_t t = 0; t < PT_BLOCK; t++) x[t][t] = 127 * 1024;
    void *scratch = malloc(pt_multiply_bytes(PT_BLOCK, PT_BLOCK));
    pt_multiply(cpu, &matrix, (float *)x, NULL, PT_BLOCK, scratch, (float *)out, ROWS);
    for (size_t t = 0; t < PT_BLOCK; t++)
        for (size_t r = 0; r < ROWS; r++) CHECK(out[t][r] == x[t][t] * panel_weight(PT_MXFP4, data, PT_BLOCK, r, t));
    free(data), free(scratch);
}

/* The counts leave some over from every group that a kernel takes at once. */
void check_same_bits(const pt_kernels *kernels, pt_type type, const uint8_t *panels, size_t cols) {
    enum { PANELS = 9, ROWS = PANELS * PT_PANEL, TOKENS = 83 };
    const size_t stride = pt_panel_bytes(type, cols);
    const bool tiled = type != PT_Q2 && cols <= PT_GROUP;
    float *x = random_floats(TOKENS * cols), *outputs[TOKENS];
    double *sums[TOKENS];
    void *inputs[TOKENS];
    for (size_t t = 0; t < TOKENS; t++) {
        kernels->prepare(type, x + t * cols, cols, inputs[t] = malloc(pt_input_bytes(cols)));
        outputs[t] = malloc(ROWS * sizeof(float));
        sums[t] = calloc(ROWS, sizeof(double));
    }
    const void *const *prepared = (const void *const *)inputs;
    kernels->product(type, panels, stride, PANELS, cols, prepared, TOKENS, outputs, 0);
    if (tiled) kernels->accumulate(type, panels, PANELS, cols, prepared, TOKENS, sums);
    for (size_t t = 0; t < TOKENS; t++) {
        for (size_t p = 0; p < PANELS; p++) {
            float output[PT_PANEL];
            double sum[PT_PANEL] = {0};
            kernels->product(type, panels + p * stride, stride, 1, cols, prepared + t, 1, (float *[]){output}, 0);
            if (tiled) kernels->accumulate(type, panels + p * stride, 1, cols, prepared + t, 1, (double *[]){sum});
            CHECK(!memcmp(output, outputs[t] + p * PT_PANEL, sizeof output));
            CHECK(!memcmp(sum, sums[t] + p * PT_PANEL, sizeof sum));
        }
        free(inputs[t]), free(outputs[t]), free(sums[t]);
    }
    free(x);
}

void test_product(size_t isa) {
    for (pt_type type = PT_F16; type <= PT_MXFP4; type++) {
        const size_t cols = pt_is_long(type) ? 2 * PT_GROUP : PT_GROUP;
        uint8_t *panels = random_weights(type, 9 * pt_panel_bytes(type, cols));
        check_same_bits(pt_isa(isa), type, panels, cols);
        free(panels);
    }
    pt_cpu *cpu = pt_cpu_create(3, isa);
    check_every_mxfp4_exponent(cpu);
    for (pt_type type = PT_F16; type <= PT_MXFP4; type++)
        for (size_t tokens = 1; tokens <= 11; tokens++)
            check_product(cpu, type, 9 + random_below(150), pt_is_long(type) ? (size_t)256 << random_below(2) : 1 + random_below(200), tokens);
    pt_cpu_destroy(cpu);
}

static void check_pruned(pt_cpu *cpu, size_t side) {
    enum { ROWS = 41, COLS = 52 };
    uint32_t starts[ROWS + 1] = {0};
    for (size_t r = 0; r < ROWS; r++) starts[r + 1] = starts[r] + (uint32_t)random_below(4) * (side == 1 ? 8 : 1);
    uint16_t *columns = malloc(starts[ROWS] * sizeof *columns);
    uint8_t *values = random_weights(PT_F16, starts[ROWS] * side * side * 2);
    float *x = random_floats(COLS), *out = random_floats(ROWS * side);
    double found[4 * ROWS], expected[4 * ROWS] = {0};
    for (size_t r = 0; r < ROWS; r++) {
        for (size_t at = starts[r]; at < starts[r + 1]; at++) {
            columns[at] = (uint16_t)random_below(COLS / side);
            for (size_t i = 0; i < side * side; i++)
                expected[r * side + i / side] += half_at(values + 2 * (at * side * side + i)) * x[columns[at] * side + i % side];
        }
    }
    pt_pruned_multiply(cpu, &(pt_pruned){side, ROWS, starts, columns, (uint16_t *)values}, x, out);
    for (size_t r = 0; r < ROWS * side; r++) found[r] = out[r];
    CHECK(is_close(found, expected, ROWS * side));
    free(columns), free(values), free(x), free(out);
}

void test_pruned(size_t isa) {
    pt_cpu *cpu = pt_cpu_create(3, isa);
    check_pruned(cpu, 1);
    check_pruned(cpu, 4);
    pt_cpu_destroy(cpu);
}

void test_elementwise(size_t isa) {
    const pt_kernels *kernels = pt_isa(isa);
    const float inputs[8] = {-1000, -20, -1.5f, 0, 1e-3f, 0.7f, 30, 1000};
    float x[8];
    memcpy(x, inputs, sizeof x);
    kernels->activate(PT_SILU, x, 8);
    for (size_t i = 0; i < 8; i++) {
        const double expected = inputs[i] / (1 + exp(-inputs[i]));
        CHECK(fabs(x[i] - expected) <= 1e-6 * fabs(expected) + 1e-30);
    }

    memcpy(x, inputs, sizeof x);
    kernels->activate(PT_GELU, x, 8);
    for (size_t i = 0; i < 8; i++) CHECK(fabs(x[i] - inputs[i] * (1 + erf(inputs[i] / sqrt(2))) / 2) < 1e-3);

    float scores[8] = {1000, 1000 + logf(3), -1000, 5, 5, 5, 5, 5};
    kernels->softmax(scores, 3);
    CHECK(fabsf(scores[0] - 0.25f) < 1e-4f && fabsf(scores[1] - 0.75f) < 1e-4f);
    for (size_t i = 2; i < 8; i++) CHECK(scores[i] == 0);

    /* Saturation, two ties that go to the even neighbour, and a subnormal. */
    uint16_t halves[8];
    kernels->narrow((float[8]){1, -2, 1e9f, -1e9f, 1 + 0x1p-11f, 1 + 0x3p-11f, 0x3p-24f, 0}, 8, halves);
    CHECK(!memcmp(halves, (uint16_t[8]){0x3c00, 0xc000, 0x7bff, 0xfbff, 0x3c00, 0x3c02, 3, 0}, sizeof halves));
}
