/* Neuron records: one neuron's gate row, its up row, then its column of down as a row. */
#include <math.h>

#include "ffn.h"
#include "os.h"

/* Neurons that one token is still computing. */
typedef struct {
    size_t count;
    const pt_ffn_record *records[PT_ROWS];
    float values[PT_ROWS];
} live;

static void find_rows(const pt_ffn *ffn, const live *neurons, size_t part, const uint8_t **rows) {
    for (size_t i = 0; i < neurons->count; i++)
        rows[i] = neurons->records[i]->data + part * ffn->part_bytes;
}

/* The rows are scattered, so the processor cannot guess them: each step fetches those of the next
 * step, and the last fetches `following`, the first rows of the next item. */
static void compute_token(const pt_ffn *ffn, live *neurons, size_t token,
                          const uint8_t *const *following, double *sums) {
    const pt_ffn_shape *shape = &ffn->shape;
    const pt_kernels *kernels = ffn->kernels;
    const void *input = pt_ffn_input(ffn, token);
    const uint8_t *rows[PT_ROWS], *ahead[PT_ROWS];

    /* Without a mask most neurons may stop at the gate, and their other rows stay unread. */
    const bool most_stop = !ffn->task->mask && (shape->activation == PT_RELU || ffn->task->threshold > 0);
    find_rows(ffn, neurons, 0, rows);
    find_rows(ffn, neurons, 1, ahead);
    kernels->row_dots(shape->type, rows, most_stop ? following : ahead, neurons->count,
                      shape->hidden, input, neurons->values);
    kernels->activate(shape->activation, neurons->values, PT_ROWS);

    size_t kept = 0;
    for (size_t i = 0; i < neurons->count; i++) {
        if (fabsf(neurons->values[i]) <= ffn->task->threshold) continue;
        neurons->records[kept] = neurons->records[i];
        neurons->values[kept++] = neurons->values[i];
    }
    neurons->count = kept;
    if (!kept) return;

    find_rows(ffn, neurons, shape->gated ? 2 : 1, ahead);
    if (shape->gated) {
        float ups[PT_ROWS];
        find_rows(ffn, neurons, 1, rows);
        kernels->row_dots(shape->type, rows, ahead, kept, shape->hidden, input, ups);
        for (size_t i = 0; i < kept; i++) neurons->values[i] *= ups[i];
    }
    for (size_t i = 0; i < kept; i++) {
        const size_t neuron = neurons->records[i]->neuron;
        if (ffn->task->activations)
            ffn->task->activations[token * ffn->neurons + neuron] = neurons->values[i];
        neurons->values[i] *= pt_ffn_scale(ffn, token, neuron);
    }
    kernels->row_sums(shape->type, ahead, following, kept, shape->hidden, neurons->values,
                      sums + token * ffn->sum_stride);
}

void pt_ffn_neurons(void *context, size_t begin, size_t end, size_t worker) {
    const pt_ffn *ffn = context;
    ffn->workers[worker].used = true;
    for (size_t item = begin; item < end; item++) {
        const size_t first = item * PT_ROWS, last = pt_min(first + PT_ROWS, ffn->record_count);
        const uint8_t *following[PT_ROWS];
        for (size_t i = 0; i < PT_ROWS; i++)
            following[i] = ffn->records[pt_min(last + i, pt_min(end * PT_ROWS, ffn->record_count) - 1)].data;

        for (size_t t = 0; t < ffn->tokens; t++) {
            live neurons = {0};
            for (const pt_ffn_record *r = ffn->records + first; r < ffn->records + last; r++)
                if (pt_ffn_kept(ffn, t, r->neuron, 1) && pt_ffn_scale(ffn, t, r->neuron) != 0)
                    neurons.records[neurons.count++] = r;
            if (neurons.count) compute_token(ffn, &neurons, t, following, ffn->workers[worker].sums);
        }
    }
}
