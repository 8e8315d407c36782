/* Cluster compute: lists a batch's records, shares them among threads, and adds up their sums. */
#include "ffn/ffn.h"

#include <string.h>

#include "os.h"
#include "timeline.h"

static size_t record_bytes(const pt_ffn *ffn) {
    const pt_ffn_shape *shape = &ffn->shape;
    const size_t down = shape->record == PT_TILE
                            ? pt_round_up(shape->hidden, PT_PANEL) / PT_PANEL *
                                  pt_panel_bytes(shape->down_type, shape->record_neurons)
                            : ffn->part_bytes;
    return ffn->gate_bytes + ffn->part_bytes + down;
}

static size_t inward_bytes(const pt_ffn_shape *shape, pt_type type) {
    return shape->record == PT_TILE ? shape->record_neurons / PT_PANEL * pt_panel_bytes(type, shape->hidden)
                                    : pt_row_bytes(type, shape->hidden);
}

static size_t input_bytes(const pt_ffn_shape *shape) {
    if (shape->record == PT_NEURON || pt_is_float(shape->type) || pt_is_float(shape->gate_type))
        return pt_input_bytes(shape->hidden);
    return pt_round_up(pt_prepared_bytes(shape->type, pt_round_up(shape->hidden, PT_BLOCK)), 64) | 64; /* staggered */
}

static bool in_waves(const pt_ffn_shape *shape, size_t tokens) {
    return shape->record == PT_TILE && tokens > PT_FFN_FEW_TOKENS;
}

static pt_ffn *lay_out(pt_arena *arena, const pt_ffn_shape *shape, size_t max_tokens,
                       size_t threads) {
    pt_ffn *placed = pt_take(arena, sizeof *placed);
    pt_ffn ffn = {.shape = *shape, .neurons = shape->experts * shape->expert_neurons};
    ffn.gate_bytes = shape->gated ? inward_bytes(shape, shape->gate_type) : 0;
    ffn.part_bytes = inward_bytes(shape, shape->type);
    ffn.sum_stride = pt_row_cols(shape->type, shape->hidden) + 8; /* 8 staggers the cache sets */
    ffn.input_bytes = input_bytes(shape);
    ffn.inputs = ffn.gate_inputs = pt_take(arena, max_tokens * ffn.input_bytes);
    if (shape->gate_type != shape->type) ffn.gate_inputs = pt_take(arena, max_tokens * ffn.input_bytes);
    ffn.records = pt_take(arena, ffn.neurons / shape->record_neurons * sizeof *ffn.records);
    ffn.workers = pt_take(arena, threads * sizeof *ffn.workers);
    const size_t summed = in_waves(shape, max_tokens) ? PT_FFN_FEW_TOKENS : max_tokens;
    for (size_t i = 0; i < threads; i++) {
        double *sums = pt_take(arena, summed * ffn.sum_stride * sizeof *sums);
        uint8_t *factors = pt_take(arena, shape->record == PT_TILE ? summed * pt_ffn_factor_bytes(shape) : 0);
        if (placed) ffn.workers[i] = (pt_ffn_worker){.sums = sums, .factors = factors};
    }
    if (in_waves(shape, max_tokens)) pt_ffn_lay_out_wave(arena, &ffn, max_tokens);
    ffn.mapped_bytes = arena->used;
    if (placed) *placed = ffn;
    return placed;
}

size_t pt_ffn_bytes(const pt_ffn_shape *shape, size_t max_tokens, size_t threads) {
    pt_arena arena = {0};
    lay_out(&arena, shape, max_tokens, threads);
    return arena.used;
}

pt_ffn *pt_ffn_create(pt_cpu *cpu, const pt_ffn_shape *shape, size_t max_tokens) {
    pt_arena arena = {.base = pt_os_map(pt_ffn_bytes(shape, max_tokens, pt_cpu_threads(cpu)))};
    if (!arena.base) return NULL;
    pt_ffn *ffn = lay_out(&arena, shape, max_tokens, pt_cpu_threads(cpu));
    ffn->cpu = cpu;
    ffn->kernels = pt_cpu_kernels(cpu);
    return ffn;
}

void pt_ffn_destroy(pt_ffn *ffn) {
    if (ffn) pt_os_unmap(ffn, ffn->mapped_bytes);
}

static void prepare_inputs(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_ffn *ffn = context;
    const pt_ffn_shape *shape = &ffn->shape;
    for (size_t t = begin; t < end; t++) {
        const float *x = ffn->task->inputs + t * shape->hidden;
        (shape->record == PT_TILE ? ffn->kernels->prepare : ffn->kernels->prepare_row)(
            shape->type, x, shape->hidden, (void *)pt_ffn_input(ffn, t));
        if (shape->gate_type != shape->type)
            ffn->kernels->prepare(shape->gate_type, x, shape->hidden, (void *)pt_ffn_gate_input(ffn, t));
    }
}

