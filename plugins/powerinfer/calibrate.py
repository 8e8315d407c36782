"""Fits each layer's predictor, and finds the thresholds that a quality budget allows.

The weights are read once. Beside the calibration text, held-out text passes through the layers in
one run for each of some levels of skipping, so each level's KL is that of the model as exported.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import BinaryIO

import numpy as np
from pinfer_tune.plugins.powerinfer.container import size_bytes
from pinfer_tune.plugins.powerinfer.describe import padded_neurons
from pinfer_tune.plugins.powerinfer.forward import Forward, Run
from pinfer_tune.plugins.powerinfer.predictor import Predictor, kept
from pinfer_tune.plugins.powerinfer.weights import vector

from pinfer_tune.measure.quality import kl_divergence
from pinfer_tune.model.weight_types import Floats, Precision
from pinfer_tune.sparsity.sample import LayerWeights, Recorded, Sample
from pinfer_tune.store.store import Store
from pinfer_tune.system.errors import RunError
from pinfer_tune.system.progress import Update

# A level's damage, over the KL budget: the squared share of the residual that all layers may lose.
_DAMAGES = 3.0 ** np.arange(-5, 2)
_LOGIT_TOKENS = 32  # at a time, since every run has a whole vocabulary for each


@dataclass(frozen=True)
class Goal:
    calibration: Sequence[int]
    evaluation: Sequence[int]
    context: int
    max_kl: float
    exempt: set[int]  # layers that skip nothing
    precision: Precision  # of the predictors
    neuron_bytes: int  # that skipping a neuron saves, which is what a predictor must earn back


class Shelf:
    """Every layer's predictor, in a file, since they come to a gigabyte for a 7B."""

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
    """Also gives each neuron's score and damage, for tokens that had no part in the fit."""
    model, weights, name = store.architecture, LayerWeights(store, layer), f"{layer}.ffn_norm"
    assert model.transformer
    recorded = Recorded(forward.norm(run, name), np.ones((len(run.state), 1), np.float32))
    held, real = recorded.held_out, slice(model.main_ffn.neurons)
    gate, biases = weights.gate(0)[real], weights.gate_bias[real]
    if model.transformer.layer_norm:
        biases = biases + gate @ vector(store, f"{name}_bias")
    gate *= vector(store, name)
    if model.transformer.layer_norm:  # a centred row ignores the residual's mean, as the norm does
        gate -= gate.mean(axis=1, keepdims=True)
    predictor = Predictor.fit(gate, biases, forward.normalised(run)[~held], run.state[~held])
    sample, residuals = Sample.of(weights, recorded), run.state[held]
    lost = (sample.values * sample.down_norms)[:, real] ** 2
    damages = lost / ((residuals**2).sum(axis=1, keepdims=True) + 1e-30) / len(residuals)
    return predictor, predictor.scores(residuals), damages


def _cuts(
    scores: Floats, damages: Floats, allowed: Sequence[float], least_skipped: float
) -> list[float | None]:
    """The highest cut within each allowance, or None where that skips too little to pay."""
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


def calibrate(store: Store, goal: Goal, shelf: Shelf, update: Update) -> Calibrated:
    """The level that skips most within the budget; failing that, the one that skips nothing."""
    model, forward = store.architecture, Forward(store, goal.context)
    width = padded_neurons(model)
    allowed = [damage * goal.max_kl / len(model.layers) for damage in _DAMAGES if goal.max_kl]
    start = forward.embed(goal.evaluation)
    reference, whole, *levels = (Run(start.copy(), not i) for i in range(2 + len(allowed)))
    fitting = [Run(forward.embed(goal.calibration), False)] if levels else []
    runs = [reference, whole, *levels, *fitting]
    cuts: list[list[float | None]] = [[None] * len(model.layers) for _ in (whole, *levels)]
    skipped = [0.0] * len(cuts)

    for layer in range(len(model.layers)):
        forward.attend(layer, runs)
        if fitting and layer not in goal.exempt:
            predictor, scores, damages = _fit(store, layer, forward, fitting[0])
            shelf.put(layer, predictor)
            cost = size_bytes(goal.precision, 2 * len(predictor.sizes) * (model.hidden + width))
            found = _cuts(
                scores, damages, allowed, cost / goal.neuron_bytes / model.main_ffn.neurons
            )
            for level, (run, cut) in enumerate(zip(levels, found, strict=True), 1):
                if cut is not None:
                    cuts[level][layer] = cut
                    fc1, fc2 = predictor.matrices(cut, model.main_ffn.neurons, width)
                    run.kept = kept(fc1, fc2, goal.precision, run.state)
                    skipped[level] += float(1 - run.kept[:, : model.main_ffn.neurons].mean()) / len(
                        model.layers
                    )
        forward.ffn(layer, runs)
        for run in levels:
            run.kept = None
        update((layer + 1) / (len(model.layers) + 1))

    kls = _divergences(forward, reference, [whole, *levels])
    if not np.isfinite(kls[0]):
        raise RunError("the model gives NaN on the held-out text")
    results = list(map(Calibrated, cuts, kls, skipped))
    within = [result for result in results if result.kl <= goal.max_kl]
    return max(within or results[:1], key=lambda result: result.skipped)
