/* The packer's loops, on buffers of exactly their size. tests/unit/test_encoding.py has the bits. */
#include <unistd.h>

#include "check.h"

enum { BLOCKS = 5, ROWS = 70 };

static double decoded(pt_type type, const uint8_t *block, size_t col) {
    if (type == PT_F16) return half_at(block + 2 * col);
    if (type == PT_Q8_0) return half_at(block) * (int8_t)block[2 + col];
    return half_at(block) * ((block[2 + col % 16] >> col / 16 * 4 & 15) - 8);
}

static void check_encoding(pt_type type, size_t block_bytes, double most_error) {
    float *values = random_floats(BLOCKS * 32);
    uint8_t *blocks = malloc(BLOCKS * block_bytes);
    CHECK(pt_encode(type, values, BLOCKS, blocks));
    for (size_t i = 0; i < BLOCKS * 32; i++)
        CHECK(fabs(decoded(type, blocks + i / 32 * block_bytes, i % 32) - values[i]) <= most_error);
    values[40] = NAN;
    CHECK(!pt_encode(type, values, BLOCKS, blocks));
    free(values), free(blocks);
}

static void check_rows(size_t stride, size_t bytes) {
    const size_t size = (ROWS - 1) * stride + bytes;
    uint8_t *content = malloc(size), *found = malloc(ROWS * bytes);
    for (size_t i = 0; i < size; i++) content[i] = (uint8_t)random_below(256);
    FILE *file = tmpfile();
    CHECK(file && write(fileno(file), content, size) == (ssize_t)size);
    CHECK(pt_read_rows(fileno(file), 0, stride, ROWS, bytes, found) == 0);
    for (size_t row = 0; row < ROWS; row++) CHECK(!memcmp(found + row * bytes, content + row * stride, bytes));
    CHECK(pt_read_rows(fileno(file), 1, stride, ROWS, bytes, found) == -1);
    fclose(file), free(content), free(found);
}

void test_packing(void) {
    check_encoding(PT_F16, 64, 1.0 / 2048);
    check_encoding(PT_Q8_0, 34, 1.0 / 200);
    check_encoding(PT_Q4_0, 18, 1.0 / 7);
    check_rows(9, 9), check_rows(1024, 1023), check_rows(5000, 3);
}
