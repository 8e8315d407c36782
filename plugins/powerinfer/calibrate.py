"""Fits each layer's predictor, and finds the thresholds that a quality budget allows.

The weights are read once. Held-out text goes through the layers together with the calibration text,
once for each level of skipping, so each level's KL is that of the model as it would be exported.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import BinaryIO

import numpy as np
from pinfer_tune.plugins.powerinfer.container import size_bytes
from pinfer_tune.plugins.powerinfer.describe import padded_neurons
from pinfer_tune.plugins.powerinfer.forward import Forward, Run, as_powerinfer_computes
from pinfer_tune.plugins.powerinfer.predictor import Predictor, kept

from pinfer_tune.measure.quality import kl_divergence
from pinfer_tune.model.weight_types import Floats, Precision
from pinfer_tune.sparsity.sample import LayerWeights, Recorded, Sample
from pinfer_tune.store.store import Store
from pinfer_tune.system.errors import RunError
from pinfer_tune.system.progress import Update

# Each level's damage, as a multiple of the KL budget. Damage is the squared share of the residual
# that all layers together may lose.
_DAMAGES = 3.0 ** np.arange(-5, 2)
_LOGIT_TOKENS = 32  # at a time, since each token of each run has a whole vocabulary of logits


@dataclass(frozen=True)
class CalibrationGoal:
    calibration: Sequence[int]
    evaluation: Sequence[int]
    context: int
    max_kl: float
    exempt: set[int]  # layers that skip nothing
    precision: Precision  # of the predictors
    neuron_bytes: int  # saved by skipping a neuron; a predictor must save more than its own size


class PredictorFile:
    """Keeps each layer's predictor on disk, since those of a 7B model take a gigabyte."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[int, int] = {}
        self.ranks: dict[int, int] = {}

    def put(self, layer: int, predictor: Predictor) -> None:
        self._offsets[layer], self.ranks[layer] = self._file.tell(), len(predictor.directions)
        for field in fields(predictor):
            np.save(self._file, getattr(predictor, field.name))

    def get(self, layer: int) -> Predictor:
        self._file.seek(self._offsets[layer])
        return Predictor(*(np.load(self._file) for _ in fields(Predictor)))


@dataclass(frozen=True)
class Calibrated:
    cuts: list[float | None]  # by layer; None skips nothing
    kl: float
    skipped: float  # the share of all neurons, on the held-out text


def _fit(store: Store, layer: int, forward: Forward, run: Run) -> tuple[Predictor, Floats, Floats]:
    """Returns the predictor, and each neuron's score and damage on the held-out tokens."""
    model, weights, name = store.architecture, LayerWeights(store, layer), f"{layer}.ffn_norm"
    assert model.transformer
    recorded = Recorded(forward.norm(run, name), np.ones((len(run.state), 1), np.float32))
    held, real = recorded.held_out, slice(model.main_ffn.neurons)
    gate, biases = weights.gate(0)[real], weights.gate_biases[0, real]
    if model.transformer.layer_norm:
        biases = biases + gate @ store.read(f"{name}_bias")[0]
    gate *= store.read(name)[0]
    if model.transformer.layer_norm:  # a centred row ignores the residual's mean, as the norm does
        gate -= gate.mean(axis=1, keepdims=True)
    others = run.state[~held]
    predictor = Predictor.fit(gate, biases, forward.blocks(run.model).normalise(others), others)
    sample, residuals = Sample.of(weights, recorded), run.state[held]
    lost = (sample.values * sample.down_norms)[:, real] ** 2
    damages = lost / ((residuals**2).sum(axis=1, keepdims=True) + 1e-30) / len(residuals)
    return predictor, predictor.scores(residuals), damages


def _cuts(
    scores: Floats, damages: Floats, allowed: Sequence[float], least_skipped: float
) -> list[float | None]:
    """The highest cut for each allowed damage, or None if it saves less than a predictor costs."""
    order = np.argsort(scores, axis=None)
    counts = np.searchsorted(np.cumsum(damages.flat[order], dtype=np.float64), allowed)
    return [
        float(scores.flat[order[count - 1]]) if count > least_skipped * scores.size else None
        for count in counts
    ]


def _divergences(forward: Forward, reference: Run, runs: Sequence[Run]) -> list[float]:
    totals, tokens = np.zeros(len(runs)), len(reference.state)
    for start in range(0, tokens, _LOGIT_TOKENS):
        expected, *found = forward.logits([reference, *runs], slice(start, start + _LOGIT_TOKENS))
        totals += [sum(map(kl_divergence, expected, logits)) for logits in found]
    return [float(total / tokens) for total in totals]


def calibrate(
    store: Store, goal: CalibrationGoal, predictors: PredictorFile, update: Update
) -> Calibrated:
    """Returns the level that skips most within the budget, or else the one that skips nothing."""
    model, forward = store.architecture, Forward(store, goal.context)
    layers, neurons, width = len(model.layers), model.main_ffn.neurons, padded_neurons(model)
    allowed = [damage * goal.max_kl / layers for damage in _DAMAGES if goal.max_kl]
    start, exported = forward.embed(goal.evaluation), as_powerinfer_computes(model)
    reference, whole = Run(start.copy(), model), Run(start.copy(), exported)
    levels = [Run(start.copy(), exported) for _ in allowed]
    fitting = [Run(forward.embed(goal.calibration), exported)] if levels else []
    runs = [reference, whole, *levels, *fitting]
    cuts: list[list[float | None]] = [[None] * layers for _ in (whole, *levels)]
    skipped = [0.0] * len(cuts)

    for layer in range(layers):
        forward.attend(layer, runs)
        if fitting and layer not in goal.exempt:
            predictor, scores, damages = _fit(store, layer, forward, fitting[0])
            predictors.put(layer, predictor)
            cost = size_bytes(goal.precision, 2 * len(predictor.sizes) * (model.hidden + width))
            found = _cuts(scores, damages, allowed, cost / goal.neuron_bytes / neurons)
            for level, (run, cut) in enumerate(zip(levels, found, strict=True), 1):
                if cut is not None:
                    cuts[level][layer] = cut
                    fc1, fc2 = predictor.matrices(cut, neurons, width)
                    run.kept = kept(fc1, fc2, goal.precision, run.state)
                    skipped[level] += float(1 - run.kept[:, :neurons].mean()) / layers
        forward.ffn(layer, runs)
        for run in levels:
            run.kept = None
        update((layer + 1) / (layers + 1))

    kls = _divergences(forward, reference, [whole, *levels])
    if not np.isfinite(kls[0]):
        raise RunError("the model gives NaN on the held-out text")
    results = list(map(Calibrated, cuts, kls, skipped))
    within = [result for result in results if result.kl <= goal.max_kl]
    return max(within or results[:1], key=lambda result: result.skipped)
