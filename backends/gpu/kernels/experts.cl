/* Experts in tile records, whose types are GATE_TYPE, UP_TYPE and DOWN_TYPE.
 *
 * A *table* has the address of each of the layer's clusters, or -1 to leave it out. So the router's
 * choices need not leave the device, and a layer can be computed in several passes. `activate_*`
 * gives each pair a row of inputs for down, and `project_*` adds to the pair's output. */

#include "activation.h"
#include "choice.h"
#include "many_tokens.h"
#include "one_token.h"

typedef struct {
    int hidden, expert_neurons, top_k;
    int record_parts, cluster_records, expert_clusters;
    int record_bytes, up_offset, down_offset;
    int lanes; /* of project_few */
} Experts;

/* Up to 64 pairs of one expert: those that `order` lists from `first` on. */
typedef struct {
    int expert, first, count;
} Job;

/* Of the record with these 32 neurons of an expert, or -1. */
FUNCTION Address record_address(Experts e, GLOBAL const Address *table, int expert, uint part) {
    const uint record = e.record_parts == 1 ? part : part / 8, cluster = e.expert_clusters == 1 ? 0 : record / e.cluster_records;
    const Address start = table[expert * e.expert_clusters + cluster];
    return start < 0 ? -1 : start + (Address)(record - cluster * e.cluster_records) * e.record_bytes;
}

FUNCTION int part_in_record(Experts e, int part) { return part & (e.record_parts - 1); }

/* Groups: [expert_neurons / 32, pairs]. The first half of a group takes the gate, and the second up. */
KERNEL activate_few(POOL_PARAMETERS Experts e, GLOBAL const Address *table, GLOBAL const Choice *choices,
                    GLOBAL const uchar *inputs, GLOBAL uchar *activated, RULE_PARAMETERS) {
    GROUP_ARRAY float scratch[4 * GROUP];
    const Choice choice = choices[GROUP_Y];
    const Address address = record_address(e, table, choice.expert, GROUP_X);
    const bool is_there = choice.weight != 0 && address >= 0;
    const int lanes = GROUP / 16, parts = parts_of(e.hidden), token = GROUP_Y / e.top_k;
    const int panel = 4 * part_in_record(e, GROUP_X) + panel_of(lanes) % 4;
    const bool is_up = ITEM >= GROUP / 2;
    GLOBAL const uchar *matrix = LOCATE(address) + (is_up ? e.up_offset : 0), *row = inputs + row_start(token, parts);
    float sums[4] = {0, 0, 0, 0};
    if (is_there && (is_up || rule.gated)) {
        if (is_up || GATE_TYPE == UP_TYPE) add_panel(UP_TYPE, matrix + panel_start(UP_TYPE, panel, parts), row, parts, lanes, sums);
        else add_panel(GATE_TYPE, matrix + panel_start(GATE_TYPE, panel, parts), row, parts, lanes, sums);
    }
    share_sums(sums, scratch);
    GLOBAL uchar *out = activated + row_start(GROUP_Y, e.expert_neurons / PART);
    if (is_there && ITEM < PART) {
        const int own = GROUP_X * PART + ITEM, neuron = choice.expert * e.expert_neurons + own;
        const float gate = row_total(scratch, lanes, ITEM), up = row_total(scratch, lanes, PART + ITEM);
        const float scaled = scaled_activation(RULE, token, neuron, choice.weight, rule.gated ? gate : up);
        FLOATS_OF(out, e.expert_neurons / PART)[own] = down_factor(RULE, neuron, scaled, up);
    }
    BARRIER();
    if (is_there && ITEM == 0) round_inputs(out, e.expert_neurons / PART, GROUP_X);
}

/* Groups: [hidden / (4 * GROUP / lanes), pairs]. outputs: [pairs, hidden] */
KERNEL project_few(POOL_PARAMETERS Experts e, GLOBAL const Address *table, GLOBAL const Choice *choices,
                   GLOBAL const uchar *activated, GLOBAL float *outputs) {
    GROUP_ARRAY float scratch[4 * GROUP];
    const Choice choice = choices[GROUP_Y];
    const int parts = e.expert_neurons / PART, rows = 4 * GROUP / e.lanes, first_row = GROUP_X * rows;
    const int panel = first_row / PANEL + panel_of(e.lanes);
    const size_t offset = e.down_offset + panel_start(DOWN_TYPE, panel, e.record_parts);
    const bool has_output = ITEM < rows && first_row + ITEM < e.hidden;
    GLOBAL float *output = outputs + (size_t)GROUP_Y * e.hidden + first_row + ITEM;
    const float earlier = has_output ? *output : 0; /* read first, so that its wait is hidden */
    float sums[4] = {0, 0, 0, 0};
    if (choice.weight != 0 && panel * PANEL < e.hidden) {
        const int width = span_parts(DOWN_TYPE);
        for (int span = lane_of(e.lanes); span < parts / width; span += e.lanes) {
            const Address address = record_address(e, table, choice.expert, span * width);
            if (address >= 0)
                add_span(DOWN_TYPE, LOCATE(address) + offset, part_in_record(e, span * width) / width,
                         activated + row_start(GROUP_Y, parts), parts, span, sums);
        }
    }
    share_sums(sums, scratch);
    if (has_output) *output = earlier + row_total(scratch, e.lanes, ITEM);
}

