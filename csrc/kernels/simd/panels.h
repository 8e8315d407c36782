/* Products of panels of short blocks: floats with any tokens, and the quantised types with one at a time. */

/* sums[p][s][t] += P panels by T tokens. P and T are constants, so the sums stay in registers. */
INLINE void multiply(const pt_type type, const int P, const int T, const uint8_t *panels,
                     size_t stride, size_t cols, const void *const *inputs, size_t ahead,
                     vf sums[4][STRIPS][4]) {
    if (pt_is_float(type)) {
        for (size_t c = 0; c < cols; c++) {
            UNROLL for (int p = 0; p < P; p++) {
                const uint8_t *column = panels + p * stride + c * 2 * PT_PANEL;
                if (c % 4 == 0) prefetch(column, ahead, 64);
                UNROLL for (int s = 0; s < STRIPS; s++) {
                    const vf w = float_column(type, column, s);
                    UNROLL for (int t = 0; t < T; t++)
                        sums[p][s][t] = fused(w, splat(((const float *)inputs[t])[c]), sums[p][s][t]);
                }
            }
        }
        return;
    }
    for (size_t b = 0; b * PT_BLOCK < cols; b++) {
        UNROLL for (int p = 0; p < P; p++) {
            const uint8_t *block = panels + p * stride + b * pt_block_bytes(type);
            prefetch(block, ahead, pt_block_bytes(type));
            UNROLL for (int s = 0; s < STRIPS; s++) {
                const weights w = unpack(type, block, s);
                UNROLL for (int t = 0; t < T; t++)
                    sums[p][s][t] = add_block(type, w.levels, w.factors, (const pt_block *)inputs[t] + b, sums[p][s][t]);
            }
        }
    }
}

INLINE void fill(const int P, const int T, vf value, vf sums[4][STRIPS][4]) {
    UNROLL for (int p = 0; p < P; p++)
        UNROLL for (int s = 0; s < STRIPS; s++)
            UNROLL for (int t = 0; t < T; t++) sums[p][s][t] = value;
}

INLINE void product_part(const pt_type type, const int P, const int T, const uint8_t *panels,
                         size_t stride, size_t panel_count, size_t cols, const void *const *inputs,
                         float *const *outputs, size_t row) {
    for (size_t done = 0; done < panel_count; done += P) {
        vf sums[4][STRIPS][4];
        fill(P, T, splat(0), sums);
        const size_t ahead = P == 1 ? PREFETCH_BYTES : P * stride;
        multiply(type, P, T, panels + done * stride, stride, cols, inputs, ahead, sums);
        UNROLL for (int p = 0; p < P; p++)
            UNROLL for (int s = 0; s < STRIPS; s++)
                UNROLL for (int t = 0; t < T; t++)
                    store(outputs[t] + row + (done + p) * PT_PANEL + s * LANES, sums[p][s][t]);
    }
}

/* N panels (4 or 1) by every token, while those panels are in the processor's cache. */
INLINE void product_tokens(const pt_type type, const int N, const uint8_t *panels, size_t stride,
                           size_t cols, const void *const *inputs, size_t tokens,
                           float *const *outputs, size_t row) {
    /* A float sum waits on the one before it, so f16 needs several panels in flight. For one
     * token, q8_0 reads faster as four streams, and the others, whose runs are shorter, as one. */
    const int P1 = pt_is_float(type) || type == PT_Q8_0 ? N : 1, P4 = N > 1 ? 2 : 1;
    size_t t = 0;
    for (; pt_is_float(type) && t + 4 <= tokens; t += 4)
        product_part(type, P4, 4, panels, stride, N, cols, inputs + t, outputs + t, row);
    if (pt_is_float(type) && t + 2 <= tokens && !FEW_LOOPS) {
        product_part(type, N, 2, panels, stride, N, cols, inputs + t, outputs + t, row);
        t += 2;
    }
    for (; t < tokens; t++) product_part(type, P1, 1, panels, stride, N, cols, inputs + t, outputs + t, row);
}

