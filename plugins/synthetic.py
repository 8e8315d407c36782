"""The built-in workloads: ReLU FFN layers with made-up weights, replayed on made-up inputs.

Every input shares one direction, and each gate row leans against it by its own amount. That
sets how often the neuron fires, while which neurons fire for a token comes from the real product.
Neurons are in order of frequency. As in a real ReLU model, 3 to 6% fire, and the busiest fifth
carry about 80% of the activations.
"""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from pinfer_tune.hooks.registry import hookimpl
from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.spec import LayerSpec, ModelSpec
from pinfer_tune.model.weight_types import BLOCK, Floats
from pinfer_tune.system.memo import digest

NAME = "builtin"
WORKLOAD = ModelSpec(
    NAME,
    layers=(LayerSpec(None, Ffn(8192)),) * 12,
    hidden=1024,
    activation="relu",
    replay_tokens=768,
    synthetic=True,
)
WORKLOADS = {NAME: WORKLOAD, "builtin-small": replace(WORKLOAD, layers=WORKLOAD.layers[:4])}

_RECIPE = 1  # raise it with any change to the numbers, so that older stores are not reused
_DENSITIES = (0.03, 0.06)  # of the first layer and the last
_SPREAD = 1.1  # of the leanings, in standard deviations of a gate's product
_TOKEN_CORRELATION, _LAYER_CORRELATION = 0.6, 0.95
_PARTS = ("inputs", "direction", "gate", "up", "down")


class SyntheticWeights:
    thread_safe = True

    def __init__(self, model: ModelSpec) -> None:
        self._model, self._layers, self._width = model, len(model.layers), model.main_ffn.neurons
        self.identity = digest(
            NAME, _RECIPE, self._layers, model.hidden, self._width, model.replay_tokens
        )
        self._direction = np.sign(self._noise(("direction", 0, 0), model.hidden))

    def _noise(self, seed: tuple[str, int, int], *shape: int) -> Floats:
        """Mean 0 and variance 1."""
        generator = np.random.default_rng([_PARTS.index(seed[0]), *seed[1:]])
        return (generator.random(shape, np.float32) - np.float32(0.5)) * np.float32(math.sqrt(12))

    @cached_property
    def _inputs(self) -> Floats:
        """Like a residual stream, they change little between layers, and more between tokens."""
        model = self._model
        x = self._noise(("inputs", 0, 0), model.replay_tokens, self._layers, model.hidden)
        for axis, kept in enumerate((_TOKEN_CORRELATION, _LAYER_CORRELATION)):
            steps = np.moveaxis(x, axis, 0)
            for index in range(1, len(steps)):
                steps[index] = kept * steps[index - 1] + math.sqrt(1 - kept**2) * steps[index]
        x += self._direction
        return x.reshape(model.replay_tokens, -1)

    def _leanings(self, layer: int, neurons: range) -> Floats:
        from statistics import NormalDist

        quantile = NormalDist().inv_cdf
        density = float(np.interp(layer, [0, max(self._layers - 1, 1)], _DENSITIES))
        centre = quantile(density) * math.hypot(1, _SPREAD)
        ranks = [quantile(1 - (neuron + 0.5) / self._width) for neuron in neurons]
        return np.array([centre + _SPREAD * rank for rank in ranks], np.float32)

    def _neurons(self, layer: int, part: str, neurons: range) -> Floats:
        """[neurons, hidden]. Each block has its own seed, so any range gives the same values."""
        hidden, first = self._model.hidden, neurons.start // BLOCK
        blocks = range(first, math.ceil(neurons.stop / BLOCK))
        rows = np.vstack([self._noise((part, layer, block), BLOCK, hidden) for block in blocks])
        rows = rows[neurons.start - first * BLOCK :][: len(neurons)] / np.float32(math.sqrt(hidden))
        if part == "gate":
            lean = self._leanings(layer, neurons) - (rows * self._direction).sum(axis=1)
            rows += np.outer(lean / hidden, self._direction)
        return rows

    def read(self, name: str, rows: range, cols: range) -> Floats:
        if name == "inputs":
            return self._inputs[rows.start : rows.stop, cols.start : cols.stop]
        layer, _, part = name.split(".")
        if part == "down":
            return self._neurons(int(layer), part, cols).T[rows.start : rows.stop]
        return self._neurons(int(layer), part, rows)[:, cols.start : cols.stop]


class SyntheticReader:
    name = "synthetic"

    def accepts(self, model: str) -> bool:
        return model in WORKLOADS

    def local_files(self, model: str) -> list[Path]:
        return []

    def describe(self, model: str) -> Description:
        return Description(model, WORKLOADS[model])

    def weights(self, description: Description) -> SyntheticWeights:
        return SyntheticWeights(description.architecture)


@hookimpl
def pinfer_tune_readers() -> list[SyntheticReader]:
    return [SyntheticReader()]
