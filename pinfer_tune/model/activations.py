"""The activation functions, in NumPy."""

import numpy as np

from pinfer_tune.model.spec import Activation
from pinfer_tune.model.weight_types import Floats


def activate(activation: Activation, x: Floats) -> Floats:
    """GELU is in its tanh form, which is within 5e-4 of the exact one."""
    if activation in ("relu", "drelu"):
        return np.maximum(x, np.float32(0))
    inner = x / 2 if activation == "silu" else 0.79788456 * (x + 0.044715 * x * x * x)
    activated: Floats = x * (1 + np.tanh(inner)) / 2
    return activated
