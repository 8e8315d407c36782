"""Selectors at run time: they list the experts or neurons that a token needs."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.host import Host, Norm, Prediction, Routing, Selection
from pinfer_tune.model.records import Layout
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.store import Loaded
from pinfer_tune.system import native

# Every later token attends to a text's first few, so an error in them lasts.
_OPENING_TOKENS = 4


class Selector(Protocol):
    """It guesses by giving the present state to a later layer's weights: the residual stream
    changes little from one layer to the next."""

    scales: Floats  # as in Task
    guessed_scales: Floats

    def begin(self, position: int) -> None:
        """Before the first layer of each chunk."""

    def mask(self, layer: int) -> NDArray[np.bool_] | None:
        """The array that `select` fills for this layer's task."""

    def select(self, layer: int, tokens: int, /) -> Selection:
        """For the layer that is about to run. It also fills the scales and the mask."""

    def guess(self, layer: int, tokens: int, /) -> Selection:
        """For a later layer, the likeliest first."""


class Dense:
    """Every neuron, always."""

    def __init__(self, layout: Layout, max_tokens: int) -> None:
        self._all = Selection(max_tokens, 1, layout.expert_neurons)
        self._all.list_units([0])
        self._all.scores[:] = 1
        self.scales = self.guessed_scales = self._all.scores

    def begin(self, position: int) -> None:
        pass

    def mask(self, layer: int) -> None:
        return None

    def select(self, layer: int, tokens: int, /) -> Selection:
        return self._all

    guess = select


class Routed:
    """The model's router. With slack, it may leave out experts that `shares` does not find."""

    def __init__(
        self,
        host: Host,
        model: ModelSpec,
        layout: Layout,
        weights: Loaded,
        normed: Floats,
        slacks: Sequence[float],
        shares: Callable[[int, object], None],
    ) -> None:
        self._needed, self._guessed = (
            Selection(len(normed), layout.experts, layout.expert_neurons) for _ in range(2)
        )
        self.scales, self.guessed_scales = self._needed.scores, self._guessed.scores
        self._resident = resident = np.ones(layout.experts, np.float32)
        self._slacks, self._shares, self._pointer = slacks, shares, native.pointer(resident)
        self._opening = True
        routings = [
            Routing(
                weights.matrix(f"{layer}.router"), Norm.of(weights, f"{layer}.ffn_norm"),
                model.top_k, model.renormalise, slack, resident,
            )
            for layer, slack in enumerate(slacks)
        ]  # fmt: skip
        self._select = [*map(host.picker(normed, self._needed, ranked=False).route, routings)]
        self._guess = [*map(host.picker(normed, self._guessed, ranked=True).route, routings)]

    def begin(self, position: int) -> None:
        self._opening = position < _OPENING_TOKENS
        if self._opening:
            self._resident[:] = 1

    def mask(self, layer: int) -> None:
        return None

    def select(self, layer: int, tokens: int, /) -> Selection:
        if self._slacks[layer] and not self._opening:
            self._shares(layer, self._pointer)
        self._select[layer](tokens)
        return self._needed

    def guess(self, layer: int, tokens: int, /) -> Selection:
        if self._slacks[layer] and not self._opening:
            self._shares(layer, self._pointer)
        self._guess[layer](tokens)
        return self._guessed


class Predicted:
    """Narrows another selector's experts to single neurons, in the layers that have a predictor."""

    def __init__(
        self,
        host: Host,
        experts: Selector,
        layout: Layout,
        normed: Floats,
        predictions: Sequence[Prediction | None],
    ) -> None:
        self._experts = experts
        self.scales, self.guessed_scales = experts.scales, experts.guessed_scales
        self._needed = Selection(len(normed), layout.neurons, 1, masked=True)
        self._guessed = Selection(len(normed), layout.neurons, 1)
        now = host.picker(normed, self._needed, ranked=False)
        ahead = host.picker(normed, self._guessed, ranked=True)
        self._select = [p and now.predict(p, self.scales) for p in predictions]
        self._guess = [p and ahead.predict(p, self.guessed_scales) for p in predictions]

    def begin(self, position: int) -> None:
        self._experts.begin(position)

    def mask(self, layer: int) -> NDArray[np.bool_] | None:
        return self._needed.mask if self._select[layer] else None

    def select(self, layer: int, tokens: int, /) -> Selection:
        experts = self._experts.select(layer, tokens)
        if not (predict := self._select[layer]):
            return experts
        predict(tokens)
        return self._needed

    def guess(self, layer: int, tokens: int, /) -> Selection:
        experts = self._experts.guess(layer, tokens)
        if not (predict := self._guess[layer]):
            return experts
        predict(tokens)
        return self._guessed


def selection_bytes(host: Host, units: int, hidden: int, max_tokens: int) -> int:
    """The memory that a router or a predictor uses beside its weights."""
    return 2 * (host.picker_bytes(units, hidden, max_tokens) + units * (5 * max_tokens + 4))
