#include "kernels/matrix.h"

#include "os.h"

/* Panels in one item of work: what the kernels take at once. */
#define ITEM_PANELS 4

typedef struct {
    const pt_kernels *kernels;
    const pt_matrix *matrix;
    const float *x;
    const pt_norm *norm;
    size_t tokens;
    void *inputs[PT_BATCH_TOKENS];
    float *outputs[PT_BATCH_TOKENS];
} multiplication;

/* Each token has room for its prepared input, then for its weighted floats. An odd number of cache lines
 * spreads the tokens over all of the cache's sets. */
static size_t token_bytes(size_t cols) { return 2 * pt_input_bytes(cols) + 64; }

size_t pt_multiply_bytes(size_t cols, size_t tokens) {
    return pt_min(tokens, PT_BATCH_TOKENS) * token_bytes(cols);
}

void pt_apply_norm(const pt_norm *norm, const float *x, size_t count, float *out) {
    for (size_t i = 0; i < count; i++) out[i] = x[i] * norm->weights[i];
    if (norm->bias)
        for (size_t i = 0; i < count; i++) out[i] += norm->bias[i];
}

void pt_rms_norm(const pt_kernels *kernels, const float *x, const float *weights, size_t count, float eps, float *out) {
    kernels->normalise(x, count, eps, out);
    pt_apply_norm(&(pt_norm){weights, NULL}, out, count, out);
}

float pt_dot(const float *a, const float *b, size_t count) {
    float lanes[8] = {0}, dot = 0; /* separate sums, which the compiler can keep in vectors */
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        for (size_t lane = 0; lane < 8; lane++) lanes[lane] += a[i + lane] * b[i + lane];
    for (; i < count; i++) dot += a[i] * b[i];
    for (size_t lane = 0; lane < 8; lane++) dot += lanes[lane];
    return dot;
}

void pt_write_row(const pt_kernels *kernels, const float *x, size_t cols, size_t row, uint16_t *panels) {
    uint16_t halves[8], *lane = panels + (row - row % PT_PANEL) * cols + row % PT_PANEL;
    for (size_t first = 0; first < cols; first += 8) {
        kernels->narrow(x + first, 8, halves);
        for (size_t i = 0; i < 8; i++) lane[(first + i) * PT_PANEL] = halves[i];
    }
}

static void prepare_tokens(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const multiplication *m = context;
    const size_t cols = m->matrix->cols;
    for (size_t t = begin; t < end; t++) {
        const float *x = m->x + t * cols;
        if (m->norm && m->norm->weights) {
            float *weighted = (void *)((uint8_t *)m->inputs[t] + pt_input_bytes(cols));
            pt_apply_norm(m->norm, x, cols, weighted);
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

void pt_multiply(pt_cpu *cpu, const pt_matrix *matrix, const float *x, const pt_norm *norm,
                 size_t tokens, void *scratch, float *out, size_t stride) {
    multiplication m; /* no initialiser: it would clear both arrays for every token */
    m.kernels = pt_cpu_kernels(cpu);
    m.matrix = matrix;
    m.norm = norm;
    const size_t item_rows = ITEM_PANELS * PT_PANEL;
    for (size_t first = 0; first < tokens; first += m.tokens) {
        m.x = x + first * matrix->cols;
        m.tokens = pt_min(PT_BATCH_TOKENS, tokens - first);
        for (size_t t = 0; t < m.tokens; t++) {
            m.inputs[t] = (uint8_t *)scratch + t * token_bytes(matrix->cols);
            m.outputs[t] = out + (first + t) * stride;
        }
        pt_parallel(cpu, m.tokens, prepare_tokens, &m);
        pt_parallel(cpu, (matrix->rows + item_rows - 1) / item_rows, multiply_panels, &m);
    }
}

typedef struct {
    const pt_kernels *kernels;
    const pt_pruned *matrix;
    const float *x;
    float *out;
} pruned_multiplication;

static void multiply_pruned(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pruned_multiplication *m = context;
    m->kernels->pruned_product(m->matrix, begin, end, m->x, m->out);
}

void pt_pruned_multiply(pt_cpu *cpu, const pt_pruned *matrix, const float *x, float *out) {
    pt_parallel(cpu, matrix->rows, multiply_pruned, &(pruned_multiplication){pt_cpu_kernels(cpu), matrix, x, out});
}
