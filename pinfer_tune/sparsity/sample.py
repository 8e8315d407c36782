"""What one layer's neurons did on recorded inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.activations import activate, activate_up
from pinfer_tune.model.records import Neurons
from pinfer_tune.model.weight_types import Floats, pad
from pinfer_tune.store.store import Store
from pinfer_tune.system.units import round_up

_HELD_OUT, _HELD_OUT_RUN = 256, 16  # tokens; neighbours are alike, so they are held out together
_FEWEST_TO_FIT, _MOST_FOR_SIZES = 64, 256
_SKETCH = 64  # outputs are projected on this many random directions, which keeps their lengths
_SLAB_VALUES = 1 << 20


@dataclass(frozen=True)
class Recorded:
    """A layer's inputs."""

    inputs: Floats  # [tokens, hidden]
    scales: Floats  # [tokens, experts]

    @property
    def held_out(self) -> NDArray[np.bool_]:
        """The tokens left out of fitting: runs all through the text, but not its unusual start."""
        period = max(len(self.inputs) // _HELD_OUT, 2)
        chosen: NDArray[np.bool_] = np.arange(len(self.inputs)) // _HELD_OUT_RUN % period == 1
        return chosen

    def to_fit(self, expert: int) -> Floats:
        """The expert's inputs that are not held out. If it has few, those of the whole layer."""
        own = ~self.held_out & (self.scales[:, expert] != 0)
        inputs: Floats = self.inputs[own if own.sum() >= _FEWEST_TO_FIT else ~self.held_out]
        return inputs


def thin_out(rows: Floats) -> Floats:
    return rows[:: -(-len(rows) // _MOST_FOR_SIZES)]


class LayerWeights:
    """One layer's FFN weights as floats. All of this package lists neurons by original id."""

    def __init__(self, store: Store, layer: int) -> None:
        self.model, self.layout = store.architecture, store.packing.layouts[layer]
        self._originals = store.neuron_order().originals(layer) % self.layout.expert_neurons
        experts, width = self.layout.experts, self.layout.expert_neurons

        def biases(part: str, width: int) -> Floats:
            """[experts, width]"""
            if f"{part}_bias" not in self.model.layer_vectors(layer):
                return np.zeros((experts, width), np.float32)
            return pad(store.read(f"{layer}.{part}_bias").reshape(experts, -1), 1, width)

        self.gate_biases, self.up_biases = biases("gate", width), biases("up", width)
        self.down_bias = np.zeros(self.layout.hidden, np.float32)
        if self.model.biased:
            self.down_bias = store.read(f"{layer}.down_bias")[0]
        self._source, self._layer = store.clusters(), layer

    def slabs(self, expert: int) -> Iterator[tuple[NDArray[np.intp], Neurons]]:
        layout, end = self.layout, (expert + 1) * self.layout.expert_neurons
        step = round_up(_SLAB_VALUES // layout.hidden + 1, layout.record_neurons)
        for first in range(end - layout.expert_neurons, end, step):
            ids = self._originals[first : min(first + step, end)]
            data = self._source.gather(self._layer, np.array([first]), np.array([len(ids)]))
            yield ids, layout.unpack(data)

    def gate(self, expert: int) -> Floats:
        gate = np.empty((self.layout.expert_neurons, self.layout.hidden), np.float32)
        for ids, part in self.slabs(expert):
            gate[ids] = part.up if part.gate is None else part.gate
        return gate


@dataclass(frozen=True)
class Sample:
    """A row for each held-out token and each expert that it used, expert after expert."""

    rows: list[slice]  # of each expert
    tokens: NDArray[np.intp]  # [rows], among the held-out ones
    inputs: Floats  # [rows, hidden]
    scales: Floats  # [rows, 1]
    gates: Floats  # [rows, width]: scale * activation(gate)
    values: Floats  # [rows, width]: the factors of down's columns
    down_norms: Floats  # [experts, width]
    up_sizes: Floats  # [experts, width]: the RMS of up's result; 1 without a gate
    sketches: Floats  # [experts, width, sketch]: down, projected
    bias_sketch: Floats

    @classmethod
    def of(cls, weights: LayerWeights, recorded: Recorded) -> Self:
        layout, held_out = weights.layout, recorded.held_out
        experts, tokens = np.nonzero(recorded.scales[held_out].T)
        starts = np.searchsorted(experts, range(layout.experts + 1)).tolist()
        directions = np.random.default_rng(0).standard_normal((layout.hidden, _SKETCH), np.float32)
        directions /= np.float32(_SKETCH**0.5)
        by_row = (len(tokens), layout.expert_neurons)
        by_expert = (layout.experts, layout.expert_neurons)
        sample = cls(
            rows=[slice(*ends) for ends in pairwise(starts)],
            tokens=tokens,
            inputs=recorded.inputs[held_out][tokens],
            scales=recorded.scales[held_out][tokens, experts, None],
            gates=np.empty(by_row, np.float32),
            values=np.empty(by_row, np.float32),
            down_norms=np.empty(by_expert, np.float32),
            up_sizes=np.ones(by_expert, np.float32),
            sketches=np.empty((*by_expert, _SKETCH), np.float32),
            bias_sketch=weights.down_bias @ directions,
        )
        for expert in range(layout.experts):
            sample._fill(weights, expert, thin_out(recorded.to_fit(expert)), directions)
        return sample

    def _fill(self, weights: LayerWeights, expert: int, others: Floats, directions: Floats) -> None:
        model, rows = weights.model, self.rows[expert]
        for ids, part in weights.slabs(expert):
            first = part.up if part.gate is None else part.gate
            gates = self.inputs[rows] @ first.T + weights.gate_biases[expert, ids]
            a = self.scales[rows] * activate(model.activation, gates, model.relu_threshold)
            self.gates[rows, ids] = a
            if part.gate is not None:
                biases = weights.up_biases[expert, ids]
                a *= activate_up(model.activation, self.inputs[rows] @ part.up.T + biases)
                usual = activate_up(model.activation, others @ part.up.T + biases)
                self.up_sizes[expert, ids] = np.sqrt((usual**2).mean(axis=0))
            self.values[rows, ids] = a
            self.down_norms[expert, ids] = np.linalg.norm(part.down, axis=1)
            self.sketches[expert, ids] = part.down @ directions

    def by_row(self, of_experts: Floats) -> Floats:
        return of_experts.repeat([rows.stop - rows.start for rows in self.rows], axis=0)

    def output(self, values: Floats) -> Floats:
        """[tokens, sketch]: what down makes of these factors."""
        total = np.zeros((self.tokens.max() + 1, _SKETCH), np.float32)
        for rows, sketch in zip(self.rows, self.sketches, strict=True):
            total[self.tokens[rows]] += values[rows] @ sketch
        return total
