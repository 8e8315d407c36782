/* Kernels that only one kind of mixer uses. */

#define DELTA_VECTORS (PT_DELTA_COLS / LANES)

/* One pass over the state writes a token, reads its output, and looks up the next token's key. */
static void delta_rule(float *state, size_t key_dim, const pt_delta_token *tokens, size_t count) {
    vf recalled[DELTA_VECTORS] = {{0}};
    for (size_t i = 0; i < key_dim; i++) {
        prefetch(state + i * PT_DELTA_COLS, PREFETCH_BYTES, 64);
        UNROLL for (int v = 0; v < DELTA_VECTORS; v++)
            recalled[v] = fused(load(state + i * PT_DELTA_COLS + v * LANES), splat(tokens->key[i]), recalled[v]);
    }
    for (size_t t = 0; t < count; t++) {
        const pt_delta_token token = tokens[t];
        const float *next_key = tokens[t + 1 < count ? t + 1 : t].key;
        vf change[DELTA_VECTORS], output[DELTA_VECTORS];
        UNROLL for (int v = 0; v < DELTA_VECTORS; v++) {
            change[v] = (load(token.value + v * LANES) - recalled[v] * token.decay) * token.strength;
            output[v] = recalled[v] = splat(0);
        }
        for (size_t i = 0; i < key_dim; i++) {
            const vf key = splat(token.key[i]), query = splat(token.query[i]), next = splat(next_key[i]);
            UNROLL for (int v = 0; v < DELTA_VECTORS; v++) {
                float *at = state + i * PT_DELTA_COLS + v * LANES;
                const vf row = fused(load(at), splat(token.decay), key * change[v]);
                store(at, row);
                output[v] = fused(row, query, output[v]);
                recalled[v] = fused(row, next, recalled[v]);
            }
        }
        UNROLL for (int v = 0; v < DELTA_VECTORS; v++) store(token.value + v * LANES, output[v]);
    }
}

/* Two columns by T inputs. Each lane sums its own row of every panel. */
INLINE void transposed_part(const int T, const uint8_t *columns, size_t stride, size_t panel_count,
                            const float *const *inputs, float *const *outputs, size_t col) {
    vf sums[2][4];
    UNROLL for (int t = 0; t < T; t++) sums[0][t] = sums[1][t] = splat(0);
    for (size_t p = 0; p < panel_count; p++) {
        prefetch(columns + p * stride, 128, 64);
        UNROLL for (int s = 0; s < STRIPS; s++)
            UNROLL for (int c = 0; c < 2; c++) {
                const vf w = widen(columns + p * stride + 2 * (c * PT_PANEL + s * LANES));
                UNROLL for (int t = 0; t < T; t++)
                    sums[c][t] = fused(w, load(inputs[t] + p * PT_PANEL + s * LANES), sums[c][t]);
            }
    }
    UNROLL for (int c = 0; c < 2; c++)
        UNROLL for (int t = 0; t < T; t++) outputs[t][col + c] = sum_lanes(sums[c][t]);
}

static void transposed_product(const uint8_t *panels, size_t stride, size_t panel_count, size_t cols,
                               const float *const *inputs, size_t tokens, float *const *outputs) {
    for (size_t col = 0; col < cols; col += 2) {
        const uint8_t *columns = panels + col * 2 * PT_PANEL;
        size_t t = 0;
        for (; t + 4 <= tokens; t += 4) transposed_part(4, columns, stride, panel_count, inputs + t, outputs + t, col);
        for (; t < tokens; t++) transposed_part(1, columns, stride, panel_count, inputs + t, outputs + t, col);
    }
}
