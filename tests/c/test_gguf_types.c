/* Every GGUF type's kernels, against the weights that the gguf package reads in the same blocks.
 *
 * GGUF_ANSWERS names a file from gguf_answers.py. For each type it has a header, any codebook, the
 * blocks of a matrix in GGUF's order, and that matrix as floats. */
#include "check.h"

enum { PANELS = 9, ROWS = PANELS * PT_PANEL, COLS = 512, TOKENS = 7 };

static void *read_bytes(FILE *file, size_t count) {
    void *data = malloc(count + !count);
    CHECK(fread(data, 1, count, file) == count);
    return data;
}

/* The first `cols` columns, following the description in kernels.h. */
static uint8_t *to_panels(pt_type type, bool fields_last, const uint8_t *blocks, size_t cols) {
    const size_t bytes = pt_types[type].bytes, head = type == PT_MXFP4 ? 1 : 2 * pt_types[type].fields;
    uint8_t *panels = malloc(PANELS * pt_panel_bytes(type, cols));
    for (size_t row = 0; row < ROWS; row++) {
        for (size_t b = 0; b < cols / pt_block_cols(type); b++) {
            const uint8_t *from = blocks + (row * COLS / pt_block_cols(type) + b) * bytes;
            uint8_t *to = panels + row / 8 * pt_panel_bytes(type, cols) + b * pt_block_bytes(type);
            for (size_t i = 0; i < bytes; i++) {
                const size_t unit = i >= head ? 4 : pt_min(head, 2), within = (i >= head ? i - head : i) % unit;
                to[8 * (i - within) + row % 8 * unit + within] = from[fields_last ? (i + bytes - head) % bytes : i];
            }
        }
    }
    return panels;
}

static void check_products(const pt_kernels *kernels, pt_type type, const uint8_t *panels, size_t cols,
                           const float *weights) {
    float *x = random_floats(TOKENS * cols), products[TOKENS][ROWS], *outputs[TOKENS];
    double totals[TOKENS][ROWS] = {{0}}, *sums[TOKENS];
    void *inputs[TOKENS];
    for (size_t t = 0; t < TOKENS; t++) {
        kernels->prepare(type, x + t * cols, cols, inputs[t] = malloc(pt_input_bytes(cols)));
        outputs[t] = products[t], sums[t] = totals[t];
    }
    const void *const *prepared = (const void *const *)inputs;
    kernels->product(type, panels, pt_panel_bytes(type, cols), PANELS, cols, prepared, TOKENS, outputs, 0);
    if (cols <= PT_GROUP) kernels->accumulate(type, panels, PANELS, cols, prepared, TOKENS, sums);
    for (size_t t = 0; t < TOKENS; t++) {
        double input[COLS], found[ROWS], expected[ROWS] = {0};
        dequantised(type, x + t * cols, cols, input);
        for (size_t r = 0; r < ROWS; r++) {
            found[r] = products[t][r];
            for (size_t c = 0; c < cols; c++) expected[r] += weights[r * COLS + c] * input[c];
        }
        CHECK(is_close(found, expected, ROWS));
        CHECK(cols > PT_GROUP || is_close(totals[t], expected, ROWS));
        free(inputs[t]);
    }
    free(x);
}

/* A file that streams in place is never checked, so only the sanitizers judge this. */
static void try_all_ones(const pt_kernels *kernels, pt_type type) {
    const size_t stride = pt_panel_bytes(type, PT_GROUP);
    uint8_t *panels = memset(malloc(PANELS * stride), 0xff, PANELS * stride);
    float *x = random_floats(PT_GROUP), out[ROWS];
    void *input = malloc(pt_input_bytes(PT_GROUP));
    kernels->prepare(type, x, PT_GROUP, input);
    kernels->product(type, panels, stride, PANELS, PT_GROUP, (const void *[]){input}, 1, (float *[]){out}, 0);
    free(panels), free(x), free(input);
}

void test_gguf_types(size_t isa) {
    FILE *file = getenv("GGUF_ANSWERS") ? fopen(getenv("GGUF_ANSWERS"), "rb") : NULL;
    CHECK(file);
    size_t types = 0;
    for (struct { uint32_t type, fields_last, codebook_bytes; } header; fread(&header, sizeof header, 1, file); types++) {
        const pt_type type = (pt_type)header.type;
        int8_t *codebook = read_bytes(file, header.codebook_bytes);
        uint8_t *blocks = read_bytes(file, PANELS * pt_panel_bytes(type, COLS));
        float *weights = read_bytes(file, ROWS * COLS * sizeof *weights);
        CHECK(!pt_set_codebook(type, codebook, header.codebook_bytes + 1));
        CHECK(pt_set_codebook(type, codebook, header.codebook_bytes));
        const size_t widths[] = {COLS, PT_GROUP, PT_BLOCK};
        for (size_t i = 0; i < (pt_is_long(type) ? 2 : 3); i++) {
            uint8_t *panels = to_panels(type, header.fields_last, blocks, widths[i]);
            check_products(pt_isa(isa), type, panels, widths[i], weights);
            if (widths[i] == (pt_is_long(type) ? PT_GROUP : PT_BLOCK)) check_same_bits(pt_isa(isa), type, panels, widths[i]);
            free(panels);
        }
        try_all_ones(pt_isa(isa), type);
        free(codebook), free(blocks), free(weights);
    }
    CHECK(types == sizeof pt_types / sizeof *pt_types - 1); /* all but q2 */
    fclose(file);
}
