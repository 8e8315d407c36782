"""Scores a sample's neurons as a selector would, and finds the cuts that skip a given share."""

from dataclasses import dataclass, field
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.hooks.selector import LossySelector, Predictor, Threshold, stage_shapes
from pinfer_tune.model.activations import activate
from pinfer_tune.model.blocks import to_panels
from pinfer_tune.model.weight_types import Bytes, Floats, dequantise, quantise
from pinfer_tune.sparsity.sample import LayerWeights, Recorded, Sample, thin_out
from pinfer_tune.system.errors import RunError

Mask = NDArray[np.bool_]

_MOST_FOR_CUTS = 1 << 18
_TINY = np.float32(1e-12)


@dataclass(frozen=True)
class Scores:
    """A neuron is kept if `first` is above the first cut, and then `second` above the second."""

    first: Floats  # [rows, width]
    second: Floats | None
    at_first: float  # the share of the skipped neurons that the first cut takes
    units: Floats  # [2, experts, width]: what a cut of 1 means to the engine
    arrays: dict[str, Floats | Bytes] = field(default_factory=dict)  # a predictor's

    def cut(self, level: float) -> tuple[tuple[float, float], Mask, Mask]:
        """The two cuts, and the neurons that are left after each."""
        step = self.first.size // _MOST_FOR_CUTS | 1  # odd, so that it meets every column
        some = self.first.ravel()[::step]
        one = float(np.quantile(some, level * self.at_first)) if self.at_first else 0.0
        passed = self.first > one
        if self.second is None or self.at_first == 1:
            return (one, 0.0), passed, passed
        two = float(np.quantile(self.second.ravel()[::step] * (some > one), level))
        return (one, two), passed, passed & (self.second > two)


def _fit_stages(
    predictor: Predictor, weights: LayerWeights, gate: Floats, inputs: Floats
) -> tuple[list[Floats], list[Bytes]]:
    """Each stage's values after quantising, and its panels."""
    shapes = stage_shapes(predictor, weights.layout)
    matrices = [np.asarray(matrix, np.float32) for matrix in predictor.fit(gate, inputs)]
    if [m.shape for m in matrices] != [(stage.rows, cols) for stage, cols in shapes] or not all(
        np.isfinite(matrix).all() for matrix in matrices
    ):
        raise RunError(f"the selector {predictor.name} gave NaN, or other shapes than its stages")
    values, panels = [], []
    for matrix, (stage, cols) in zip(matrices, shapes, strict=True):
        blocks = quantise(matrix, stage.quant)
        values.append(dequantise(blocks, stage.quant)[:, :cols])
        panels.append(to_panels(blocks, stage.quant).ravel())
    return values, panels


def _apply_stages(stages: list[Floats], inputs: Floats) -> Floats:
    return reduce(lambda x, stage: x @ stage.T, stages, inputs)


def _predictor_scores(
    predictor: Predictor, weights: LayerWeights, recorded: Recorded, sample: Sample, units: Floats
) -> Scores:
    model, estimates, panels = weights.model, np.empty_like(sample.gates), []
    biases, errors = np.empty_like(units)
    for expert, rows in enumerate(sample.rows):
        gate, inputs = weights.gate(expert), recorded.to_fit(expert)
        stages, packed = _fit_stages(predictor, weights, gate, inputs)
        misses = thin_out(inputs) @ gate.T - _apply_stages(stages, thin_out(inputs))
        biases[expert] = misses.mean(axis=0) + weights.gate_biases[expert] - model.relu_threshold
        errors[expert] = misses.std(axis=0) + _TINY
        estimates[rows] = _apply_stages(stages, sample.inputs[rows]) + biases[expert]
        panels.append(packed)
    arrays = {
        f"stage{i}": np.concatenate(parts) for i, parts in enumerate(zip(*panels, strict=True))
    }
    arrays["biases"] = biases.ravel()
    if model.rectified:  # in units of its own error, an estimate ranks the chance of firing
        units = np.stack([errors, errors])
    else:
        estimates = np.abs(sample.scales * activate(model.activation, estimates))
    return Scores(estimates / sample.by_row(units[0]), None, 1, units, arrays)


def score(
    selector: LossySelector, weights: LayerWeights, recorded: Recorded, sample: Sample
) -> Scores:
    # Before up is known, its usual size stands in for it.
    sizes = np.stack([sample.down_norms * sample.up_sizes, sample.down_norms])
    units: Floats = np.reciprocal(sizes + _TINY)
    if not isinstance(selector, Threshold):
        return _predictor_scores(selector, weights, recorded, sample, units)
    first = np.abs(sample.gates) * sample.by_row(sizes[0])
    return Scores(first, np.abs(sample.values) * sample.by_row(sizes[1]), selector.at_gate, units)
