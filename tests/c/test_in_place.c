/* Records that are made from a file's rows, against the description of a panel in kernels.h. */
#include "check.h"

enum { EXPERTS = 3, LEAD = 96 };

/* Where a panel's block has byte `at` of a row's block. */
static size_t place_in_block(const pt_block_form *form, size_t row, size_t at) {
    if (form->halves_last) at = (at + form->half_bytes) % form->bytes;
    const size_t lead = form->single_bytes + form->half_bytes;
    const size_t unit = at < form->single_bytes ? 1 : at < lead ? 2 : 4;
    const size_t within = (at - (unit == 4 ? lead : unit == 2 ? form->single_bytes : 0)) % unit;
    return PT_PANEL * (at - within) + row * unit + within;
}

/* Scatters one expert's matrix into its tiles, a byte at a time. */
static void expect(const pt_stored_layer *layer, size_t part, const uint8_t *rows, uint8_t *records) {
    const pt_file_matrix *m = &layer->matrices[part];
    const size_t size = m->form.bytes, tile = layer->record_neurons;
    const size_t across = part == 2 ? tile / m->form.cols : (m->row_bytes + size - 1) / size;
    for (size_t row = 0; row < m->rows; row++) {
        for (size_t at = 0; at < m->row_bytes; at++) {
            const size_t block = at / size, record = part == 2 ? block / across : row / tile;
            const size_t panel = (part == 2 ? row : row % tile) / PT_PANEL;
            records[record * layer->record_bytes + m->record_offset + (panel * across + block % across) * PT_PANEL * size +
                    place_in_block(&m->form, row % PT_PANEL, at % size)] = rows[row * m->row_bytes + at];
        }
    }
}

static void check_form(pt_block_form form, size_t hidden, size_t neurons) {
    const size_t tile = form.cols, padded = pt_round_up(neurons, tile);
    const size_t inward = tile * pt_round_up(hidden, form.cols) / form.cols * form.bytes;
    pt_stored_layer layer = {.experts = EXPERTS, .expert_neurons = padded, .record_neurons = tile, .matrix_count = 3,
                             .record_bytes = 2 * inward + pt_round_up(hidden, PT_PANEL) * form.bytes};
    FILE *file = tmpfile();
    size_t bytes = LEAD;
    for (size_t part = 0; part < 3; part++) {
        const size_t rows = part == 2 ? hidden : neurons, row_bytes = (part == 2 ? neurons : hidden) * form.bytes / form.cols;
        layer.matrices[part] = (pt_file_matrix){fileno(file), true, bytes, rows * row_bytes, rows, row_bytes, form, part * inward};
        bytes += EXPERTS * rows * row_bytes; /* the file ends inside a page */
    }
    const size_t staging = pt_in_place_staging_bytes(&layer);
    uint8_t *content = malloc(bytes);
    for (size_t i = 0; i < bytes; i++) content[i] = (uint8_t)(random_below(256) & ~4u); /* so that halves are finite */
    CHECK(fwrite(content, 1, bytes, file) == bytes && !fflush(file));

    const size_t expert_bytes = padded / tile * layer.record_bytes;
    const int64_t cold[EXPERTS] = {-1, -1, -1};
    pt_cluster batch[EXPERTS];
    const pt_residency_config config = {
        .layer_count = 1, .layers = &layer, .cluster_neurons = padded, .pinned_offsets = cold, .pinned_buffers = cold,
        .slots = malloc(2 * expert_bytes), .slot_count = 2, .slot_bytes = expert_bytes, .fd = fileno(file),
        .settings = {.window = 1, .io_depth = 3}, .staging = malloc(3 * staging), .staging_bytes = staging, .batch = batch};
    pt_residency *r = pt_residency_create(&config);
    for (int32_t expert = 0; expert < EXPERTS; expert++) {
        uint8_t *expected = calloc(expert_bytes, 1), *last = malloc(layer.record_bytes);
        for (size_t part = 0; part < 3; part++) {
            const pt_file_matrix *m = &layer.matrices[part];
            expect(&layer, part, content + m->offset + (size_t)expert * m->expert_stride, expected);
        }
        pt_residency_request(r, 0, &(pt_units){&expert, 1, padded});
        CHECK(pt_residency_next(r) == 1 && !memcmp(config.slots + batch->offset, expected, expert_bytes));
        CHECK(!pt_in_place_read(&layer, (size_t)(expert + 1) * padded - tile, tile, config.staging, last));
        CHECK(!memcmp(last, expected + expert_bytes - layer.record_bytes, layer.record_bytes));
        free(expected), free(last);
    }
    pt_residency_destroy(r);
    free(config.slots), free(config.staging), free(content), fclose(file);
}

void test_in_place(size_t isa) {
    if (isa) return; /* it has no code for an instruction set */
    check_form((pt_block_form){32, 64, 0, 64, false, 0x7c00, 2}, 75, 150); /* f16, with padding everywhere */
    check_form((pt_block_form){32, 64, 0, 64, false, 0x7c00, 2}, 1030, 530); /* in several pieces */
    check_form((pt_block_form){32, 18, 0, 2, false, 0x7c00, 2}, 672, 96);
    check_form((pt_block_form){32, 17, 1, 0, false, 0x7c00, 2}, 96, 160);
    check_form((pt_block_form){256, 210, 0, 2, true, 0x7c00, 2}, 512, 256);
    check_form((pt_block_form){256, 84, 0, 4, true, 0x7c00, 2}, 256, 512);
}
