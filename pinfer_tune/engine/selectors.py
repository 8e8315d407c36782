"""Selectors decide which neurons a token needs. All of these are lossless."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.host import Host, Scoring, Selection
from pinfer_tune.model.architecture import Architecture
from pinfer_tune.model.blocks import Floats
from pinfer_tune.model.records import Layout
from pinfer_tune.model.store import Loaded


class Selector(Protocol):
    needed: Selection
    guessed: Selection
    scales: Floats  # as in Task
    mask: NDArray[np.bool_] | None

    def select(self, layer: int, tokens: int, /) -> None:
        """Fills `needed`, `scales` and `mask` for the layer that is about to run."""

    def guess(self, layer: int, tokens: int, /) -> None:
        """Fills `guessed` for a later layer, from the present state, the likeliest first."""


class Dense:
    """Every neuron, always."""

    def __init__(self, layout: Layout, max_tokens: int) -> None:
        self.needed = self.guessed = Selection(max_tokens, layout.experts, layout.expert_neurons)
        self.needed.list_units(range(layout.experts))
        self.needed.scores[:] = 1
        self.scales = self.needed.scores
        self.mask: NDArray[np.bool_] | None = None

    def select(self, layer: int, tokens: int, /) -> None:
        pass

    def guess(self, layer: int, tokens: int, /) -> None:
        pass


class Scored:
    """A router picks experts. A resident copy of a ReLU's gate picks the neurons that fire.

    Both guess by giving the present state to a later layer's weights: the residual stream
    changes little from one layer to the next.
    """

    def __init__(self, host: Host, scoring: Scoring, layout: Layout, normed: Floats) -> None:
        max_tokens, routed = len(normed), scoring.top_k > 0
        units, width = (layout.experts, layout.expert_neurons) if routed else (layout.neurons, 1)
        self.needed = Selection(max_tokens, units, width, masked=not routed)
        self.guessed = Selection(max_tokens, units, width)
        self.scales = self.needed.scores if routed else np.ones((max_tokens, 1), np.float32)
        self.mask = self.needed.mask
        self.select = host.picker(scoring, normed, self.needed, ranked=False)
        self.guess = host.picker(scoring, normed, self.guessed, ranked=True)


def open_selector(
    name: str, model: Architecture, layout: Layout, weights: Loaded, host: Host, normed: Floats
) -> Selector:
    if name == "dense":
        return Dense(layout, len(normed))
    layers = range(model.layers)
    if model.transformer:
        norms = [weights.vector(f"{layer}.ffn_norm") for layer in layers]
    else:
        norms = [np.ones(model.hidden, np.float32)] * model.layers
    matrices = [weights.matrix(f"{layer}.{name}") for layer in layers]
    return Scored(host, Scoring(matrices, norms, model.top_k), layout, normed)


def selector_bytes(name: str, layout: Layout, host: Host, max_tokens: int) -> int:
    """The memory that a selector uses beside its weights."""
    if name == "dense":
        return 0
    units = layout.experts if name == "router" else layout.neurons
    return 2 * (host.picker_bytes(units, layout.hidden, max_tokens) + units * (5 * max_tokens + 4))