INLINE void product_of(const pt_type type, const uint8_t *panels, size_t stride, size_t panel_count,
                       size_t cols, const void *const *inputs, size_t tokens, float *const *outputs,
                       size_t first_row) {
    const bool in_fours = pt_is_float(type) || type == PT_Q8_0;
    size_t p = 0;
    for (; in_fours && p + 4 <= panel_count; p += 4)
        product_tokens(type, 4, panels + p * stride, stride, cols, inputs, tokens, outputs,
                       first_row + p * PT_PANEL);
    for (; p < panel_count; p++)
        product_tokens(type, 1, panels + p * stride, stride, cols, inputs, tokens, outputs,
                       first_row + p * PT_PANEL);
}

DEFINE_EACH(PT_SHORT_TYPES, product_of,
            (const uint8_t *panels, size_t stride, size_t panel_count, size_t cols, const void *const *inputs,
             size_t tokens, float *const *outputs, size_t first_row),
            panels, stride, panel_count, cols, inputs, tokens, outputs, first_row)

INLINE void accumulate_part(const pt_type type, const int T, const size_t cols, const uint8_t *panels,
                            size_t panel_count, const void *const *inputs, double *const *sums, size_t row) {
    /* Private copies, which the compiler knows that the stores below leave alone. */
    union { pt_block blocks[PT_GROUP / PT_BLOCK]; float floats[PT_GROUP]; } copies[4];
    const void *own[4];
    double *to[4];
    UNROLL for (int t = 0; t < T; t++) {
        memcpy(&copies[t], inputs[t], pt_is_float(type) ? cols * sizeof(float) : cols / PT_BLOCK * sizeof(pt_block));
        own[t] = &copies[t];
        to[t] = sums[t] + row;
    }
    const bool one_step = !pt_is_float(type) && cols == PT_BLOCK; /* then GRID can be its addend */
    for (size_t p = 0; p < panel_count; p++) {
        vf terms[4][STRIPS][4];
        fill(1, T, splat(one_step ? GRID : 0), terms);
        multiply(type, 1, T, panels + p * pt_panel_bytes(type, cols), 0, cols, own, PREFETCH_BYTES, terms);
        UNROLL for (int s = 0; s < STRIPS; s++)
            UNROLL for (int t = 0; t < T; t++) {
                const vf term = one_step ? terms[0][s][t] : terms[0][s][t] + GRID;
                add_to(to[t] + p * PT_PANEL + s * LANES, term - GRID);
            }
    }
}

INLINE void accumulate_tokens(const pt_type type, const size_t cols, const uint8_t *panels, size_t panel_count,
                              const void *const *inputs, size_t tokens, double *const *sums, size_t row) {
    size_t t = 0;
    for (; pt_is_float(type) && t + 4 <= tokens; t += 4) accumulate_part(type, 4, cols, panels, panel_count, inputs + t, sums + t, row);
    for (; t < tokens; t++) accumulate_part(type, 1, cols, panels, panel_count, inputs + t, sums + t, row);
}

INLINE void accumulate_of(const pt_type type, const uint8_t *panels, size_t panel_count, size_t cols,
                          const void *const *inputs, size_t tokens, double *const *sums, size_t row) {
    if (cols == PT_GROUP) accumulate_tokens(type, PT_GROUP, panels, panel_count, inputs, tokens, sums, row);
    else accumulate_tokens(type, PT_BLOCK, panels, panel_count, inputs, tokens, sums, row);
}

DEFINE_EACH(PT_SHORT_TILE_TYPES, accumulate_of,
            (const uint8_t *panels, size_t panel_count, size_t cols, const void *const *inputs, size_t tokens,
             double *const *sums, size_t row),
            panels, panel_count, cols, inputs, tokens, sums, row)
