/* Rotary positions, which both kinds of attention use. */
#ifndef PT_ROTARY_H
#define PT_ROTARY_H

#include <math.h>

#include "cpu.h"

/* The turns of a step's tokens. All the layers of one shape need the same ones. */
typedef struct {
    pt_rotary rotary;
    float *table; /* [max_tokens, 2, pairs]: cosines, then sines */
    size_t position, tokens;
} pt_turns;

/* An item is a token. */
static inline void pt_fill_turns(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    const pt_turns *turns = context;
    const pt_rotary *rotary = &turns->rotary;
    for (size_t t = begin; t < end; t++) {
        for (size_t i = 0; i < rotary->pairs; i++) {
            const float angle = (float)(turns->position + t) * rotary->frequencies[i];
            turns->table[2 * t * rotary->pairs + i] = cosf(angle) * rotary->scale;
            turns->table[(2 * t + 1) * rotary->pairs + i] = sinf(angle) * rotary->scale;
        }
    }
}

static inline void pt_find_turns(pt_cpu *cpu, pt_turns *turns, size_t position, size_t tokens) {
    if (turns->position == position && turns->tokens == tokens) return;
    turns->position = position;
    turns->tokens = tokens;
    pt_parallel(cpu, tokens, pt_fill_turns, turns);
}

/* Turns the first 2 * pairs values. A pair's two values are neighbours, or else `pairs` apart. */
static inline void pt_rotate(const pt_turns *turns, size_t token, bool neighbours, float *restrict x) {
    const size_t pairs = turns->rotary.pairs, step = neighbours ? 2 : 1, apart = neighbours ? 1 : pairs;
    const float *cosines = turns->table + 2 * token * pairs, *sines = cosines + pairs;
    for (size_t i = 0; i < pairs; i++) {
        const float a = x[i * step], b = x[i * step + apart];
        x[i * step] = a * cosines[i] - b * sines[i];
        x[i * step + apart] = b * cosines[i] + a * sines[i];
    }
}

#endif
