/* In a file, an expert is two or three matrices, far apart. Each is read some rows at a time into a
 * staging buffer, and interleaved from there into the records. */
#include "io/in_place.h"

#include <errno.h>

#include "io/interleave.h"
#include "kernels/kernels.h"
#include "os.h"

/* Down's rows are dealt out to the tiles so many at a time, while they are in the processor's cache. */
#define DEALT_ROWS 64

/* Rows of one of an expert's matrices. Those past the matrix's end are padding. */
typedef struct {
    const pt_file_matrix *matrix;
    size_t first, count;
} rows;

static bool is_down(const pt_stored_layer *layer, const pt_file_matrix *matrix) {
    return matrix == &layer->matrices[layer->matrix_count - 1];
}

static size_t first_in_expert(const pt_records *records) {
    return records->first_neuron % records->layer->expert_neurons;
}

/* A neuron is a column of down, so any of them needs all of its rows. */
static rows needed_rows(const pt_records *records, const pt_file_matrix *matrix) {
    if (is_down(records->layer, matrix)) return (rows){matrix, 0, pt_round_up(matrix->rows, PT_PANEL)};
    return (rows){matrix, first_in_expert(records), records->neurons};
}

/* Reads are about equal, and whole panels. */
static size_t rows_per_read(const rows *all) {
    const size_t panels = all->count / PT_PANEL, fit = PT_PIECE_BYTES / (PT_PANEL * all->matrix->row_bytes);
    const size_t reads = fit ? (panels + fit - 1) / fit : panels;
    return (panels + reads - 1) / reads * PT_PANEL;
}

static size_t read_count(const rows *all) { return (all->count + rows_per_read(all) - 1) / rows_per_read(all); }

static size_t all_reads(const pt_records *records) {
    size_t reads = 0;
    for (size_t i = 0; i < records->layer->matrix_count; i++) {
        const rows all = needed_rows(records, &records->layer->matrices[i]);
        reads += read_count(&all);
    }
    return reads;
}

static size_t staging_for(const pt_file_matrix *matrix) {
    const size_t most = pt_min(matrix->rows * matrix->row_bytes, PT_PIECE_BYTES), panel = PT_PANEL * matrix->row_bytes;
    return pt_round_up(most > panel ? most : panel, PT_PAGE) + PT_PAGE;
}

static size_t staging_for_all(const pt_stored_layer *layer) {
    size_t bytes = 0;
    for (size_t i = 0; i < layer->matrix_count; i++) bytes += staging_for(&layer->matrices[i]);
    return bytes;
}

/* A small expert is one piece, since waking a thread and the disk for each matrix would cost more
 * than reading it. In a large one, each read is a piece. */
static size_t reads_per_piece(const pt_records *records) {
    const pt_stored_layer *layer = records->layer;
    return staging_for_all(layer) <= PT_PIECE_BYTES && all_reads(records) == layer->matrix_count ? layer->matrix_count : 1;
}

size_t pt_in_place_pieces(const pt_records *records) { return all_reads(records) / reads_per_piece(records); }

/* Down comes first, since it takes the longest to deal out. */
static rows rows_of_read(const pt_records *records, size_t read) {
    for (const pt_file_matrix *matrix = records->layer->matrices + records->layer->matrix_count - 1;; matrix--) {
        const rows all = needed_rows(records, matrix);
        const size_t step = rows_per_read(&all), skipped = read * step;
        if (skipped < all.count) return (rows){matrix, all.first + skipped, pt_min(step, all.count - skipped)};
        read -= read_count(&all);
    }
}

static size_t rows_in_file(const rows *some) {
    return some->first < some->matrix->rows ? pt_min(some->count, some->matrix->rows - some->first) : 0;
}

static uint64_t file_offset(const pt_records *records, const rows *some) {
    const uint64_t expert = records->first_neuron / records->layer->expert_neurons;
    return some->matrix->offset + expert * some->matrix->expert_stride + (uint64_t)some->first * some->matrix->row_bytes;
}

/* The whole pages around the rows. */
static pt_read_request request_for(const pt_records *records, const rows *some, uint8_t *to) {
    const uint64_t offset = file_offset(records, some);
    const size_t bytes = rows_in_file(some) * some->matrix->row_bytes, lead = offset % PT_PAGE;
    const size_t needed = bytes ? lead + bytes : 0;
    return (pt_read_request){some->matrix->fd, to, offset - lead, pt_round_up(needed, PT_PAGE), needed};
}

