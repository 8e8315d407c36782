/* The packer's inner loops. They run without Python's lock, so its threads work side by side. */
#include <errno.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "os.h"

enum { COLS = 32, BAND_BYTES = 1 << 16 };

#define MAGNITUDE 0x7fffffff
#define LARGEST_HALF 0x477fe000 /* 65504, as a float's bits */

static int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* To the nearest, with ties to even, for a size up to 65504. It has no branch, so it vectorises. */
static uint16_t half_of(float value) {
    const int32_t size = bits_of(value) & MAGNITUDE;
    /* Beside 0.5, a float's last bit is worth as much as a subnormal half's. */
    const int32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    const int32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const int32_t is_small = -(size < 113 << 23);
    return (uint16_t)((subnormal & is_small) | (normal & ~is_small) | ((uint32_t)bits_of(value) >> 16 & 0x8000));
}

/* Sizes have the order of their bits, and a NaN is above them all. */
static int32_t largest_size(const float *x) {
    int32_t largest = 0;
    for (size_t i = 0; i < COLS; i++) {
        const int32_t size = bits_of(x[i]) & MAGNITUDE;
        largest = size > largest ? size : largest;
    }
    return largest;
}

/* Writes a block's scale, and returns what its values are multiplied by. */
static float put_scale(float scale, uint8_t *block) {
    const uint16_t half = half_of(scale);
    memcpy(block, &half, sizeof half);
    return scale == 0 ? 0 : 1 / scale;
}

static bool encode_q8_0(const float *restrict x, int32_t largest, uint8_t *restrict block) {
    const float inverse = put_scale(float_of(largest) / 127, block);
    if (isinf(inverse)) return false;
    for (size_t i = 0; i < COLS; i++) {
        const float scaled = x[i] * inverse;
        const int32_t whole = (int32_t)scaled;
        block[2 + i] = (uint8_t)(whole + (int32_t)(2 * (scaled - (float)whole))); /* halves away from 0 */
    }
    return true;
}

static bool encode_q4_0(const float *restrict x, int32_t largest, uint8_t *restrict block) {
    size_t first = 0;
    while ((bits_of(x[first]) & MAGNITUDE) != largest) first++;
    const float inverse = put_scale(x[first] / -8, block);
    if (isinf(inverse)) return false;
    uint8_t levels[COLS];
    for (size_t i = 0; i < COLS; i++) {
        const uint8_t level = (uint8_t)(int32_t)(x[i] * inverse + 8.5f);
        levels[i] = level < 15 ? level : 15;
    }
    for (size_t i = 0; i < COLS / 2; i++) block[2 + i] = (uint8_t)(levels[i] | levels[i + COLS / 2] << 4);
    return true;
}

static bool encode_f16(const float *restrict x, uint8_t *restrict block) {
    uint16_t halves[COLS];
    for (size_t i = 0; i < COLS; i++) halves[i] = half_of(x[i]);
    memcpy(block, halves, sizeof halves);
    return true;
}

bool pt_encode(pt_type type, const float *values, size_t count, uint8_t *blocks) {
    for (size_t i = 0; i < count; i++) {
        const float *x = values + i * COLS;
        const int32_t largest = largest_size(x);
        if (largest > LARGEST_HALF) return false;
        const bool encoded = type == PT_Q8_0   ? encode_q8_0(x, largest, blocks + i * (2 + COLS))
                             : type == PT_Q4_0 ? encode_q4_0(x, largest, blocks + i * (2 + COLS / 2))
                                               : type == PT_F16 && encode_f16(x, blocks + i * 2 * COLS);
        if (!encoded) return false;
    }
    return true;
}

static int read_fully(int fd, uint8_t *data, size_t bytes, uint64_t offset) {
    while (bytes) {
        const ssize_t got = pread(fd, data, bytes, (off_t)offset);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return got < 0 ? errno : -1;
        data += got, bytes -= (size_t)got, offset += (uint64_t)got;
    }
    return 0;
}

int pt_read_rows(int fd, uint64_t offset, size_t stride, size_t rows, size_t bytes, uint8_t *data) {
    if (stride == bytes) return read_fully(fd, data, rows * bytes, offset);
    /* Copying a gap of under a page costs less than another call does. */
    const size_t together = stride < PT_PAGE + bytes && stride <= BAND_BYTES ? BAND_BYTES / stride : 1;
    uint8_t band[BAND_BYTES];
    for (size_t row = 0; row < rows; row += together) {
        const size_t count = pt_min(together, rows - row);
        uint8_t *into = count == 1 ? data + row * bytes : band;
        const int error = read_fully(fd, into, (count - 1) * stride + bytes, offset + (uint64_t)row * stride);
        if (error) return error;
        for (size_t i = 0; count > 1 && i < count; i++) memcpy(data + (row + i) * bytes, band + i * stride, bytes);
    }
    return 0;
}