static bool is_sound(const pt_ffn *ffn, const pt_task *task, const pt_cluster *cluster) {
    /* As unsigned numbers, negative ones are too large. */
    const size_t buffer = (size_t)cluster->buffer, offset = (size_t)cluster->offset;
    const size_t first = (size_t)cluster->first_neuron, count = (size_t)cluster->neurons;
    const size_t step = ffn->shape.record_neurons, width = ffn->shape.expert_neurons;
    return buffer < task->buffer_count && first < ffn->neurons && count <= width - first % width &&
           first % step == 0 && count % step == 0 && offset <= task->buffers[buffer].bytes &&
           count / step * record_bytes(ffn) <= task->buffers[buffer].bytes - offset;
}

static void list_records(pt_ffn *ffn, const pt_cluster *cluster) {
    const size_t step = ffn->shape.record_neurons, bytes = record_bytes(ffn);
    const uint8_t *data = ffn->task->buffers[cluster->buffer].data + cluster->offset;
    const size_t end = (size_t)(cluster->first_neuron + cluster->neurons);
    for (size_t neuron = (size_t)cluster->first_neuron; neuron < end; neuron += step, data += bytes) {
        size_t t = 0;
        while (t < ffn->tokens && !pt_ffn_kept(ffn, t, neuron, step)) t++;
        if (t < ffn->tokens) ffn->records[ffn->record_count++] = (pt_ffn_record){data, neuron};
    }
}

pt_status pt_ffn_compute(pt_ffn *ffn, const pt_task *task, size_t tokens,
                         const pt_cluster *clusters, size_t count) {
    const uint64_t begin = pt_span_begin();
    size_t neurons = 0;
    for (size_t i = 0; i < count; i++) {
        if (!is_sound(ffn, task, &clusters[i])) return PT_BAD_CLUSTER;
        neurons += (size_t)clusters[i].neurons;
    }
    if (neurons > ffn->neurons) return PT_BAD_CLUSTER;

    if (!ffn->task) {
        ffn->task = task;
        ffn->tokens = tokens;
        pt_parallel(ffn->cpu, tokens, prepare_inputs, ffn);
    }
    ffn->record_count = 0;
    for (size_t i = 0; i < count; i++) list_records(ffn, &clusters[i]);
    if (in_waves(&ffn->shape, tokens)) pt_ffn_waves(ffn);
    else if (ffn->shape.record == PT_TILE) pt_parallel(ffn->cpu, ffn->record_count, pt_ffn_tiles, ffn);
    else pt_parallel(ffn->cpu, pt_ffn_neuron_items(ffn), pt_ffn_neurons, ffn);
    pt_span_end(begin, PT_SPAN_CLUSTERS, 0, count);
    return PT_OK;
}

static void collect_tokens(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_ffn *ffn = context;
    const size_t hidden = ffn->shape.hidden;
    const bool grouped = ffn->shape.record == PT_NEURON && ffn->shape.type != PT_F16;
    for (size_t i = 0; i < pt_cpu_threads(ffn->cpu); i++) {
        for (size_t t = begin; t < end && ffn->workers[i].used; t++) {
            double *sums = ffn->workers[i].sums + t * ffn->sum_stride;
            double *outputs = ffn->task->outputs + t * hidden;
            if (grouped)
                for (size_t c = 0; c < hidden; c++)
                    outputs[c] += sums[c - c % PT_GROUP + c % PT_BLOCK * 8 + c % PT_GROUP / PT_BLOCK];
            else
                for (size_t c = 0; c < hidden; c++) outputs[c] += sums[c];
            memset(sums, 0, ffn->sum_stride * sizeof *sums);
        }
    }
}

void pt_ffn_collect(pt_ffn *ffn) {
    if (!ffn->task) return;
    const uint64_t begin = pt_span_begin();
    pt_parallel(ffn->cpu, ffn->tokens, collect_tokens, ffn);
    for (size_t i = 0; i < pt_cpu_threads(ffn->cpu); i++) ffn->workers[i].used = false;
    ffn->task = NULL;
    pt_span_end(begin, PT_SPAN_CLUSTERS, 0, 0);
}

pt_status pt_ffn_drain(pt_ffn *ffn, const pt_task *task, size_t tokens, pt_residency *residency,
                       const pt_cluster *batch) {
    pt_status status = PT_OK;
    for (int64_t count; status == PT_OK && (count = pt_residency_next(residency));) {
        if (count > 0) status = pt_ffn_compute(ffn, task, tokens, batch, (size_t)count);
        else if (count == PT_SLOTS_FULL) pt_residency_release(residency);
        else status = (pt_status)count;
    }
    pt_residency_release(residency);
    pt_ffn_collect(ffn);
    return status;
}
