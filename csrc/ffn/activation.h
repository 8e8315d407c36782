/* The activations of a gate and of up, in place, on a multiple of 8 values. The twin of this file
 * is model/activations.py. */
#ifndef PT_ACTIVATION_H
#define PT_ACTIVATION_H

#include "kernels/kernels.h"

#define PT_SWIGLU_LIMIT 7.0f
#define PT_SWIGLU_SLOPE 1.702f

static inline void pt_activate_gate(const pt_kernels *kernels, pt_activation activation, float *x, size_t count) {
    if (activation != PT_CLAMPED_SWIGLU) {
        kernels->activate(activation, x, count);
        return;
    }
    for (size_t i = 0; i < count; i++) x[i] = PT_SWIGLU_SLOPE * (x[i] > PT_SWIGLU_LIMIT ? PT_SWIGLU_LIMIT : x[i]);
    kernels->activate(PT_SILU, x, count);
    for (size_t i = 0; i < count; i++) x[i] *= 1 / PT_SWIGLU_SLOPE;
}

static inline void pt_activate_up(const pt_kernels *kernels, pt_activation activation, float *x, size_t count) {
    if (activation == PT_DRELU) kernels->activate(PT_RELU, x, count);
    if (activation != PT_CLAMPED_SWIGLU) return;
    for (size_t i = 0; i < count; i++) {
        const float below = x[i] > PT_SWIGLU_LIMIT ? PT_SWIGLU_LIMIT : x[i];
        x[i] = (below < -PT_SWIGLU_LIMIT ? -PT_SWIGLU_LIMIT : below) + 1;
    }
}

#endif
