/* What selectors compute: a router's top k experts, or the neurons with a positive gate. */
#include <math.h>
#include <string.h>

#include "matrix.h"
#include "os.h"
#include "timeline.h"

typedef struct {
    float *raw;  /* [tokens, units padded] */
    float *best; /* [units], the highest score over the tokens */
    void *multiply;
} scratch;

static scratch lay_out(pt_arena *arena, size_t units, size_t hidden, size_t tokens) {
    scratch s;
    s.raw = pt_take(arena, tokens * pt_round_up(units, PT_PANEL) * sizeof(float));
    s.best = pt_take(arena, units * sizeof(float));
    s.multiply = pt_take(arena, pt_multiply_bytes(hidden, tokens));
    return s;
}

size_t pt_pick_bytes(size_t units, size_t hidden, size_t max_tokens) {
    pt_arena arena = {0};
    lay_out(&arena, units, hidden, max_tokens);
    return arena.used;
}

/* Consumes raw. Ties go to the lowest id. */
static void keep_top(float *raw, size_t units, size_t k, float *scores) {
    memset(scores, 0, units * sizeof *scores);
    float highest = 0, total = 0;
    for (size_t taken = 0; taken < k; taken++) {
        size_t top = 0;
        for (size_t u = 1; u < units; u++)
            if (raw[u] > raw[top]) top = u;
        if (taken == 0) highest = raw[top];
        total += scores[top] = expf(raw[top] - highest);
        raw[top] = -INFINITY;
    }
    for (size_t u = 0; u < units; u++) scores[u] /= total;
}

static bool ranks_before(const float *best, int32_t a, int32_t b) {
    return best[a] > best[b] || (best[a] == best[b] && a < b);
}

/* A Shell sort, since qsort may allocate. */
static void rank(int32_t *ids, size_t count, const float *best) {
    size_t gap = 1;
    while (gap < count / 3) gap = 3 * gap + 1;
    for (; gap > 0; gap /= 3) {
        for (size_t i = gap; i < count; i++) {
            const int32_t id = ids[i];
            size_t at = i;
            for (; at >= gap && ranks_before(best, id, ids[at - gap]); at -= gap) ids[at] = ids[at - gap];
            ids[at] = id;
        }
    }
}

void pt_pick(pt_cpu *cpu, const pt_picker *picker, const pt_matrix *matrix, const float *norm,
             size_t tokens) {
    const uint64_t begin = pt_span_begin();
    const size_t units = matrix->rows;
    const scratch s = lay_out(&(pt_arena){.base = picker->scratch}, units, matrix->cols, tokens);
    pt_multiply(cpu, matrix, picker->normed, norm, tokens, s.multiply, s.raw);

    memset(s.best, 0, units * sizeof *s.best);
    for (size_t t = 0; t < tokens; t++) {
        float *raw = s.raw + t * pt_round_up(units, PT_PANEL), *scores = picker->scores + t * units;
        bool *mask = picker->mask ? picker->mask + t * units : NULL;
        if (picker->top_k) keep_top(raw, units, picker->top_k, scores);
        else
            for (size_t u = 0; u < units; u++) scores[u] = raw[u] > 0 ? raw[u] : 0;
        for (size_t u = 0; u < units; u++) s.best[u] = scores[u] > s.best[u] ? scores[u] : s.best[u];
        for (size_t u = 0; mask && u < units; u++) mask[u] = scores[u] > 0;
    }

    int32_t *ids = picker->units->ids;
    size_t count = 0;
    for (size_t u = 0; u < units; u++) {
        ids[count] = (int32_t)u;
        count += s.best[u] > 0;
    }
    picker->units->count = count;
    if (picker->ranked) rank(ids, count, s.best);
    pt_span_end(begin, PT_SPAN_SELECT, 0, tokens);
}
