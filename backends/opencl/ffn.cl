/* One layer's clusters in three launches: activate, project down, and add up the slices.
 *
 * OpenCL 1.2, with no extension. The records are the store's own (csrc/kernels/kernels.h), so nothing is
 * repacked. They are read in *pieces* of 32 bytes, each holding COLS columns of 8 lanes. In a tile
 * the lanes are a panel's rows; in a neuron record they are 8 places in the one row, and the host
 * orders the inputs and outputs to match. Neighbouring work-items read neighbouring pieces.
 *
 * The host defines: the type (F16, Q8_0 or Q4_0); the activation (SILU, RELU, GELU or DRELU);
 * TILE and GATED (0 or 1); GROUP, the work-group size; BATCH, the tokens that share one read of
 * the weights; NEURONS and EXPERT_NEURONS; WIDTH, the floats in a padded input or output;
 * ROW_PIECES, in a panel or row of the gate; and ROW and PART, the size of that and of a record's
 * whole gate. Places in the records count in 16 bytes. */

#if defined(F16)
#define COLS 2
#define HEADER 0
#elif defined(Q8_0)
#define COLS 4
#define HEADER 1
#else
#define COLS 8
#define HEADER 1
#endif
#define PIECES (32 / COLS) /* in a block */
#define BLOCK (HEADER + 2 * PIECES)
#define EXPERTS (NEURONS / EXPERT_NEURONS)
#define DOWN ((1 + GATED) * PART)

typedef struct {
    uint8 bits;
    float8 scales;
} piece;

piece load(global const uint4 *row, uint index) {
    global const uint4 *block = row + index / PIECES * BLOCK;
    global const uint4 *at = block + HEADER + 2 * (index % PIECES);
    piece loaded;
    loaded.bits = (uint8)(at[0], at[1]);
    loaded.scales = HEADER ? vloada_half8(0, (global const half *)block) : (float8)(1.0f);
    return loaded;
}

/* Column j of a piece, before its scales. */
float8 weights(uint8 bits, uint j) {
#if defined(F16)
    const uint4 halves = j ? bits.hi : bits.lo;
    return vloada_half8(0, (const half *)&halves);
#elif defined(Q8_0)
    return convert_float8(as_int8(bits << (24 - 8 * j)) >> 24);
#else
    return convert_float8(as_int8(bits >> (8 * (j % 4) + 4 * (j / 4)) & 15u) - 8);
#endif
}

/* Where column j of a piece lies in its row. */
uint column(uint index, uint j) {
#if defined(Q4_0)
    return index / PIECES * 32 + index % PIECES * 4 + j % 4 + 16 * (j / 4);
#else
    return index * COLS + j;
#endif
}

float8 input(global const float *x, uint at) {
    return TILE ? (float8)(x[at]) : ((global const float8 *)x)[at];
}

float8 product(piece w, uint index, global const float *x) {
    float8 sum = 0.0f;
#pragma unroll
    for (uint j = 0; j < COLS; j++) sum += weights(w.bits, j) * input(x, column(index, j));
    return sum * w.scales;
}

float total(float8 x) { return dot(x.lo + x.hi, (float4)(1.0f)); }

float activation(float x) {
#if defined(SILU)
    return x / (1.0f + exp(-x));
#elif defined(GELU)
    return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
#else
    return fmax(x, 0.0f);
#endif
}

/* A call's arguments arrive in one transfer. The places count in floats from its start, where the
 * inputs lie, and 0 means that there is none. */
typedef struct {
    uint tokens, records, slices;
    uint list;   /* [records, (place, first neuron)] */
    uint scales; /* [tokens, EXPERTS] */
    uint mask;   /* [tokens, NEURONS] bytes */
    uint biases, floors;
} call;

call unpack(uint8 packed) {
    const call c = {packed.s0, packed.s1, packed.s2, packed.s3, packed.s4, packed.s5, packed.s6, packed.s7};
    return c;
}

uint2 record(global const float *in, call c, uint index) { return ((global const uint2 *)(in + c.list))[index]; }

/* 0 where the token does not need the neuron's expert. */
float expert_scale(global const float *in, call c, uint token, uint neuron) {
    return token < c.tokens ? in[c.scales + token * EXPERTS + neuron / EXPERT_NEURONS] : 0.0f;
}

/* 0 where it does not need the neuron. */
float neuron_scale(global const float *in, call c, uint token, uint neuron) {
    const float scale = expert_scale(in, c, token, neuron);
    return scale != 0.0f && (!c.mask || ((global const uchar *)(in + c.mask))[token * NEURONS + neuron]) ? scale : 0.0f;
}

/* What multiplies the neuron's column of down. */
float factor(global const float *in, call c, float threshold, uint neuron, float scale, float gate, float up) {
    float a = activation(gate + (c.biases ? in[c.biases + neuron] : 0.0f));
    if (fabs(a) <= threshold || (c.floors && fabs(scale * a) <= in[c.floors + neuron])) return 0.0f;
#if GATED && defined(DRELU)
    a *= fmax(up, 0.0f);
#elif GATED
    a *= up;
#endif
    return c.floors && fabs(scale * a) <= in[c.floors + NEURONS + neuron] ? 0.0f : scale * a;
}

