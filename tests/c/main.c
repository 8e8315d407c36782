#include "check.h"

size_t random_below(size_t limit) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(state >> 33) % limit;
}

float *random_floats(size_t count) {
    float *values = malloc(count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = (float)random_below(2001) / 1000 - 1;
    return values;
}

uint8_t *random_weights(pt_type type, size_t bytes) {
    uint8_t *data = malloc(bytes);
    const size_t block = pt_block_bytes(type), scales = type == PT_Q4_K || type == PT_Q5_K ? 2 : 1;
    const size_t halves = type == PT_F16 ? block : type == PT_MXFP4 ? 0 : 2 * PT_PANEL * scales;
    const uint8_t exponent = type == PT_F16 ? 0x2c : pt_is_long(type) ? 0x04 : type == PT_Q8_0 ? 0x10 : 0x20;
    for (size_t i = 0; i < bytes; i++) {
        data[i] = (uint8_t)random_below(256);
        if (i % block < halves && i % 2) data[i] = (data[i] & 0x83) | exponent;
        if (type == PT_MXFP4 && i % block < PT_PANEL) data[i] = 119 + data[i] % 4;
    }
    return data;
}

double half_at(const uint8_t *at) {
    const int exponent = at[1] >> 2 & 31, fraction = (at[1] & 3) << 8 | at[0];
    const double size = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    return at[1] & 0x80 ? -size : size;
}

/* One of a row's bytes, from those that follow the scales of a block. */
static int byte_at(const uint8_t *bytes, size_t row, size_t index) { return bytes[index / 4 * 32 + row * 4 + index % 4]; }

static double q6_k_weight(const uint8_t *block, size_t row, size_t col) {
    const size_t half = col / 128, quarter = col % 128 / 32;
    const int low = byte_at(block + 16, row, 64 * half + col % 64) >> 4 * (quarter / 2) & 15;
    const int high = byte_at(block + 16, row, 128 + 32 * half + col % 32) >> 2 * quarter & 3;
    return half_at(block + 2 * row) * (int8_t)byte_at(block + 16, row, 192 + col / 16) * (low + 16 * high - 32);
}

static double k_weight(pt_type type, const uint8_t *block, size_t row, size_t col) {
    const uint8_t *bytes = block + 32;
    const size_t part = col / 32;
    double factors[2];
    for (size_t kind = 0; kind < 2; kind++) {
        const int own = byte_at(bytes, row, 4 * kind + part % 4), shared = byte_at(bytes, row, 8 + part % 4);
        const int small = part < 4 ? own & 63 : (shared >> 4 * kind & 15) + 16 * (own >> 6);
        factors[kind] = half_at(block + 16 * kind + 2 * row) * small;
    }
    int level = byte_at(bytes, row, (type == PT_Q5_K ? 44 : 12) + part / 2 * 32 + col % 32) >> 4 * (part % 2) & 15;
    if (type == PT_Q5_K) level += 16 * (byte_at(bytes, row, 12 + col % 32) >> part & 1);
    return factors[0] * level - factors[1];
}

/* A sign, two bits of exponent and one of fraction. */
static double mxfp4_weight(const uint8_t *block, size_t row, size_t col) {
    const int code = byte_at(block + 8, row, col % 16) >> col / 16 * 4 & 15, exponent = code >> 1 & 3;
    const double size = exponent ? ldexp(2 + (code & 1), exponent - 2) : (code & 1) / 2.0;
    return ldexp(code & 8 ? -size : size, block[row] - 127);
}

double panel_weight(pt_type type, const uint8_t *panels, size_t cols, size_t row, size_t col) {
    const uint8_t *block = panels + row / 8 * pt_panel_bytes(type, cols) + col / pt_block_cols(type) * pt_block_bytes(type);
    row %= 8, col %= pt_block_cols(type);
    if (type == PT_F16) return half_at(block + 2 * (8 * col + row));
    if (pt_is_long(type)) return type == PT_Q6_K ? q6_k_weight(block, row, col) : k_weight(type, block, row, col);
    if (type == PT_MXFP4) return mxfp4_weight(block, row, col);
    const double scale = half_at(block + 2 * row);
    if (type == PT_Q8_0) return scale * (int8_t)byte_at(block + 16, row, col);
    if (type == PT_Q2) return scale * ((byte_at(block + 16, row, col % 8) >> col / 8 * 2 & 3) - 1.5);
    return scale * ((byte_at(block + 16, row, col % 16) >> col / 16 * 4 & 15) - 8);
}

pt_matrix random_matrix(pt_type type, size_t rows, size_t cols) {
    return (pt_matrix){random_weights(type, (rows + 7) / 8 * pt_panel_bytes(type, cols)), type, rows, cols};
}

double row_weight(pt_type type, const uint8_t *row, size_t col) {
    return type == PT_F16 ? half_at(row + 2 * col) : panel_weight(type, row, 32, col / 32, col % 32);
}

void dequantised(pt_type type, const float *x, size_t count, double *out) {
    for (size_t i = 0; i < count; i++) {
        const size_t first = i - i % PT_BLOCK;
        float most = 0;
        for (size_t j = first; j < pt_min(first + PT_BLOCK, count); j++) most = fmaxf(most, fabsf(x[j]));
        const float step = most / 127;
        out[i] = pt_is_float(type) || step == 0 ? x[i] : (double)step * nearbyintf(x[i] * (1 / step));
    }
}

bool is_close(const double *found, const double *expected, size_t count) {
    double error = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        error += (found[i] - expected[i]) * (found[i] - expected[i]);
        size += expected[i] * expected[i];
    }
    return size > 0 && sqrt(error / size) < 1e-5;
}

/* An argument names the instruction set that this processor should choose. */
int main(int count, char **arguments) {
    CHECK(count < 2 || !strcmp(pt_isa_name(0), arguments[1]));
    void (*const tests[])(size_t) = {test_product, test_pruned,    test_elementwise, test_ffn,      test_decoder,
                                     test_router,  test_predictor, test_pool,        test_residency, test_checksums,
                                     test_in_place, test_attention};
    size_t passed = 0;
    for (size_t isa = 0; pt_isa_name(isa); isa++) {
        for (size_t i = 0; i < sizeof tests / sizeof *tests; i++, passed++) tests[i](isa);
        printf("%s: ok\n", pt_isa_name(isa));
    }
    for (size_t isa = 0; pt_isa_name(isa); isa++, passed++) test_qwen3_8(isa);
    test_packing(), passed++;
    for (size_t isa = 0; pt_isa_name(isa); isa++, passed++) test_gguf_types(isa);
    printf("C: %zu passed, 0 failed\n", passed); /* a failure has already ended the program */
    return 0;
}