#if GROUP == 2 * SIDE
/* Groups: [expert_neurons / 64, jobs] */
KERNEL activate_many(POOL_PARAMETERS Experts e, GLOBAL const Address *table, GLOBAL const Choice *choices,
                     GLOBAL const int *order, GLOBAL const Job *jobs, GLOBAL const uchar *inputs,
                     GLOBAL uchar *activated, RULE_PARAMETERS) {
    GROUP_ARRAY Stage stage;
    const Job job = jobs[GROUP_Y];
    const int parts = parts_of(e.hidden), out_parts = e.expert_neurons / PART, first_part = 2 * GROUP_X;
    const Address first = record_address(e, table, job.expert, first_part);
    const Address second = first_part + 1 < out_parts ? record_address(e, table, job.expert, first_part + 1) : -1;
    const Address address = STAGED_PANEL < 4 ? first : second;
    const int panel = 4 * part_in_record(e, first_part + STAGED_PANEL / 4) + STAGED_PANEL % 4;
    GLOBAL const uchar *rows[2], *gate = 0, *up = 0;
    if (address >= 0) {
        gate = LOCATE(address) + panel_start(GATE_TYPE, panel, parts);
        up = LOCATE(address) + e.up_offset + panel_start(UP_TYPE, panel, parts);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int own = STAGED_TOKEN + 32 * i;
        rows[i] = own < job.count ? inputs + row_start(order[job.first + own] / e.top_k, parts) : 0;
    }
    float gates[SUMS] = {0}, ups[SUMS] = {0};
#pragma unroll 1
    for (int is_up = !rule.gated; is_up < 2; is_up++) { /* one copy of the code, which compiles far sooner */
#pragma unroll
        for (int sum = 0; sum < SUMS; sum++) gates[sum] = ups[sum], ups[sum] = 0;
        add_panels(is_up ? UP_TYPE : GATE_TYPE, &stage, is_up ? up : gate, rows, first < 0 && second < 0 ? 0 : parts, job.count, ups);
    }
    /* NVRTC takes minutes if the next loop is unrolled. It gets copies, so that the sums stay in registers. */
    float products[SUMS][2];
#pragma unroll
    for (int sum = 0; sum < SUMS; sum++) products[sum][0] = rule.gated ? gates[sum] : ups[sum], products[sum][1] = ups[sum];
#pragma unroll 1
    for (int sum = 0; sum < SUMS; sum++) {
        if (token_of_sum(sum) < job.count && (row_of_sum(sum) < PART ? first : second) >= 0) {
            const int pair = order[job.first + token_of_sum(sum)];
            const int own = first_part * PART + row_of_sum(sum), neuron = job.expert * e.expert_neurons + own;
            const float scaled = scaled_activation(RULE, pair / e.top_k, neuron, choices[pair].weight, products[sum][0]);
            FLOATS_OF(activated + row_start(pair, out_parts), out_parts)[own] = down_factor(RULE, neuron, scaled, products[sum][1]);
        }
    }
    BARRIER();
    if (ITEM / 2 < job.count && (ITEM % 2 ? second : first) >= 0)
        round_inputs(activated + row_start(order[job.first + ITEM / 2], out_parts), out_parts, first_part + ITEM % 2);
}

/* Groups: [hidden / 64, jobs] */
KERNEL project_many(POOL_PARAMETERS Experts e, GLOBAL const Address *table, GLOBAL const int *order,
                    GLOBAL const Job *jobs, GLOBAL const uchar *activated, GLOBAL float *outputs) {
    GROUP_ARRAY Stage stage;
    const Job job = jobs[GROUP_Y];
    const int parts = e.expert_neurons / PART, first_row = GROUP_X * SIDE, panel = first_row / PANEL + STAGED_PANEL;
    const size_t offset = e.down_offset + panel_start(DOWN_TYPE, panel, e.record_parts);
    GLOBAL const uchar *rows[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int own = STAGED_TOKEN + 32 * i;
        rows[i] = own < job.count ? activated + row_start(order[job.first + own], parts) : 0;
    }
    float sums[SUMS] = {0};
    for (int first = 0; first < parts; first += step_parts(DOWN_TYPE)) {
        const int part = staged_part(DOWN_TYPE, first);
        const Address address = part < parts ? record_address(e, table, job.expert, part) : -1;
        GLOBAL const uchar *own = address >= 0 && panel * PANEL < e.hidden ? LOCATE(address) + offset : 0;
        add_step(DOWN_TYPE, &stage, address >= 0, own, part_in_record(e, part), rows, parts, part, job.count, sums);
    }
#pragma unroll
    for (int sum = 0; sum < SUMS; sum++)
        if (token_of_sum(sum) < job.count && first_row + row_of_sum(sum) < e.hidden)
            outputs[(size_t)order[job.first + token_of_sum(sum)] * e.hidden + first_row + row_of_sum(sum)] += sums[sum];
}
#endif
