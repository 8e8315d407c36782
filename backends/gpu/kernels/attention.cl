/* Attention for tokens that continue one sequence, with heads of DIM values.
 *
 * The KV cache is f16, in blocks of 32 slots. For each KV head, a block has the keys as
 * [DIM / 8][32][8], since items take a key each, and then the values as [32][DIM], since items take a
 * dimension each. Position p is in slot p % slots.
 *
 * The positions are cut into up to `splits` runs, so that even one token fills the device. Each run
 * has a softmax of its own, and `merge` joins them. Positions come from memory, and not from an
 * argument, so that one graph serves every token. */

#include "activation.h"
#include "inputs.h"

#define UNSEEN (-1e30f)
#define PARTIAL (DIM + 2) /* the gathered values, the highest score, and the total weight */
#define PAIRS (DIM / 2)

enum { NO_NORM, HEAD_NORM, WHOLE_NORM };

typedef struct {
    int heads, kv_heads, window, slots, splits;
    int first_row, tokens;
    int stride, key_offset, value_offset, gate_offset; /* in a token's products. The last is -1 for no gate */
} Attention;

typedef struct {
    int pairs, qk_norm, value_norm, original_context;
    float rotary_scale, scale, query_growth, norm_eps;
} Heads;

FUNCTION size_t block_start(Attention a, uint slot, int kv_head) { return (size_t)(slot / 32 * a.kv_heads + kv_head) * 64 * DIM; }

FUNCTION size_t key_index(Attention a, uint slot, int kv_head, int dim) {
    return block_start(a, slot, kv_head) + dim / 8 * 256 + slot % 32 * 8 + dim % 8;
}

FUNCTION size_t value_index(Attention a, uint slot, int kv_head, int dim) {
    return block_start(a, slot, kv_head) + (32 + slot % 32) * DIM + dim;
}

FUNCTION int first_seen(Attention a, int position) { return max(position + 1 - a.window, 0); }

FUNCTION int run_length(Attention a, int position) {
    const int seen = position + a.tokens - first_seen(a, position);
    return ((seen + a.splits - 1) / a.splits + KEYS - 1) / KEYS * KEYS;
}

/* Norms and RoPE. Groups: [heads + 2 * kv_heads, tokens]. queries: [tokens, heads, DIM] */
KERNEL prepare(Attention a, Heads h, GLOBAL const int *positions, GLOBAL const float *products,
               GLOBAL const float *query_norm, GLOBAL const float *key_norm, GLOBAL const float *frequencies,
               GLOBAL float *queries, GLOBAL ushort *cache) {
    GROUP_ARRAY float scratch[GROUP], values[DIM];
    const bool is_query = GROUP_X < a.heads, is_value = GROUP_X >= a.heads + a.kv_heads;
    const int head = is_query ? GROUP_X : (GROUP_X - a.heads) % a.kv_heads, position = positions[a.first_row + GROUP_Y];
    const int norm = is_value ? (h.value_norm ? HEAD_NORM : NO_NORM) : h.qk_norm;
    GLOBAL const float *weights = is_query ? query_norm : is_value ? 0 : key_norm;
    products += (size_t)(a.first_row + GROUP_Y) * a.stride + (is_query ? 0 : is_value ? a.value_offset : a.key_offset);

    const int first = norm == WHOLE_NORM ? 0 : head * DIM;
    const int count = norm == WHOLE_NORM ? (is_query ? a.heads : a.kv_heads) * DIM : DIM;
    float squares = 0;
    for (int i = first + ITEM; i < first + count; i += GROUP) {
        const float value = products[i];
        squares += value * value;
        if (i / DIM == head) values[i % DIM] = weights ? value * weights[i - first] : value;
    }
    squares = group_sum(squares, scratch);
    float factor = norm == NO_NORM ? 1 : 1 / sqrt(squares / count + h.norm_eps);
    if (is_query) factor *= h.scale;
    if (is_query && h.query_growth != 0) factor *= 1 + h.query_growth * log1p((float)(position / h.original_context));

    for (int dim = ITEM; dim < DIM; dim += GROUP) {
        float value = values[dim];
        if (!is_value && dim < 2 * h.pairs) {
            const float angle = position * frequencies[dim < h.pairs ? dim : dim - h.pairs];
            const float other = dim < h.pairs ? -values[dim + h.pairs] : values[dim - h.pairs];
            value = (value * cos(angle) + other * sin(angle)) * h.rotary_scale;
        }
        const int slot = position % a.slots;
        if (is_query) queries[(GROUP_Y * a.heads + head) * DIM + dim] = value * factor;
        else store_half(cache + (is_value ? value_index(a, slot, head, dim) : key_index(a, slot, head, dim)), value * factor);
    }
}

