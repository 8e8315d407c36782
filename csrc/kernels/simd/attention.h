/* Attention over one span of a KV cache. No sum depends on LANES, or on the queries beside its own. */

/* A pass keeps the sums of so many queries in registers. */
#define PASS_QUERIES (LANES == 16 ? 12 : 6)
#define ROW_VECTORS (PT_KV_BLOCK / LANES)
#define SUM_LANES 16

/* LANES values of a square's row. A scale belongs to a position: a column of keys, or a row of values. */
INLINE vf square_values(const pt_type type, const bool of_keys, const uint8_t *square, const float *scales, size_t row,
                        size_t col) {
    if (type == PT_F16) return widen(square + 2 * (row * PT_KV_BLOCK + col));
    const vf scale = of_keys ? load(scales + col) : splat(scales[row]);
    return to_float((vi)widen_bytes(square + row * PT_KV_BLOCK + col) - PT_KV_BIAS) * scale;
}

/* outputs[q] (+)= inputs[q] x a square. The inputs are queries, or else weights. */
INLINE void multiply_square(const pt_type type, const bool of_keys, const int Q, const uint8_t *square, size_t ahead,
                            const float *inputs, float *outputs, size_t stride, bool is_first) {
    /* Each sum waits on the one before it, so few queries take more of a row at once. */
    const int V = LANES == 4 || (LANES == 8 && Q <= 2) ? 4 : 2;
    const size_t row_bytes = type == PT_F16 ? 2 * PT_KV_BLOCK : PT_KV_BLOCK;
    float scales[PT_KV_BLOCK];
    if (type != PT_F16) {
        const uint8_t *halves = square + PT_KV_BLOCK * row_bytes;
        prefetch(halves, ahead, 1);
        UNROLL for (int i = 0; i < PT_KV_BLOCK; i += LANES) store(scales + i, widen(halves + 2 * i));
    }
    ROLLED for (size_t col = 0; col < PT_KV_BLOCK; col += V * LANES) {
        vf sums[PASS_QUERIES][4];
        UNROLL for (int q = 0; q < Q; q++)
            UNROLL for (int v = 0; v < V; v++) sums[q][v] = splat(0);
        if (!is_first) {
            UNROLL for (int q = 0; q < Q; q++)
                UNROLL for (int v = 0; v < V; v++) sums[q][v] = load(outputs + q * stride + col + v * LANES);
        }
        ROLLED for (size_t row = 0; row < PT_KV_BLOCK; row++) {
            prefetch(square + row * row_bytes, ahead, 1);
            vf w[4];
            UNROLL for (int v = 0; v < V; v++) w[v] = square_values(type, of_keys, square, scales, row, col + v * LANES);
            UNROLL for (int q = 0; q < Q; q++) {
                const vf x = splat(of_keys ? inputs[row * PT_QUERIES + q] : inputs[q * PT_KV_SPAN + row]);
                UNROLL for (int v = 0; v < V; v++) sums[q][v] = fused(w[v], x, sums[q][v]);
            }
        }
        UNROLL for (int q = 0; q < Q; q++)
            UNROLL for (int v = 0; v < V; v++) store(outputs + q * stride + col + v * LANES, sums[q][v]);
    }
}

/* Scores from queries, or partial results from weights. Each square fetches its like in the next block. */
INLINE void multiply_span(const pt_type type, const bool of_keys, const int Q, const pt_kv_span *span,
                          const float *inputs, float *outputs) {
    const size_t squares = span->dim / PT_KV_BLOCK, bytes = pt_square_bytes(type), ahead = 2 * squares * bytes;
    for (size_t b = span->first_block; b < span->end_block; b++) {
        for (size_t s = 0; s < squares; s++) {
            if (of_keys)
                multiply_square(type, true, Q, span->blocks[b] + s * bytes, ahead, inputs + s * PT_KV_BLOCK * PT_QUERIES,
                                outputs + b * PT_KV_BLOCK, PT_KV_SPAN, s == 0);
            else
                multiply_square(type, false, Q, span->blocks[b] + (squares + s) * bytes, ahead, inputs + b * PT_KV_BLOCK,
                                outputs + s * PT_KV_BLOCK, pt_partial_floats(span->dim), b == span->first_block);
        }
    }
}

INLINE void multiply_queries(const pt_type type, const bool of_keys, const pt_kv_span *span, const float *inputs,
                             size_t count, float *outputs) {
    const size_t from = of_keys ? 1 : PT_KV_SPAN, to = of_keys ? PT_KV_SPAN : pt_partial_floats(span->dim);
    size_t q = 0;
#define IN_PASSES_OF(Q) for (; q + Q <= count; q += Q) multiply_span(type, of_keys, Q, span, inputs + q * from, outputs + q * to)
    if (!FEW_LOOPS) IN_PASSES_OF(PASS_QUERIES);
    if (PASS_QUERIES > 8) IN_PASSES_OF(8);
    if (!FEW_LOOPS) IN_PASSES_OF(4);
    IN_PASSES_OF(2);
    IN_PASSES_OF(1);
#undef IN_PASSES_OF
}

