/* What selectors compute: a router's experts, and a predictor's neurons. */
#include <math.h>
#include <string.h>

#include "ffn/activation.h"
#include "kernels/matrix.h"
#include "os.h"
#include "timeline.h"

typedef struct {
    float *raw;     /* [tokens, units padded] */
    float *reduced; /* [tokens, hidden padded]: the result of a predictor's first matrix */
    float *best;    /* [units], the highest score over the tokens */
    float *merits;  /* [units], of one token's experts */
    void *multiply;
} scratch;

static scratch lay_out(pt_arena *arena, size_t units, size_t hidden, size_t tokens) {
    scratch s;
    s.raw = pt_take(arena, tokens * pt_padded(units) * sizeof(float));
    s.reduced = pt_take(arena, tokens * pt_padded(hidden) * sizeof(float));
    s.best = pt_take(arena, units * sizeof(float));
    s.merits = pt_take(arena, units * sizeof(float));
    s.multiply = pt_take(arena, pt_multiply_bytes(hidden, tokens));
    return s;
}

static scratch scratch_of(const pt_selection *selection, size_t tokens) {
    return lay_out(&(pt_arena){.base = selection->scratch}, selection->unit_count, selection->hidden, tokens);
}

size_t pt_select_bytes(size_t unit_count, size_t hidden, size_t max_tokens) {
    pt_arena arena = {0};
    lay_out(&arena, unit_count, hidden, max_tokens);
    return arena.used;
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

/* Fills the mask and the list from the scores. */
static void list_units(const pt_selection *selection, size_t tokens, float *restrict best) {
    const size_t units = selection->unit_count;
    memset(best, 0, units * sizeof *best);
    for (size_t t = 0; t < tokens; t++) {
        const float *scores = selection->scores + t * units;
        bool *restrict mask = selection->mask ? selection->mask + t * units : NULL;
        for (size_t u = 0; u < units; u++) best[u] = fabsf(scores[u]) > best[u] ? fabsf(scores[u]) : best[u];
        if (mask)
            for (size_t u = 0; u < units; u++) mask[u] = scores[u] > 0;
    }
    int32_t *ids = selection->units->ids;
    size_t count = 0;
    for (size_t u = 0; u < units; u++) {
        ids[count] = (int32_t)u;
        count += best[u] > 0;
    }
    selection->units->count = count;
    if (selection->ranked) rank(ids, count, best);
}

static size_t highest_of(const float *keys, size_t count) {
    size_t top = 0;
    for (size_t i = 1; i < count; i++)
        if (keys[i] > keys[top]) top = i;
    return top;
}

/* Under a sigmoid, the logits become the weights. */
static void find_merits(const pt_kernels *kernels, const pt_router *router, float *logits, float *merits) {
    const size_t experts = router->matrix.rows;
    for (size_t e = 0; router->biases && e < experts; e++) logits[e] += router->biases[e];
    if (router->selection_biases) kernels->sigmoid(logits, pt_padded(experts));
    memcpy(merits, logits, experts * sizeof *merits);
    for (size_t e = 0; router->selection_biases && e < experts; e++) merits[e] += router->selection_biases[e];
}

/* `totals` is room for a float for each group. */
static void drop_lesser_groups(const pt_router *router, float *merits, float *totals) {
    const size_t size = router->matrix.rows / router->groups;
    for (size_t g = 0; g < router->groups; g++) {
        float *own = merits + g * size;
        const size_t top = highest_of(own, size);
        const float best = own[top];
        own[top] = -INFINITY;
        totals[g] = best + own[highest_of(own, size)];
        own[top] = best;
    }
    for (size_t taken = 0; taken < router->chosen_groups; taken++)
        totals[highest_of(totals, router->groups)] = -INFINITY;
    for (size_t g = 0; g < router->groups; g++)
        for (size_t e = 0; totals[g] > -INFINITY && e < size; e++) merits[g * size + e] = -INFINITY;
}

/* Ties go to the lowest id. `unchosen` is room for a float for each expert. */
static void keep_top(const pt_router *router, const float *logits, const float *merits, float *unchosen,
                     float *scores) {
    const size_t experts = router->matrix.rows;
    const bool sigmoid = router->selection_biases;
    const float highest = merits[highest_of(merits, experts)];
    float chosen = 0, least_assured = INFINITY;
    memcpy(unchosen, merits, experts * sizeof *unchosen);
    memset(scores, 0, experts * sizeof *scores);
    for (size_t taken = 0; taken < router->top_k; taken++) {
        const size_t top = highest_of(unchosen, experts);
        if (taken < router->assured) least_assured = merits[top];
        chosen += scores[top] = sigmoid ? logits[top] : expf(logits[top] - highest);
        unchosen[top] = -INFINITY;
    }
    float total = sigmoid && !router->renormalise ? 1 : chosen;
    for (size_t e = 0; e < experts && !sigmoid && !router->renormalise; e++) total += expf(unchosen[e] - highest);
    const float runner_up = unchosen[highest_of(unchosen, experts)];
    for (size_t e = 0; e < experts; e++) {
        if (scores[e] == 0) continue;
        const float lead = (merits[e] - runner_up) / (sigmoid ? scores[e] : 1);
        const float worth = (float)router->top_k * scores[e] / chosen * lead;
        const bool left_out = merits[e] < least_assured && worth < router->slack * (1 - router->resident[e]);
        const float scale = router->scale * (router->expert_scales ? router->expert_scales[e] : 1);
        scores[e] = left_out ? 0 : scores[e] / total * scale;
    }
}

void pt_route(pt_cpu *cpu, const pt_selection *selection, const pt_router *router, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    const size_t experts = selection->unit_count;
    const scratch s = scratch_of(selection, tokens);
    pt_multiply(cpu, &router->matrix, selection->normed, &router->norm, tokens, s.multiply, s.raw, pt_padded(experts));
    for (size_t t = 0; t < tokens; t++) {
        float *logits = s.raw + t * pt_padded(experts);
        find_merits(pt_cpu_kernels(cpu), router, logits, s.merits);
        if (router->chosen_groups < router->groups) drop_lesser_groups(router, s.merits, s.best);
        keep_top(router, logits, s.merits, s.best, selection->scores + t * experts);
    }
    list_units(selection, tokens, s.best);
    pt_span_end(begin, PT_SPAN_SELECT, 0, tokens);
}

static pt_matrix of_expert(pt_matrix matrix, size_t expert) {
    matrix.data += expert * pt_padded(matrix.rows) / PT_PANEL * pt_panel_bytes(matrix.type, matrix.cols);
    return matrix;
}

/* s->raw = one expert's estimates, without their biases. */
static void estimate(pt_cpu *cpu, const pt_predictor *p, size_t expert, const float *x, size_t tokens,
                     const scratch *s) {
    const pt_norm *norm = &p->norm;
    if (p->first.data) {
        const pt_matrix first = of_expert(p->first, expert);
        pt_multiply(cpu, &first, x, norm, tokens, s->multiply, s->reduced, pt_padded(first.rows));
        for (size_t t = 1; t < tokens; t++)
            memmove(s->reduced + t * first.rows, s->reduced + t * pt_padded(first.rows), first.rows * sizeof(float));
        x = s->reduced;
        norm = NULL;
    }
    const pt_matrix second = of_expert(p->second, expert);
    pt_multiply(cpu, &second, x, norm, tokens, s->multiply, s->raw, pt_padded(second.rows));
}

static void score(pt_cpu *cpu, const pt_predictor *p, size_t expert, float scale, float *restrict z,
                  float *restrict scores) {
    const size_t width = p->second.rows, first = expert * width;
    for (size_t n = 0; n < width; n++) z[n] += p->biases[first + n];
    if (p->floors) {
        pt_activate_gate(pt_cpu_kernels(cpu), p->activation, z, pt_padded(width));
        for (size_t n = 0; n < width; n++) z[n] = fabsf(scale * z[n]) - p->floors[first + n];
    }
    pt_cpu_kernels(cpu)->activate(PT_RELU, z, pt_padded(width));
    if (p->order)
        for (size_t n = 0; n < width; n++) scores[first + n] = z[p->order[first + n]];
    else memcpy(scores + first, z, width * sizeof *z);
}

void pt_predict(pt_cpu *cpu, const pt_selection *selection, const pt_predictor *p, size_t tokens) {
    const uint64_t begin = pt_span_begin();
    const size_t units = selection->unit_count, width = p->second.rows, experts = units / width;
    const size_t step = experts == 1 ? tokens : 1; /* routed tokens have few experts in common */
    const scratch s = scratch_of(selection, tokens);
    if (experts > 1) memset(selection->scores, 0, tokens * units * sizeof(float));
    for (size_t expert = 0; expert < experts; expert++) {
        for (size_t first = 0; first < tokens; first += step) {
            if (experts > 1 && p->scales[first * experts + expert] == 0) continue;
            estimate(cpu, p, expert, selection->normed + first * selection->hidden, step, &s);
            for (size_t t = first; t < first + step; t++)
                score(cpu, p, expert, p->scales[t * experts + expert], s.raw + (t - first) * pt_padded(width),
                      selection->scores + t * units);
        }
    }
    list_units(selection, tokens, s.best);
    pt_span_end(begin, PT_SPAN_SELECT, 0, tokens);
}
