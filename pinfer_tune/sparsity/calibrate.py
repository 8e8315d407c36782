"""Fits lossy selectors to a store, a layer at a time, and writes a calibration for each."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.calibration import SCHEMA_VERSION
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.sequence import Step
from pinfer_tune.hooks.selector import LossySelector, Threshold, predictor_bytes
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.sparsity.sample import LayerWeights, Recorded, Sample
from pinfer_tune.sparsity.scores import Mask, Scores, score
from pinfer_tune.store.store import Store
from pinfer_tune.system.archive import write_archive
from pinfer_tune.system.progress import Reporter

# A ReLU's useful levels lie close together, near the top.
LEVELS = np.array([0, *range(10, 70, 5), *range(70, 90, 2), *range(90, 100)]) / 100
_CURVES = ("damage", "touched", "recall", "precision")


class Recording:
    """Keeps every layer's inputs in a file, since their size grows with the model and the text."""

    def __init__(self, store: Store, tokens: int, file: BinaryIO) -> None:
        self.store, self._file, self._tokens = store, file, tokens
        # A token's row holds its input and its experts' scales, in float32.
        self._row_bytes = [4 * (layout.hidden + layout.experts) for layout in store.packing.layouts]
        self._starts = [*accumulate((tokens * size for size in self._row_bytes), initial=0)]

    def fill(self, engine: Engine, tokens: Sequence[int], reporter: Reporter) -> None:
        done = 0

        def keep(layer: int, step: Step) -> None:
            task, count = engine.ffn.layers[layer].task, len(step.tokens)
            self._file.seek(self._starts[layer] + done * self._row_bytes[layer])
            self._file.write(np.hstack([task.inputs[:count], task.scales[:count]]).tobytes())

        engine.ffn.after_layer = keep
        with reporter.task("Recording inputs") as update:
            for count in engine.read(tokens):
                done += count
                update(done / len(tokens))
        engine.ffn.after_layer = None

    def layer(self, layer: int) -> Recorded:
        size = self._row_bytes[layer] * self._tokens
        self._file.seek(self._starts[layer])
        rows = np.frombuffer(self._file.read(size), np.float32).reshape(self._tokens, -1)
        return Recorded(*np.hsplit(rows, [self.store.architecture.hidden]))


def _fired(weights: LayerWeights, sample: Sample) -> Mask:
    sizes = np.abs(sample.values) * sample.by_row(sample.down_norms)
    fired: Mask = sizes > (0 if weights.model.rectified else np.median(sizes, 1, keepdims=True))
    return fired


def _share_of_bytes_read(
    selector: LossySelector, weights: LayerWeights, passed: float, kept: float
) -> float:
    layout = weights.layout
    if isinstance(selector, Threshold):
        return (1 + layout.gated * passed + kept) / (2 + layout.gated)
    return kept + predictor_bytes(selector, layout) / layout.layer_bytes


def _sweep(
    selector: LossySelector, weights: LayerWeights, sample: Sample, scores: Scores
) -> tuple[NDArray[np.float64], NDArray[np.float64], Floats]:
    """For each level: its point on each curve, its cuts, and the skipped neurons' mean factors."""
    fired = _fired(weights, sample)
    firing, whole = np.count_nonzero(fired), sample.output(sample.values) + sample.bias_sketch
    curves, cuts = np.zeros((len(LEVELS), len(_CURVES))), np.zeros((len(LEVELS), 2))
    factors = np.zeros((len(LEVELS), *sample.down_norms.shape), np.float32)
    curves[0] = 0, 1, 1, firing / fired.size
    for index, level in enumerate(LEVELS[1:], 1):
        cuts[index], passed, kept = scores.cut(level)
        lost = sample.values * ~kept
        errors = np.linalg.norm(sample.output(lost), axis=1)
        relative = errors / (np.linalg.norm(whole, axis=1) + 1e-30)
        count, found = np.count_nonzero(kept), np.count_nonzero(kept & fired)
        curves[index] = (
            np.mean(errors**2 if weights.model.transformer else relative),
            _share_of_bytes_read(
                selector, weights, np.count_nonzero(passed) / kept.size, count / kept.size
            ),
            found / firing if firing else 1,
            found / count if count else 1,
        )
        factors[index] = [lost[rows].sum(axis=0) / len(whole) for rows in sample.rows]
    return curves, cuts, factors


def _calibrate_layer(
    selectors: Sequence[LossySelector], weights: LayerWeights, recorded: Recorded
) -> list[dict[str, NDArray[Any]]]:
    """Each selector's arrays for one layer."""
    sample, factors = Sample.of(weights, recorded), []
    results: list[dict[str, NDArray[Any]]] = []
    for selector in selectors:
        scores = score(selector, weights, recorded, sample)
        curves, cuts, skipped = _sweep(selector, weights, sample, scores)
        units = scores.units.reshape(2, -1)
        results.append({"curves": curves, "cuts": cuts, "units": units, **scores.arrays})
        factors.append(skipped)
    stacked = np.stack(factors)
    means = np.zeros((len(selectors), len(LEVELS), weights.layout.hidden), np.float32)
    for expert in range(weights.layout.experts):
        for ids, part in weights.slabs(expert):
            means += stacked[:, :, expert, ids] @ part.down
    return [arrays | {"means": mean} for arrays, mean in zip(results, means, strict=True)]


def write_calibrations(
    recording: Recording, paths: Mapping[Path, LossySelector], reporter: Reporter
) -> None:
    store, selectors = recording.store, list(paths.values())
    layers, curves = len(store.architecture.layers), []
    with ExitStack() as stack:
        update = stack.enter_context(reporter.task("Calibrating selectors"))
        adders = [stack.enter_context(write_archive(path, SCHEMA_VERSION)) for path in paths]
        for layer in range(layers):
            results = _calibrate_layer(
                selectors, LayerWeights(store, layer), recording.layer(layer)
            )
            curves.append([arrays.pop("curves") for arrays in results])
            for add, arrays in zip(adders, results, strict=True):
                for name, array in arrays.items():
                    add(f"{layer}.{name}", array)
            update((layer + 1) / layers)
        by_selector = np.transpose(curves, (1, 3, 0, 2))
        for add, selector, own in zip(adders, selectors, by_selector, strict=True):
            named = {"weights": store.manifest.weights, "selector": selector.name, "levels": LEVELS}
            for name, value in (named | dict(zip(_CURVES, own, strict=True))).items():
                add(name, value)
