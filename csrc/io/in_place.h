/* Makes tile records from a model's own files. A cluster is read in pieces, which any threads may share. */
#ifndef PT_IN_PLACE_H
#define PT_IN_PLACE_H

#include "io/read_queue.h"
#include "pinfer.h"

/* Whole records of one expert. */
typedef struct {
    const pt_stored_layer *layer;
    uint32_t first_neuron, neurons; /* counted through the layer */
} pt_records;

size_t pt_in_place_pieces(const pt_records *records);
/* The pages that a piece reads. */
size_t pt_in_place_piece_bytes(const pt_records *records, size_t piece);
/* Fills that piece's part of `out`. Returns 0 or an errno, as pt_in_place_read does. */
int pt_in_place_read_piece(const pt_records *records, size_t piece, pt_read_queue queue, uint8_t *staging,
                           uint8_t *out);

#endif
