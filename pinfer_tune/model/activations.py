"""The activation functions, in NumPy."""

import numpy as np

from pinfer_tune.model.spec import Activation
from pinfer_tune.model.weight_types import Floats


def activate(activation: Activation, x: Floats, threshold: float = 0) -> Floats:
    """`threshold` is FATReLU's. GELU is in its tanh form, which is within 5e-4 of the exact one."""
    if activation in ("relu", "drelu"):
        activated: Floats = np.maximum(x, np.float32(0))
    else:
        inner = x / 2 if activation == "silu" else 0.79788456 * (x + 0.044715 * x * x * x)
        activated = x * (1 + np.tanh(inner)) / 2
    return activated * (np.abs(activated) > threshold) if threshold else activated


def activate_up(activation: Activation, up: Floats) -> Floats:
    """Only dReLU changes the result of a gated FFN's up matrix."""
    return np.maximum(up, 0) if activation == "drelu" else up