/* A work-group takes 8 neurons for BATCH tokens: a panel together, or 8 rows in teams.
 * factors: [tokens, listed neurons] */
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
activate(global const uint4 *restrict records, global const float *restrict in, uint8 packed, float threshold,
         global float *restrict factors) {
    local float16 parts[GROUP]; /* 8 gates, then 8 ups */
    local float columns[GROUP];
    const call c = unpack(packed);
    const uint item = get_local_id(0), group = get_group_id(0), first = get_group_id(1) * BATCH;
    const uint team = TILE ? GROUP : GROUP / 8, listed = TILE ? 32 * c.records : c.records;

    const uint index = TILE ? group / 4 : group * 8 + item / team;
    const uint2 mine = record(in, c, min(index, c.records - 1));
    global const uint4 *row = records + mine.x + (TILE ? group % 4 * ROW : 0);
    float8 gates[BATCH], ups[BATCH];
    uint users = 0;
#pragma unroll
    for (uint t = 0; t < BATCH; t++) {
        const float scale = TILE ? expert_scale(in, c, first + t, mine.y) : neuron_scale(in, c, first + t, mine.y);
        users |= (uint)(scale != 0.0f && index < c.records) << t;
        gates[t] = ups[t] = 0.0f;
    }
    for (uint p = item % team; users && p < ROW_PIECES; p += team) {
        const piece gate = load(row, p), up = load(row + GATED * PART, p);
#pragma unroll
        for (uint t = 0; t < BATCH; t++) {
            if (!(users >> t & 1)) continue;
            gates[t] += product(gate, p, in + (first + t) * WIDTH);
            if (GATED) ups[t] += product(up, p, in + (first + t) * WIDTH);
        }
    }

#pragma unroll
    for (uint t = 0; t < BATCH; t++) {
        const float8 own = select((float8)(0.0f), (float8)(1.0f), (uint8)(0, 1, 2, 3, 4, 5, 6, 7) == item / team);
        parts[item] = TILE ? (float16)(gates[t], ups[t]) : (float16)(own * total(gates[t]), own * total(ups[t]));
        barrier(CLK_LOCAL_MEM_FENCE);
        float sum = 0.0f;
        for (uint i = 0; i < 16; i++) sum += ((local const float *)parts)[i * GROUP + item];
        columns[item] = sum;
        barrier(CLK_LOCAL_MEM_FENCE);
        const uint place = group * 8 + item, token = first + t;
        if (item < 8 && place < listed && token < c.tokens) {
            float gate = 0.0f, up = 0.0f;
            for (uint i = item; i < GROUP; i += 16) {
                gate += columns[i];
                up += columns[i + 8];
            }
            const uint neuron = TILE ? mine.y + place % 32 : record(in, c, place).y;
            const float scale = neuron_scale(in, c, token, neuron);
            factors[token * listed + place] = scale == 0.0f ? 0.0f : factor(in, c, threshold, neuron, scale, gate, up);
        }
    }
}

/* A work-item takes one piece of down, through every record of its slice.
 * partials: [slices, tokens, WIDTH] */
#if TILE
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
project(global const uint4 *restrict records, global const float *restrict in, uint8 packed,
        global const float *restrict factors, global float8 *restrict partials) {
    local float8 parts[GROUP];
    const call c = unpack(packed);
    const uint item = get_local_id(0), p = get_global_id(0), panel = p / PIECES;
    const uint slice = get_group_id(1), first = get_group_id(2) * BATCH;
    float8 sums[BATCH];
#pragma unroll
    for (uint t = 0; t < BATCH; t++) sums[t] = 0.0f;
    for (uint index = slice; panel < WIDTH / 8 && index < c.records; index += c.slices) {
        const uint2 tile = record(in, c, index);
        uint users = 0;
#pragma unroll
        for (uint t = 0; t < BATCH; t++) users |= (uint)(expert_scale(in, c, first + t, tile.y) != 0.0f) << t;
        if (!users) continue;
        /* Panels past the last real one only pad the output, so any weights will do. */
        const piece down = load(records + tile.x + DOWN, min(panel, (uint)PANELS - 1) * PIECES + p % PIECES);
#pragma unroll
        for (uint t = 0; t < BATCH; t++)
            if (users >> t & 1) sums[t] += product(down, p % PIECES, factors + ((first + t) * c.records + index) * 32);
    }
#pragma unroll
    for (uint t = 0; t < BATCH; t++) {
        parts[item] = sums[t];
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item % PIECES == 0 && panel < WIDTH / 8 && first + t < c.tokens) {
            float8 sum = 0.0f;
            for (uint i = 0; i < PIECES; i++) sum += parts[item + i];
            partials[(slice * c.tokens + first + t) * (WIDTH / 8) + panel] = sum;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
#else
/* A piece's sums fill the registers, so each token has a work-item of its own. */
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
project(global const uint4 *restrict records, global const float *restrict in, uint8 packed,
        global const float *restrict factors, global float8 *restrict partials) {
    const call c = unpack(packed);
    const uint p = get_global_id(0), slice = get_group_id(1), token = get_group_id(2);
    if (p >= ROW_PIECES) return;
    float8 sums[COLS];
#pragma unroll
    for (uint j = 0; j < COLS; j++) sums[j] = 0.0f;
    for (uint index = slice; index < c.records; index += c.slices) {
        const float a = factors[token * c.records + index];
        if (a == 0.0f) continue;
        const piece down = load(records + record(in, c, index).x + DOWN, p);
#pragma unroll
        for (uint j = 0; j < COLS; j++) sums[j] += weights(down.bits, j) * (a * down.scales);
    }
#pragma unroll
    for (uint j = 0; j < COLS; j++) partials[(slice * c.tokens + token) * (WIDTH / 8) + column(p, j)] = sums[j];
}
#endif

/* Leaves the sums in the first slice. Their order is fixed, so a call repeats exactly. */
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void add_up(uint8 packed, global float *partials) {
    const call c = unpack(packed);
    const uint at = get_global_id(0), count = c.tokens * WIDTH;
    if (at >= count) return;
    float sum = 0.0f;
    for (uint slice = 0; slice < c.slices; slice++) sum += partials[slice * count + at];
    partials[at] = sum;
}
