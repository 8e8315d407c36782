/* Kernels on activations alone. */

INLINE vf smaller(vf a, vf b) { return -larger(-a, -b); }

INLINE vf magnitude(vf x) { return (vf)((vi)x & 0x7fffffff); }

INLINE vi nearest(vf x) { return (vi)((vu)(x + ROUNDER) << 10) >> 10; } /* small, even for a NaN */

/* e^x = 2^n * e^r, with |r| <= ln(2) / 2 and a Taylor series for e^r. Error below 3e-7. */
INLINE vf exponential(vf x) {
    x = smaller(larger(x, splat(-87)), splat(87));
    const vi n = nearest(x * 1.44269504f);
    const vf whole = to_float(n);
    const vf r = fused(whole, splat(2.12194440e-4f), fused(whole, splat(-0.693359375f), x));
    static const float terms[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1, 1};
    vf series = splat(1 / 720.0f);
    UNROLL for (int i = 0; i < 6; i++) series = fused(series, r, splat(terms[i]));
    return series * (vf)((n + 127) << 23);
}

static void activate(pt_activation activation, float *x, size_t count) {
    for (size_t i = 0; i < count; i += LANES) {
        const vf value = load(x + i);
        /* GELU, in its tanh form, is SiLU with another argument to the sigmoid. */
        const vf argument = activation == PT_GELU ? value * (1.59576912f + 0.07135482f * value * value) : value;
        store(x + i, activation == PT_RELU || activation == PT_DRELU ? larger(value, splat(0))
                                                                     : value / (1 + exponential(-argument)));
    }
}

static void sigmoid(float *x, size_t count) {
    for (size_t i = 0; i < count; i += LANES) store(x + i, 1 / (1 + exponential(-load(x + i))));
}

static void softmax(float *x, size_t count) {
    const size_t padded = pt_round_up(count, PT_PANEL);
    for (size_t i = count; i < padded; i++) x[i] = -INFINITY;
    vf most = load(x), total = {0};
    for (size_t i = LANES; i < padded; i += LANES) most = larger(most, load(x + i));
    most = splat(max_lanes(most));
    for (size_t i = 0; i < padded; i += LANES) {
        const vf shifted = load(x + i) - most;
        /* Cut off what would become a denormal, and slow the next product down. */
        const vf weight = (vf)((vi)exponential(shifted) & (shifted > -60));
        store(x + i, weight);
        total += weight;
    }
    const float inverse = 1 / sum_lanes(total);
    for (size_t i = 0; i < padded; i += LANES) store(x + i, load(x + i) * inverse);
}

static void normalise(const float *x, size_t count, float eps, float *out) {
    vf squares = {0};
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) squares = fused(load(x + i), load(x + i), squares);
    float total = sum_lanes(squares);
    for (; i < count; i++) total += x[i] * x[i];
    const float inverse = 1 / sqrtf(total / (float)count + eps);
    for (i = 0; i < count; i++) out[i] = x[i] * inverse;
}

static void narrow(const float *x, size_t count, uint16_t *halves) {
    for (size_t i = 0; i < count; i += LANES)
        narrow_to(halves + i, smaller(larger(load(x + i), splat(-65504)), splat(65504)));
}

/* Quantises 32 values. */
INLINE void quantise_block(pt_type type, const float *values, pt_block *block) {
    enum { VECTORS = PT_BLOCK / LANES };
    vf most = {0};
    UNROLL for (int i = 0; i < VECTORS; i++) most = larger(most, magnitude(load(values + i * LANES)));
    const float scale = max_lanes(most) / 127;
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    const int32_t bias = pt_types[type].bias;
    vi rounded[VECTORS], halves[2] = {{0}, {0}};
    UNROLL for (int i = 0; i < VECTORS; i++) {
        rounded[i] = nearest(load(values + i * LANES) * inverse);
        halves[2 * i / VECTORS] += rounded[i];
    }
    pack_bytes(rounded, block->values);
    const int32_t sums[2] = {sum_int_lanes(halves[0]), sum_int_lanes(halves[1])};
    UNROLL for (int half = 0; half < 2; half++)
        block->sums[half] = scale * (float)sums[half] * (float)(pt_types[type].split && bias ? -bias : 1);
    block->scale = scale;
    block->offset = -bias * (sums[0] + sums[1]);
}

/* Columns [first, first + 32) of x; those past `cols` count as 0. */
static void quantise(pt_type type, const float *x, size_t first, size_t cols, pt_block *block) {
    float padded[PT_BLOCK] = {0};
    if (first < cols) memcpy(padded, x + first, pt_min(PT_BLOCK, cols - first) * sizeof *x);
    quantise_block(type, padded, block);
}

static void prepare(pt_type type, const float *x, size_t cols, void *input) {
    if (pt_is_float(type)) {
        memcpy(input, x, cols * sizeof *x);
        memset((float *)input + cols, 0, (pt_round_up(cols, PT_BLOCK) - cols) * sizeof *x);
        return;
    }
    pt_block *blocks = input;
    size_t first = 0;
    for (; first + PT_BLOCK <= cols; first += PT_BLOCK) quantise_block(type, x + first, blocks++);
    if (first < cols) quantise(type, x, first, cols, blocks);
}

static void prepare_row(pt_type type, const float *x, size_t cols, void *input) {
    if (type == PT_F16) {
        prepare(type, x, cols, input);
        return;
    }
    for (size_t index = 0; index < pt_row_cols(type, cols) / PT_BLOCK; index++) {
        pt_group *group = (pt_group *)input + index / 8;
        const size_t lane = index % 8;
        pt_block block;
        quantise(type, x, index * PT_BLOCK, cols, &block);
        for (size_t j = 0; j < 8; j++) memcpy(group->values[j][lane], block.values + 4 * j, 4);
        group->scales[lane] = block.scale;
        group->offsets[lane] = block.offset;
    }
}
