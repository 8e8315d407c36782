"""Where each neuron lies, in a store whose records are in order of frequency."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.records import Layout

Ids = NDArray[np.int32]
Counts = Sequence[NDArray[np.uint32]]  # by layer, [experts, neurons]: how often each neuron fired


def by_layer(values: NDArray[Any], shapes: Sequence[tuple[int, int]]) -> list[NDArray[Any]]:
    """Cuts an array that holds layer after layer. Raises ValueError if its size is wrong."""
    ends = np.cumsum([rows * cols for rows, cols in shapes[:-1]], dtype=int)
    parts = np.split(values.ravel(), ends)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


@dataclass(frozen=True)
class NeuronOrder:
    """Only the records are reordered. Everything else lists neurons by their original ids."""

    layouts: Sequence[Layout]
    # By layer, [experts, neurons]: each stored neuron's id in its expert. None if nothing moved.
    ids: Sequence[Ids] | None = None

    @classmethod
    def stored(cls, layouts: Sequence[Layout], tensor: Ids) -> Self:
        return cls(layouts, by_layer(tensor, [(x.experts, x.expert_neurons) for x in layouts]))

    @classmethod
    def busiest_first(cls, layouts: Sequence[Layout], counts: Counts) -> Self:
        ranks = (np.argsort(-layer.astype(np.int64), axis=1, kind="stable") for layer in counts)
        return cls(layouts, [layer.astype(np.int32) for layer in ranks])

    def to_bytes(self) -> bytes:
        return b"".join(layer.tobytes() for layer in self.ids or ())

    def is_permutation(self) -> bool:
        return all((np.sort(ids) == np.arange(ids.shape[1])).all() for ids in self.ids or ())

    def originals(self, layer: int) -> NDArray[np.intp]:
        """[neurons]: each stored neuron's original place in the layer."""
        places = np.arange(self.layouts[layer].neurons)
        if self.ids:
            places += self.ids[layer].ravel() - places % self.layouts[layer].expert_neurons
        return places

    def arrange(self, layer: int, values: NDArray[Any]) -> NDArray[Any]:
        """Puts the last axis, a layer's neurons, in the order of the records."""
        return np.ascontiguousarray(values[..., self.originals(layer)]) if self.ids else values

    def restore(self, layer: int, values: NDArray[Any]) -> NDArray[Any]:
        """Puts a layer's neurons back in their original order."""
        if not self.ids:
            return values
        restored = np.empty_like(values)
        restored[self.originals(layer)] = values
        return restored