/* A group takes QUERIES queries of one KV head, and KEYS positions at a time. An item first scores one
 * key for SCORED queries, and then gathers two dimensions for GATHERED queries. */
#define SCORED (QUERIES * KEYS / GROUP)
#define SCORES_STRIDE (QUERIES + 4)
/* So many loads start before the first is used. One at a time, each would wait for memory in turn. */
#define KEY_LOADS (DIM % 64 == 0 && SCORED == 1 ? 8 : DIM % 32 == 0 ? 4 : 1)
#define VALUE_LOADS (GATHERED > 2 ? 8 : 16)
#define RUN_LOADS 8

FUNCTION void score_key(LOCAL const float *queries, GLOBAL const ushort *key, float *scores) {
    for (int first = 0; first < DIM; first += 8 * KEY_LOADS) {
        uint4 loaded[KEY_LOADS];
#pragma unroll
        for (int load = 0; load < KEY_LOADS; load++) loaded[load] = *(GLOBAL const uint4 *)(key + 32 * (first + 8 * load));
#pragma unroll
        for (int four = 0; four < 2 * KEY_LOADS; four++) {
            const uint4 bits = loaded[four / 2];
            const uint low = four % 2 ? bits.z : bits.x, high = four % 2 ? bits.w : bits.y;
            const float x = from_half((ushort)low), y = from_half((ushort)(low >> 16));
            const float z = from_half((ushort)high), w = from_half((ushort)(high >> 16));
#pragma unroll
            for (int i = 0; i < SCORED; i++) {
                const float4 query = *(LOCAL const float4 *)(queries + i * DIM + first + 4 * four);
                scores[i] = fma(query.x, x, fma(query.y, y, fma(query.z, z, fma(query.w, w, scores[i]))));
            }
        }
    }
}

