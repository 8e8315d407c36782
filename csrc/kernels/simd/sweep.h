/* The bandwidth probe's loop. */

static uint32_t sum_words(const uint8_t *data, size_t bytes, size_t streams, size_t ahead) {
    const size_t part = bytes / streams;
    vu sums[64 / sizeof(vu)] = {{0}};
    for (size_t at = 0; at < part; at += 128) {
        for (size_t stream = 0; stream < streams; stream++) {
            const uint8_t *line = data + stream * part + at;
            if (ahead) prefetch(line, ahead, 128);
            UNROLL for (size_t i = 0; i < 128 / sizeof(vu); i++)
                sums[i % (64 / sizeof(vu))] += (vu)load_ints(line + i * sizeof(vu));
        }
    }
    uint32_t sum = 0;
    for (size_t i = 0; i < 16; i++) sum += sums[i / LANES][i % LANES];
    return sum;
}
