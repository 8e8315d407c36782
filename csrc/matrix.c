#include "matrix.h"

#include "os.h"

/* Panels in one item of work: what the kernels take at once. */
#define ITEM_PANELS 4

typedef struct {
    const pt_kernels *kernels;
    const pt_matrix *matrix;
    const float *x, *weights;
    size_t tokens;
    void *inputs[PT_MAX_TOKENS];
    float *outputs[PT_MAX_TOKENS];
} multiplication;

/* Each token has room for its prepared input, then for its weighted floats. */
size_t pt_multiply_bytes(size_t cols, size_t tokens) { return tokens * 2 * pt_input_bytes(cols); }

static void prepare_tokens(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const multiplication *m = context;
    const size_t cols = m->matrix->cols;
    for (size_t t = begin; t < end; t++) {
        const float *x = m->x + t * cols;
        if (m->weights) {
            float *weighted = (void *)((uint8_t *)m->inputs[t] + pt_input_bytes(cols));
            for (size_t c = 0; c < cols; c++) weighted[c] = x[c] * m->weights[c];
            x = weighted;
        }
        m->kernels->prepare(m->matrix->type, x, cols, m->inputs[t]);
    }
}

static void multiply_panels(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const multiplication *m = context;
    const pt_matrix *matrix = m->matrix;
    const size_t stride = pt_panel_bytes(matrix->type, matrix->cols), first = begin * ITEM_PANELS;
    const size_t last = pt_min(end * ITEM_PANELS, (matrix->rows + PT_PANEL - 1) / PT_PANEL);
    m->kernels->product(matrix->type, matrix->data + first * stride, stride, last - first,
                        matrix->cols, (const void *const *)m->inputs, m->tokens, m->outputs,
                        first * PT_PANEL);
}

void pt_multiply(pt_cpu *cpu, const pt_matrix *matrix, const float *x, const float *weights,
                 size_t tokens, void *scratch, float *out) {
    multiplication m; /* no initialiser: it would clear both arrays for every token */
    m.kernels = pt_cpu_kernels(cpu);
    m.matrix = matrix;
    m.x = x;
    m.weights = weights;
    m.tokens = tokens;
    for (size_t t = 0; t < tokens; t++) {
        m.inputs[t] = (uint8_t *)scratch + pt_multiply_bytes(matrix->cols, t);
        m.outputs[t] = out + t * pt_round_up(matrix->rows, PT_PANEL);
    }
    const size_t item_rows = ITEM_PANELS * PT_PANEL;
    pt_parallel(cpu, tokens, prepare_tokens, &m);
    pt_parallel(cpu, (matrix->rows + item_rows - 1) / item_rows, multiply_panels, &m);
}
