/* Routers and predictors, against plain loops in double. */
#include "check.h"

enum { HIDDEN = 44, UNITS = 37, TOP_K = 5, RANK = 8, TOKENS = 3 };

static double row_by(const pt_matrix *matrix, size_t row, const float *x) {
    double sum = 0;
    for (size_t c = 0; c < matrix->cols; c++) sum += panel_weight(PT_F16, matrix->data, matrix->cols, row, c) * x[c];
    return sum;
}

void test_router(size_t isa) {
    pt_cpu *cpu = pt_cpu_create(2, isa);
    float *x = random_floats(HIDDEN), scores[UNITS], resident[UNITS];
    pt_router router = {.matrix = random_matrix(PT_F16, UNITS, HIDDEN), .top_k = TOP_K, .scale = 1, .assured = 2,
                        .resident = resident};
    double exact[UNITS], total = 0;
    size_t places[UNITS] = {0};
    for (size_t u = 0; u < UNITS; u++) total += exp(exact[u] = row_by(&router.matrix, u, x));
    for (size_t u = 0; u < UNITS; u++) {
        for (size_t other = 0; other < UNITS; other++) places[u] += exact[other] > exact[u];
        resident[u] = places[u] == 3;
    }

    int32_t ids[UNITS];
    pt_units units = {ids, 0, 1};
    const pt_selection selection = {HIDDEN, UNITS, true, x, scores, NULL, &units, malloc(pt_select_bytes(UNITS, HIDDEN, 1))};
    for (int lossy = 0; lossy < 2; lossy++) {
        router.slack = lossy ? 1e6f : 0; /* which leaves the assured two, and the one in memory */
        pt_route(cpu, &selection, &router, 1);
        CHECK(units.count == (lossy ? 3 : TOP_K));
        for (size_t i = 0; i < units.count; i++) {
            CHECK(places[ids[i]] == (lossy && i == 2 ? 3 : i));
            CHECK(fabs(scores[ids[i]] - exp(exact[ids[i]]) / total) < 1e-6);
        }
    }
    free(selection.scratch), free(x), free((void *)router.matrix.data);
    pt_cpu_destroy(cpu);
}

void test_predictor(size_t isa) {
    pt_cpu *cpu = pt_cpu_create(2, isa);
    int32_t ids[UNITS], order[UNITS];
    for (int32_t u = 0; u < UNITS; u++) order[u] = UNITS - 1 - u;
    float *x = random_floats(TOKENS * HIDDEN), *biases = random_floats(UNITS), scores[TOKENS * UNITS];
    const pt_predictor predictor = {.first = random_matrix(PT_F16, RANK - 1, HIDDEN), .second = random_matrix(PT_F16, UNITS, RANK - 1),
                                    .scales = (float[TOKENS]){1, 1, 1}, .biases = biases, .order = order};
    bool mask[TOKENS * UNITS], any[UNITS] = {0};
    pt_units units = {ids, 0, 1};
    void *scratch = malloc(pt_select_bytes(UNITS, HIDDEN, TOKENS));
    pt_predict(cpu, &(pt_selection){HIDDEN, UNITS, false, x, scores, mask, &units, scratch}, &predictor, TOKENS);

    for (size_t t = 0; t < TOKENS; t++) {
        float reduced[RANK];
        for (size_t r = 0; r < RANK - 1; r++) reduced[r] = (float)row_by(&predictor.first, r, x + t * HIDDEN);
        for (size_t u = 0; u < UNITS; u++) {
            const double z = row_by(&predictor.second, (size_t)order[u], reduced) + biases[order[u]];
            CHECK(mask[t * UNITS + u] == (z > 0) && fabs(scores[t * UNITS + u] - fmax(z, 0)) < 1e-4);
            any[u] |= z > 0;
        }
    }
    size_t listed = 0;
    for (int32_t u = 0; u < UNITS; u++) CHECK(!any[u] || ids[listed++] == u);
    CHECK(listed == units.count && listed > 0 && listed < UNITS);
    free(scratch), free(x), free(biases), free((void *)predictor.first.data), free((void *)predictor.second.data);
    pt_cpu_destroy(cpu);
}
