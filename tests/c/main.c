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
    const size_t block = pt_block_bytes(type), halves = type == PT_F16 ? block : 2 * PT_PANEL;
    const uint8_t exponent = type == PT_F16 ? 0x2c : type == PT_Q8_0 ? 0x10 : 0x20;
    for (size_t i = 0; i < bytes; i++) {
        data[i] = (uint8_t)random_below(256);
        if (i % block < halves && i % 2) data[i] = (data[i] & 0x83) | exponent;
    }
    return data;
}

static double half_at(const uint8_t *at) {
    const int exponent = at[1] >> 2 & 31, fraction = (at[1] & 3) << 8 | at[0];
    const double size = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    return at[1] & 0x80 ? -size : size;
}

double panel_weight(pt_type type, const uint8_t *panels, size_t cols, size_t row, size_t col) {
    const uint8_t *block = panels + row / 8 * pt_panel_bytes(type, cols) + col / 32 * pt_block_bytes(type);
    row %= 8, col %= 32;
    if (type == PT_F16) return half_at(block + 2 * (8 * col + row));
    const size_t index = type == PT_Q8_0 ? col : col % 16;
    const uint8_t byte = block[16 + index / 4 * 32 + row * 4 + index % 4];
    return half_at(block + 2 * row) * (type == PT_Q8_0 ? (int8_t)byte : (col < 16 ? byte & 15 : byte >> 4) - 8);
}

double row_weight(pt_type type, const uint8_t *row, size_t col) {
    return type == PT_F16 ? half_at(row + 2 * col) : panel_weight(type, row, 32, col / 32, col % 32);
}

bool is_close(pt_type type, const double *found, const double *expected, size_t count) {
    double error = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        error += (found[i] - expected[i]) * (found[i] - expected[i]);
        size += expected[i] * expected[i];
    }
    return size > 0 && sqrt(error / size) < (type == PT_F16 ? 1e-4 : 2e-2);
}

/* An argument names the instruction set that this processor should choose. */
int main(int count, char **arguments) {
    CHECK(count < 2 || !strcmp(pt_isa_name(0), arguments[1]));
    void (*const tests[])(size_t) = {test_product, test_elementwise, test_ffn,      test_decoder,
                                     test_picker,  test_pool,        test_residency};
    size_t passed = 0;
    for (size_t isa = 0; pt_isa_name(isa); isa++) {
        for (size_t i = 0; i < sizeof tests / sizeof *tests; i++, passed++) tests[i](isa);
        printf("%s: ok\n", pt_isa_name(isa));
    }
    printf("C: %zu passed, 0 failed\n", passed); /* a failure has already ended the program */
    return 0;
}
