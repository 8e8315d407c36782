/* One neuron, by the formula of Task in hooks/backend.py. */

#include "portable.h"

enum { SILU, RELU, GELU, DRELU, CLAMPED_SWIGLU };

FUNCTION float sigmoid(float x) { return 1 / (1 + exp(-x)); }

FUNCTION float activate(int activation, float x) {
    if (activation == RELU || activation == DRELU) return fmax(x, 0.0f);
    if (activation == CLAMPED_SWIGLU) x = fmin(x, 7.0f);
    const float inner = activation == SILU ? x : activation == GELU ? 1.59576912f * (x + 0.044715f * x * x * x) : 1.702f * x;
    return x * sigmoid(inner);
}

typedef struct {
    int activation, gated, neurons; /* of the whole layer */
    float threshold;
} Rule;

/* Any of them may be null. */
#define RULE_PARAMETERS \
    Rule rule, GLOBAL const float *biases, GLOBAL const float *up_biases, GLOBAL const float *floors, GLOBAL const uchar *mask
#define RULE rule, biases, up_biases, floors, mask

FUNCTION bool is_masked(RULE_PARAMETERS, int token, int neuron) {
    return mask && !mask[(size_t)token * rule.neurons + neuron];
}

/* From the gate's product, or up's where there is no gate. 0 if the neuron is skipped. */
FUNCTION float scaled_activation(RULE_PARAMETERS, int token, int neuron, float scale, float gate) {
    const float a = activate(rule.activation, biases ? gate + biases[neuron] : gate);
    const bool is_small = fabs(a) <= rule.threshold || (floors && fabs(scale * a) <= floors[neuron]);
    return is_small || is_masked(RULE, token, neuron) ? 0 : scale * a;
}

/* What multiplies the neuron's weights in down. */
FUNCTION float down_factor(RULE_PARAMETERS, int neuron, float scaled, float up) {
    if (up_biases) up += up_biases[neuron];
    if (rule.activation == DRELU) up = fmax(up, 0.0f);
    if (rule.activation == CLAMPED_SWIGLU) up = fmin(fmax(up, -7.0f), 7.0f) + 1;
    const float factor = rule.gated ? scaled * up : scaled;
    return floors && fabs(factor) <= floors[rule.neurons + neuron] ? 0 : factor;
}