#define KV_TYPES(X, ...) X(PT_F16, __VA_ARGS__) X(PT_Q8_0, __VA_ARGS__)
#define SPAN_PARAMETERS (const pt_kv_span *span, const float *inputs, size_t count, float *outputs)
INLINE void score(const pt_type type, const pt_kv_span *span, const float *queries, size_t count, float *scores) {
    multiply_queries(type, true, span, queries, count, scores);
}
INLINE void mix(const pt_type type, const pt_kv_span *span, const float *shares, size_t count, float *partials) {
    multiply_queries(type, false, span, shares, count, partials);
}
DEFINE_EACH(KV_TYPES, score, SPAN_PARAMETERS, span, inputs, count, outputs)
DEFINE_EACH(KV_TYPES, mix, SPAN_PARAMETERS, span, inputs, count, outputs)

/* 2^x for x <= 0, within 2e-7. What could become a denormal, and slow the next product down, is 0. */
INLINE vf power_of_two(vf x) {
    static const float terms[] = {1.32647273e-3f, 9.67151305e-3f, 5.55073375e-2f, 0.240222421f, 0.693146978f, 1};
    const vf whole = x + ROUNDER, rest = x - (whole - ROUNDER);
    vf series = splat(terms[0]);
    UNROLL for (int i = 1; i < 6; i++) series = fused(series, rest, splat(terms[i]));
    return (vf)((vi)((vu)series + ((vu)whole << 23)) & (x > -80));
}

/* Sixteen lanes, as vectors of any length. */
typedef union {
    vf vectors[SUM_LANES / LANES];
    quarter quarters[4];
} sixteen;

/* Turns one query's scores at [from, end) into weights, and notes their scale and their sum. */
INLINE void weigh(float *scores, size_t from, size_t end, pt_seen seen, float *after_values) {
    for (size_t i = from; i < pt_min(seen.first, end); i++) scores[i] = -INFINITY;
    for (size_t i = seen.end > from ? seen.end : from; i < end; i++) scores[i] = -INFINITY;
    vf highest[2] = {splat(-INFINITY), splat(-INFINITY)};
    for (size_t i = from; i < end; i += 2 * LANES)
        UNROLL for (int v = 0; v < 2; v++) highest[v] = larger(highest[v], load(scores + i + v * LANES));
    const float most = max_lanes(larger(highest[0], highest[1]));
    sixteen sums = {.vectors = {{0}}};
    for (size_t i = from; i < end; i += PT_KV_BLOCK) {
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
            const vf weight = power_of_two(load(scores + i + v * LANES) - most);
            store(scores + i + v * LANES, weight);
            sums.vectors[v % (SUM_LANES / LANES)] += weight;
        }
    }
    const quarter sum = (sums.quarters[0] + sums.quarters[2]) + (sums.quarters[1] + sums.quarters[3]);
    after_values[PT_PARTIAL_MOST] = most;
    after_values[PT_PARTIAL_SUM] = (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

static void attend(const pt_kv_span *span, const float *queries, const pt_seen *seen, size_t count, float *partials) {
    _Alignas(64) float scores[PT_QUERIES * PT_KV_SPAN];
    CALL_ONE(KV_TYPES, span->type, score, span, queries, count, scores)
    for (size_t q = 0; q < count; q++)
        weigh(scores + q * PT_KV_SPAN, span->first_block * PT_KV_BLOCK, span->end_block * PT_KV_BLOCK, seen[q],
              partials + q * pt_partial_floats(span->dim) + span->dim);
    CALL_ONE(KV_TYPES, span->type, mix, span, scores, count, partials)
}

static void merge(const float *partial, size_t dim, float *total) {
    const float *own = partial + dim;
    float *all = total + dim;
    if (own[PT_PARTIAL_SUM] == 0) return; /* it saw nothing */
    const float most = own[PT_PARTIAL_MOST] > all[PT_PARTIAL_MOST] ? own[PT_PARTIAL_MOST] : all[PT_PARTIAL_MOST];
    const vf factors = power_of_two((vf){own[PT_PARTIAL_MOST], all[PT_PARTIAL_MOST], most, most} - most);
    for (size_t i = 0; i < dim; i += LANES)
        store(total + i, fused(load(partial + i), splat(factors[0]), load(total + i) * factors[1]));
    all[PT_PARTIAL_SUM] = own[PT_PARTIAL_SUM] * factors[0] + all[PT_PARTIAL_SUM] * factors[1];
    all[PT_PARTIAL_MOST] = most;
}
