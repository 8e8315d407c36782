/* Neuron records: one neuron's gate row, its up row, then its column of down as a row.
 *
 * A run of neurons goes through one part at a time, and fewer are left after each. The rows are
 * scattered, so the processor cannot guess them: each group of rows fetches later ones. */
#include <math.h>

#include "ffn/ffn.h"
#include "os.h"

#define LONGEST_RUN 64

/* Neurons that one token is still computing. */
typedef struct {
    size_t count, part; /* the part that they need next */
    size_t fetched;     /* how many have had that part requested */
    const pt_ffn_record *records[LONGEST_RUN];
    float values[LONGEST_RUN], scales[LONGEST_RUN];
} live;

/* It depends on the batch alone, so the sums do not depend on the threads. Several tokens share a
 * run, so then it is short enough to stay in the processor's cache. */
static size_t run_length(const pt_ffn *ffn) {
    const size_t share = pt_round_up(ffn->record_count / 16 + 1, PT_ROWS);
    return pt_min(share, ffn->tokens > 1 ? 2 * PT_ROWS : LONGEST_RUN);
}

size_t pt_ffn_neuron_items(const pt_ffn *ffn) {
    return (ffn->record_count + run_length(ffn) - 1) / run_length(ffn);
}

static const uint8_t *row_of(const pt_ffn *ffn, const live *neurons, size_t index) {
    return neurons->records[index]->data + neurons->part * ffn->part_bytes;
}

/* An f16 row is often whole pages long, so the rows of a group share one set of the cache. */
static size_t group_rows(const pt_ffn *ffn) { return ffn->shape.type == PT_F16 ? PT_ROWS / 2 : PT_ROWS; }

/* Rows that are computed together, and `lists` times as many to fetch meanwhile. */
typedef struct {
    size_t count;
    const uint8_t *rows[PT_ROWS], *ahead[2 * PT_ROWS];
} group;

/* Fetching goes on through `now`, and then through `next`. */
static void find_group(const pt_ffn *ffn, live *now, size_t first, live *next, size_t lists, group *g) {
    g->count = pt_min(group_rows(ffn), now->count - first);
    if (now->fetched < first + g->count) now->fetched = first + g->count;
    for (size_t i = 0; i < g->count; i++) {
        g->rows[i] = row_of(ffn, now, first + i);
        for (size_t list = 0; list < lists; list++) {
            live *from = now->fetched < now->count ? now : next;
            const bool more = from->fetched < from->count;
            g->ahead[list * PT_ROWS + i] = more ? row_of(ffn, from, from->fetched++) : g->rows[i];
        }
    }
}

/* Multiplies by the gate or by up, and moves the neurons that still matter from `now` to `next`. */
static void project(const pt_ffn *ffn, size_t token, live *now, live *next) {
    const pt_task *task = ffn->task;
    const bool is_gate = now->part == 0, is_last = !is_gate || !ffn->shape.gated;
    const float *biases = is_gate ? task->biases : task->up_biases;
    next->count = next->fetched = 0;
    next->part = now->part + 1;
    for (size_t first = 0; first < now->count; first += group_rows(ffn)) {
        group g;
        find_group(ffn, now, first, next, 1, &g);
        const size_t count = g.count;
        float dots[PT_ROWS] = {0};
        ffn->kernels->row_dots(ffn->shape.type, g.rows, g.ahead, count, ffn->shape.hidden, pt_ffn_input(ffn, token), dots);
        for (size_t i = 0; biases && i < count; i++) dots[i] += biases[now->records[first + i]->neuron];
        if (is_gate) pt_activate_gate(ffn->kernels, ffn->shape.activation, dots, PT_ROWS);
        else pt_activate_up(ffn->kernels, ffn->shape.activation, dots, PT_ROWS);

        for (size_t i = 0; i < count; i++) {
            const pt_ffn_record *record = now->records[first + i];
            const float value = is_gate ? dots[i] : dots[i] * now->values[first + i];
            const float scale = now->scales[first + i], size = fabsf(value * scale);
            bool kept = !(fabsf(value) <= (is_gate ? task->threshold : 0)); /* a NaN is kept, to be seen */
            if (task->floors && is_gate) kept &= size > task->floors[record->neuron];
            if (task->floors && is_last) kept &= size > task->floors[ffn->neurons + record->neuron];
            next->records[next->count] = record;
            next->values[next->count] = value;
            next->scales[next->count] = scale;
            next->count += kept; /* without a branch, which would be a coin toss */
        }
    }
}

static void add_downs(const pt_ffn *ffn, size_t token, live *now, live *next, double *sums) {
    for (size_t i = 0; i < now->count; i++) {
        if (ffn->task->activations)
            ffn->task->activations[token * ffn->neurons + now->records[i]->neuron] = now->values[i];
        now->values[i] *= now->scales[i];
    }
    for (size_t first = 0; first < now->count; first += group_rows(ffn)) {
        group g;
        find_group(ffn, now, first, next, 2, &g); /* sums take longer, so they fetch more */
        ffn->kernels->row_sums(ffn->shape.type, g.rows, g.ahead, g.count, ffn->shape.hidden, now->values + first, sums);
    }
}

static void list_run(const pt_ffn *ffn, size_t item, size_t token, live *run) {
    const size_t length = run_length(ffn), last = pt_min((item + 1) * length, ffn->record_count);
    run->count = run->fetched = run->part = 0;
    for (const pt_ffn_record *r = ffn->records + item * length; r < ffn->records + last; r++) {
        run->records[run->count] = r;
        run->scales[run->count] = pt_ffn_scale(ffn, token, r->neuron);
        run->count += run->scales[run->count] != 0 && pt_ffn_kept(ffn, token, r->neuron, 1);
    }
}

void pt_ffn_neurons(void *context, size_t begin, size_t end, size_t worker) {
    const pt_ffn *ffn = context;
    ffn->workers[worker].used = true;
    live gates, ups, downs;
    list_run(ffn, begin, 0, &gates);
    for (size_t step = begin * ffn->tokens; step < end * ffn->tokens; step++) {
        const size_t token = step % ffn->tokens;
        project(ffn, token, &gates, ffn->shape.gated ? &ups : &downs);
        if (ffn->shape.gated) project(ffn, token, &ups, &downs);
        gates.count = 0;
        if (step + 1 < end * ffn->tokens) list_run(ffn, (step + 1) / ffn->tokens, (step + 1) % ffn->tokens, &gates);
        add_downs(ffn, token, &downs, &gates, ffn->workers[worker].sums + token * ffn->sum_stride);
    }
}
