"""An FFN layer in double precision, on inputs rounded as the quantised kernels round them."""

import numpy as np

from pinfer_tune.measure.checking import relative_error
from pinfer_tune.model.activations import activate
from pinfer_tune.model.weight_types import BLOCK

TIGHT = 1e-5  # a relative error that leaves room for single-precision sums, and for nothing else


def dequantised(values, quant):
    """[rows, columns], with each 32 columns rounded to 255 levels between their extremes."""
    values = np.asarray(values, np.float32)
    if quant in ("f16", "bf16"):
        return values.astype(float)
    rows, columns = values.shape
    blocks = np.pad(values, ((0, 0), (0, -columns % BLOCK))).reshape(rows, -1, BLOCK)
    steps = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(127)
    levels = np.round(blocks * (1 / np.where(steps > 0, steps, np.float32(1))))
    return (levels * steps.astype(float)).reshape(rows, -1)[:, :columns]


def _scales(layout, task):
    return task.scales[: task.tokens].repeat(layout.expert_neurons, axis=1)


def expected_activations(layout, weights, task):
    """[tokens, neurons], for a task with no biases, threshold or floors; 0 where one is skipped."""
    x = dequantised(task.inputs[: task.tokens], layout.gate_quant)
    values = activate(layout.activation, x @ (weights.gate if layout.gated else weights.up).T)
    if layout.gated:
        x = dequantised(task.inputs[: task.tokens], layout.quant)
        values *= np.maximum(x @ weights.up.T, 0 if layout.activation == "drelu" else -np.inf)
    if task.mask is not None:
        values *= task.mask[: task.tokens]
    return values * (_scales(layout, task) != 0)


def expected_outputs(layout, weights, task, activations):
    """Give it the kernels' own activations: a last bit of difference can round to another level."""
    factors = activations[: task.tokens].astype(np.float32) * _scales(layout, task)
    rounded = layout.down_quant if layout.record == "tile" else "f16"  # neurons' stay as floats
    return dequantised(factors, rounded) @ weights.down


def kernel_error(layout, records, task):
    """The larger relative error of the two halves of a task that the native backend has run."""
    weights = layout.unpack(records)
    pairs = (
        (task.activations, expected_activations(layout, weights, task)),
        (task.outputs, expected_outputs(layout, weights, task, task.activations)),
    )
    return max(relative_error(found[: task.tokens], expected) for found, expected in pairs)