/* Groups: [splits, kv_heads, tokens * (heads / kv_heads) / QUERIES]. partials: [tokens, heads, splits, PARTIAL] */
KERNEL attend(Attention a, GLOBAL const int *positions, GLOBAL const float *all_queries, GLOBAL const ushort *cache,
              GLOBAL float *partials) {
    GROUP_ARRAY float queries[QUERIES * DIM], scores[KEYS * SCORES_STRIDE];
    GROUP_ARRAY float highest[QUERIES], totals[QUERIES], kept[QUERIES];
    GROUP_ARRAY int heads[QUERIES], own_positions[QUERIES]; /* a head counts through the tokens */
    const int sharing = a.heads / a.kv_heads, first_query = GROUP_Z * QUERIES, position = positions[a.first_row];
    const int query_count = min(QUERIES, a.tokens * sharing - first_query), length = run_length(a, position);
    const int run_start = first_seen(a, position) + GROUP_X * length;
    const bool has_run = run_start < position + a.tokens;
    const int start = max(run_start, first_seen(a, position + first_query / sharing));
    const int end = min(run_start + length, position + (first_query + query_count - 1) / sharing + 1);

    if (ITEM < QUERIES) {
        const int query = first_query + min(ITEM, query_count - 1);
        heads[ITEM] = query / sharing * a.heads + GROUP_Y * sharing + query % sharing;
        own_positions[ITEM] = position + query / sharing, highest[ITEM] = UNSEEN, totals[ITEM] = 0;
    }
    BARRIER();
    for (int i = ITEM; has_run && i < QUERIES * DIM; i += GROUP) queries[i] = all_queries[heads[i / DIM] * DIM + i % DIM];
    const int key = ITEM % KEYS, first_scored = ITEM / KEYS * SCORED, pair = ITEM % PAIRS, first_gathered = ITEM / PAIRS * GATHERED;
    float gathered[2 * GATHERED] = {0};

    for (int first = start; first < end; first += KEYS) {
        BARRIER();
        float own[SCORED] = {0};
        if (first + key < end) score_key(queries + first_scored * DIM, cache + key_index(a, (first + key) % a.slots, GROUP_Y, 0), own);
#pragma unroll
        for (int i = 0; i < SCORED; i++) {
            const int age = own_positions[first_scored + i] - first - key;
            if (first + key >= end || age < 0 || age >= a.window) own[i] = UNSEEN;
            scores[key * SCORES_STRIDE + first_scored + i] = own[i];
        }
        BARRIER();
        if (ITEM < QUERIES) {
            float top = highest[ITEM];
            for (int i = 0; i < KEYS; i++) top = fmax(top, scores[i * SCORES_STRIDE + ITEM]);
            kept[ITEM] = exp(highest[ITEM] - top), highest[ITEM] = top;
        }
        BARRIER();
#pragma unroll
        for (int i = 0; i < SCORED; i++)
            scores[key * SCORES_STRIDE + first_scored + i] = own[i] == UNSEEN ? 0 : exp(own[i] - highest[first_scored + i]);
        BARRIER();
        if (ITEM < QUERIES) {
            float total = totals[ITEM] * kept[ITEM];
            for (int i = 0; i < KEYS; i++) total += scores[i * SCORES_STRIDE + ITEM];
            totals[ITEM] = total;
        }
        if (first_gathered < QUERIES) {
#pragma unroll
            for (int i = 0; i < 2 * GATHERED; i++) gathered[i] *= kept[first_gathered + i / 2];
            const int first_slot = first % a.slots, count = min(KEYS, end - first);
            for (int some = 0; some < count; some += VALUE_LOADS) {
                uint loaded[VALUE_LOADS];
#pragma unroll
                for (int load = 0; load < VALUE_LOADS; load++) { /* past the end, the last again, with a weight of 0 */
                    const int slot = first_slot + min(some + load, count - 1);
                    loaded[load] = *(GLOBAL const uint *)(cache + value_index(a, slot < a.slots ? slot : slot - a.slots, GROUP_Y, 2 * pair));
                }
#pragma unroll
                for (int load = 0; load < VALUE_LOADS; load++) {
                    const float x = from_half((ushort)loaded[load]), y = from_half((ushort)(loaded[load] >> 16));
#pragma unroll
                    for (int i = 0; i < GATHERED; i++) {
                        const float weight = scores[(some + load) * SCORES_STRIDE + first_gathered + i];
                        gathered[2 * i] += weight * x, gathered[2 * i + 1] += weight * y;
                    }
                }
            }
        }
    }
    BARRIER();
#pragma unroll
    for (int i = 0; i < GATHERED; i++) {
        const int query = first_gathered + i;
        if (has_run && query < query_count) {
            GLOBAL float *partial = partials + (size_t)(heads[query] * a.splits + GROUP_X) * PARTIAL;
            partial[2 * pair] = gathered[2 * i], partial[2 * pair + 1] = gathered[2 * i + 1];
            if (pair == 0) partial[DIM] = highest[query], partial[DIM + 1] = totals[query];
        }
    }
}

/* Makes the inputs of the last product. Groups: [heads * DIM / GROUP, tokens] */
KERNEL merge(Attention a, GLOBAL const int *positions, GLOBAL const float *partials, GLOBAL const float *sinks,
             GLOBAL const float *products, GLOBAL uchar *rows) {
    const int columns = a.heads * DIM, column = GROUP_X * GROUP + ITEM, row = a.first_row + GROUP_Y;
    float value = 0;
    if (column < columns) {
        const int position = positions[a.first_row], length = run_length(a, position), head = column / DIM;
        const int runs = (position + a.tokens - first_seen(a, position) + length - 1) / length;
        float top = sinks ? sinks[head] : UNSEEN, total = sinks ? 1 : 0;
        partials += (size_t)(GROUP_Y * a.heads + head) * a.splits * PARTIAL;
        for (int some = 0; some < runs; some += RUN_LOADS) {
            float values[RUN_LOADS], tops[RUN_LOADS], totals[RUN_LOADS], higher = top;
#pragma unroll
            for (int i = 0; i < RUN_LOADS; i++) {
                GLOBAL const float *partial = partials + min(some + i, runs - 1) * PARTIAL;
                values[i] = partial[column % DIM], tops[i] = partial[DIM], totals[i] = partial[DIM + 1];
                higher = fmax(higher, tops[i]);
            }
            value *= exp(top - higher), total *= exp(top - higher), top = higher;
#pragma unroll
            for (int i = 0; i < RUN_LOADS; i++) {
                const float added = some + i < runs ? exp(tops[i] - top) : 0;
                value += values[i] * added, total += totals[i] * added;
            }
        }
        value /= total;
        if (a.gate_offset >= 0) value *= sigmoid(products[(size_t)row * a.stride + a.gate_offset + column]);
    }
    write_input(rows + row_start(row, parts_of(columns)), columns, value);
}
