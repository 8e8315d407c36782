/* Chooses TOP_K of EXPERTS for each token, the best first. pt_router, in csrc/pinfer.h, gives the rule. */

#include "activation.h"
#include "choice.h"

#define PASSED_OVER (-1e30f)

typedef struct {
    int groups, chosen_groups, renormalise;
    float scale;
} Router;

/* How many come before this one. Of two that are equal, the first does. */
FUNCTION int rank_of(LOCAL const float *values, int count, int own) {
    const float value = values[own];
    int rank = 0;
#pragma unroll 16
    for (int other = 0; other < count; other++) rank += values[other] > value || (values[other] == value && other < own);
    return rank;
}

FUNCTION float best_two(LOCAL const float *merits, int count) {
    float best = PASSED_OVER, second = PASSED_OVER;
    for (int i = 0; i < count; i++) second = fmax(second, fmin(best, merits[i])), best = fmax(best, merits[i]);
    return best + second;
}

/* Groups: [tokens]. With selection biases the weights are sigmoids, and otherwise a softmax. */
KERNEL route(Router r, GLOBAL const float *logits, GLOBAL const float *selection_biases,
             GLOBAL const float *expert_scales, GLOBAL Choice *choices) {
    GROUP_ARRAY float merits[EXPERTS], scores[EXPERTS], totals[EXPERTS];
    GROUP_ARRAY int chosen[TOP_K];
    for (int expert = ITEM; expert < EXPERTS; expert += GROUP) {
        const float logit = logits[(size_t)GROUP_X * EXPERTS + expert];
        scores[expert] = selection_biases ? sigmoid(logit) : logit;
        merits[expert] = selection_biases ? scores[expert] + selection_biases[expert] : logit;
        if (expert < TOP_K) chosen[expert] = expert; /* so that even NaNs choose real experts */
    }
    BARRIER();
#if GROUPED
    const int size = EXPERTS / r.groups;
    for (int group = ITEM; group < r.groups; group += GROUP) totals[group] = best_two(merits + group * size, size);
    BARRIER();
    for (int expert = ITEM; expert < EXPERTS; expert += GROUP)
        if (rank_of(totals, r.groups, expert / size) >= r.chosen_groups) merits[expert] = PASSED_OVER;
    BARRIER();
#endif
    for (int expert = ITEM; expert < EXPERTS; expert += GROUP) {
        const int rank = rank_of(merits, EXPERTS, expert);
        if (rank < TOP_K && merits[expert] == merits[expert]) chosen[rank] = expert;
    }
    BARRIER();
    for (int expert = ITEM; expert < EXPERTS; expert += GROUP)
        totals[expert] = selection_biases ? scores[expert] : exp(scores[expert] - scores[chosen[0]]);
    BARRIER();
    for (int k = ITEM; k < TOP_K; k += GROUP) {
        float total = 0;
        if (r.renormalise) for (int i = 0; i < TOP_K; i++) total += totals[chosen[i]];
        else if (selection_biases) total = 1;
        else for (int expert = 0; expert < EXPERTS; expert++) total += totals[expert];
        Choice choice;
        choice.expert = chosen[k];
        choice.weight = totals[choice.expert] / total * r.scale * (expert_scales ? expert_scales[choice.expert] : 1);
        choices[GROUP_X * TOP_K + k] = choice;
    }
}
