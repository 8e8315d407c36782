"""Which units each token needed, and which the selector guessed for the layers after."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pinfer_tune.model.records import Layout
from pinfer_tune.store.neuron_order import NeuronOrder

TRACE_DEPTH = 3  # there are guesses for this many layers ahead


@dataclass(frozen=True)
class Trace:
    width: int  # 1 where a unit is a neuron; any other width means that it is an expert
    spans: NDArray[np.int64]  # [tokens, layers, 1 + TRACE_DEPTH, (start, length)] into ids
    ids: NDArray[np.int32]
    sharing: float = 1  # how many of a step's tokens need each of its units, on average

    @classmethod
    def of(cls, width: int, layers: int, lists: Iterable[ArrayLike]) -> Self:
        """From every list of units, in the order of `spans`."""
        arrays = [np.asarray(units, np.int32) for units in lists]
        lengths = np.array([len(units) for units in arrays], np.int64)
        spans = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1)
        return cls(width, spans.reshape(-1, layers, 1 + TRACE_DEPTH, 2), np.concatenate(arrays))

    def units(self, token: int, layer: int, ahead: int = 0) -> NDArray[np.int32]:
        """Those needed at `layer`, or guessed there for `ahead` layers on, likeliest first."""
        start, length = self.spans[token, layer, ahead]
        return self.ids[start : start + length]

    def unit_neurons(self, layout: Layout) -> int:
        return 1 if self.width == 1 else layout.expert_neurons

    def fits(self, layouts: Sequence[Layout]) -> bool:
        """Whether C can follow it through a model with these layers."""
        spans, ids = self.spans, self.ids
        if not (
            (spans.dtype.str, ids.dtype.str, ids.ndim) == ("<i8", "<i4", 1)
            and spans.shape[1:] == (len(layouts), 1 + TRACE_DEPTH, 2)
            and spans.size
            and self.width > 0
            and 0 <= spans.min() <= spans.max() <= len(ids)
            and spans.sum(axis=3).max() <= len(ids)
            and ids.min(initial=0) >= 0
        ):
            return False
        limits = [layout.neurons // self.unit_neurons(layout) for layout in layouts]
        return int(ids.max(initial=0)) < min(limits) or all(
            self.units(token, layer, ahead).max(initial=0) < limits[layer + ahead]
            for token, layer, ahead in np.ndindex(spans.shape[:3])
            if layer + ahead < len(limits)
        )

    def first(self, tokens: int) -> Self:
        return replace(self, spans=self.spans[:tokens])

    def arranged(self, order: NeuronOrder) -> Self:
        """With the places that a store gives its neurons, in place of their original ids."""
        if not order.ids or self.width > 1:
            return self
        layers = self.spans.shape[1]
        places = [np.argsort(order.originals(layer)).astype(np.int32) for layer in range(layers)]

        def moved(token: int, layer: int, ahead: int) -> NDArray[np.int32]:
            units = places[min(layer + ahead, layers - 1)][self.units(token, layer, ahead)]
            return units if ahead else np.sort(units)

        return self.of(1, layers, (moved(*place) for place in np.ndindex(self.spans.shape[:3])))

    def chunked(self, size: int) -> Self:
        """As a prompt is read: a step needs what any of its tokens does, and nothing is guessed."""
        tokens, layers = self.spans.shape[:2]

        def joined(first: int, layer: int) -> NDArray[np.int32]:
            chunk = range(first, min(first + size, tokens))
            return np.unique(np.concatenate([self.units(token, layer) for token in chunk]))

        lists = (
            () if ahead else joined(first, layer)
            for first in range(0, tokens, size)
            for layer, ahead in np.ndindex(layers, 1 + TRACE_DEPTH)
        )
        chunks = self.of(self.width, layers, lists)
        return replace(chunks, sharing=self.spans[:, :, 0, 1].sum() / max(len(chunks.ids), 1))
