"""The activation functions, in NumPy."""

import numpy as np

from pinfer_tune.model.spec import Activation
from pinfer_tune.model.weight_types import Floats

_LIMIT, _SLOPE = np.float32(7), np.float32(1.702)  # of the clamped SwiGLU


def activate(activation: Activation, x: Floats, threshold: float = 0) -> Floats:
    """`threshold` is FATReLU's. GELU is in its tanh form, which is within 5e-4 of the exact one."""
    if activation in ("relu", "drelu"):
        activated: Floats = np.maximum(x, np.float32(0))
    elif activation == "clamped_swiglu":
        activated = activate("silu", np.minimum(x, _LIMIT) * _SLOPE) / _SLOPE
    else:
        inner = x / 2 if activation == "silu" else 0.79788456 * (x + 0.044715 * x * x * x)
        activated = x * (1 + np.tanh(inner)) / 2
    return activated * (np.abs(activated) > threshold) if threshold else activated


def activate_up(activation: Activation, up: Floats) -> Floats:
    """What becomes of the result of a gated FFN's up matrix."""
    if activation == "clamped_swiglu":
        return np.clip(up, -_LIMIT, _LIMIT) + 1
    return np.maximum(up, 0) if activation == "drelu" else up