size_t pt_in_place_piece_bytes(const pt_records *records, size_t piece) {
    const size_t count = reads_per_piece(records);
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        const rows some = rows_of_read(records, piece * count + i);
        bytes += request_for(records, &some, NULL).bytes;
    }
    return bytes;
}

size_t pt_in_place_staging_bytes(const pt_stored_layer *layer) {
    size_t most = pt_min(staging_for_all(layer), PT_PIECE_BYTES);
    for (size_t i = 0; i < layer->matrix_count; i++)
        if (staging_for(&layer->matrices[i]) > most) most = staging_for(&layer->matrices[i]);
    return most;
}

/* Gate or up: each tile takes some of the rows. */
static bool deal_rows(const pt_records *records, const rows *some, pt_rows read, uint8_t *out) {
    const pt_stored_layer *layer = records->layer;
    const pt_block_form *form = &some->matrix->form;
    const size_t blocks = (read.bytes + form->bytes - 1) / form->bytes, first = some->first - first_in_expert(records);
    bool finite = true;
    for (size_t done = 0, count; done < some->count; done += count) {
        const size_t tile = (first + done) / layer->record_neurons, row = (first + done) % layer->record_neurons;
        const pt_rows from = pt_rows_from(&read, done, 0);
        count = pt_min(layer->record_neurons - row, some->count - done);
        finite &= pt_interleave_start(form, &from, count / PT_PANEL, blocks, pt_row_address(&read, done + PT_PANEL),
                                      out + tile * layer->record_bytes + row * blocks * form->bytes);
    }
    return finite;
}

/* Down: each tile takes some of the columns. */
static bool deal_columns(const pt_records *records, const rows *some, pt_rows read, uint8_t *out) {
    const pt_stored_layer *layer = records->layer;
    const pt_block_form *form = &some->matrix->form;
    const size_t blocks = layer->record_neurons / form->cols, width = blocks * form->bytes;
    const size_t first_tile = first_in_expert(records) / layer->record_neurons;
    const size_t tiles = records->neurons / layer->record_neurons;
    bool finite = true;
    for (size_t done = 0; done < some->count; done += DEALT_ROWS) {
        const size_t panels = pt_min(DEALT_ROWS, some->count - done) / PT_PANEL;
        for (size_t tile = 0; tile < tiles; tile++) {
            const pt_rows from = pt_rows_from(&read, done, (first_tile + tile) * width);
            const uintptr_t upcoming = pt_row_address(&read, done + DEALT_ROWS) + tile * DEALT_ROWS * width;
            finite &= pt_interleave_start(form, &from, panels, blocks, upcoming,
                                          out + tile * layer->record_bytes + (some->first + done) * width);
        }
    }
    return finite;
}

int pt_in_place_read_piece(const pt_records *records, size_t piece, pt_read_queue queue, uint8_t *staging,
                           uint8_t *out) {
    const size_t count = reads_per_piece(records);
    rows wanted[PT_QUEUE_DEPTH];
    pt_read_request requests[PT_QUEUE_DEPTH] = {{0}};
    for (size_t i = 0; i < count; staging += requests[i++].bytes) {
        wanted[i] = rows_of_read(records, piece * count + i);
        requests[i] = request_for(records, &wanted[i], staging);
    }
    int error = pt_read_queue_run(queue, requests, count);
    for (size_t i = 0; i < count; i++) {
        const pt_file_matrix *matrix = wanted[i].matrix;
        if (!matrix->direct && requests[i].bytes) pt_os_drop_pages(matrix->fd, requests[i].offset, requests[i].bytes);
        if (error) continue;
        const uint8_t *first = requests[i].to + file_offset(records, &wanted[i]) % PT_PAGE;
        const pt_rows read = {first, matrix->row_bytes, rows_in_file(&wanted[i]), matrix->row_bytes};
        uint8_t *part = out + matrix->record_offset;
        if (!(is_down(records->layer, matrix) ? deal_columns : deal_rows)(records, &wanted[i], read, part)) error = EDOM;
    }
    pt_interleave_finish();
    return error;
}

int pt_in_place_read(const pt_stored_layer *layer, size_t first_neuron, size_t neurons, uint8_t *staging,
                     uint8_t *out) {
    const pt_records records = {layer, (uint32_t)first_neuron, (uint32_t)neurons};
    int error = 0;
    for (size_t piece = 0; piece < pt_in_place_pieces(&records) && !error; piece++)
        error = pt_in_place_read_piece(&records, piece, 0, staging, out);
    return error;
}
