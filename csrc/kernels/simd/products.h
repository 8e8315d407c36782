/* The kernels that multiply panels: product, accumulate and accumulate_tiles. Each file needs those before it. */
#include "strips.h"
#include "unpack.h"
#include "unpack_long.h"

#include "dots.h"

#include "batches.h"
#include "long_panels.h"
#include "panels.h"

/* Any panel that is left over from the tiles of a batch takes its tokens one by one. */
static size_t batched_panels(pt_type type, size_t panel_count, size_t tokens) {
    return pt_is_float(type) || tokens == 1 ? 0 : tiled_panels(panel_count);
}

static void product(pt_type type, const uint8_t *panels, size_t stride, size_t panel_count, size_t cols,
                    const void *const *inputs, size_t tokens, float *const *outputs, size_t first_row) {
    const size_t done = batched_panels(type, panel_count, tokens), row = first_row + done * PT_PANEL;
    for (size_t t = 0; done && t < tokens; t += BATCH)
        product_batch(type, panels, stride, done, cols, inputs + t, pt_min(BATCH, tokens - t), outputs + t, first_row);
    panels += done * stride;
    panel_count -= done;
    for (size_t t = 0; pt_is_long(type) && t < tokens; t++)
        product_long(type, panels, stride, panel_count, cols, inputs[t], outputs[t] + row);
    CALL_ONE(PT_SHORT_TYPES, type, product_of, panels, stride, panel_count, cols, inputs, tokens, outputs, row)
}

static void accumulate(pt_type type, const uint8_t *panels, size_t panel_count, size_t cols, const void *const *inputs,
                       size_t tokens, double *const *sums) {
    const size_t done = batched_panels(type, panel_count, tokens), row = done * PT_PANEL;
    for (size_t t = 0; done && t < tokens; t += BATCH)
        accumulate_batch(type, panels, done, cols, inputs + t, pt_min(BATCH, tokens - t), sums + t);
    if (done == panel_count) return;
    panels += done * pt_panel_bytes(type, cols);
    panel_count -= done;
    for (size_t t = 0; pt_is_long(type) && t < tokens; t++) accumulate_long(type, panels, panel_count, inputs[t], sums[t] + row);
    CALL_ONE(PT_SHORT_TILE_TYPES, type, accumulate_of, panels, panel_count, cols, inputs, tokens, sums, row)
}

#include "down.h"
