"""Selectors at run time: each lists the experts or neurons that a step needs in one layer."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.sequence import Step
from pinfer_tune.hooks.host import Host, Prediction, Routing, Selection
from pinfer_tune.model.records import Layout
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system import native

# Every later token attends to a text's first few, so an error in them lasts.
_OPENING_TOKENS = 4


class Selector(Protocol):
    scales: Floats  # as in Task
    guessed_scales: Floats
    mask: NDArray[np.bool_] | None

    def select(self, step: Step, /) -> Selection:
        """When its layer is about to run. It also fills the scales and the mask."""

    def guess(self, step: Step, /) -> Selection:
        """From the input of an earlier layer, the likeliest first.

        That works because the residual stream changes little from one layer to the next.
        """


class Selections:
    """The needed and the guessed units, in arrays that all the layers of one shape share."""

    def __init__(self, host: Host, normed: Floats, threads: int, units: int, width: int) -> None:
        self.needed = Selection(len(normed), units, width, masked=width == 1)
        self.guessed = Selection(len(normed), units, width)
        self.now = host.picker(normed, self.needed, threads, ranked=False)
        self.ahead = host.picker(normed, self.guessed, threads, ranked=True)

    @staticmethod
    def size_bytes(host: Host, units: int, hidden: int, max_tokens: int) -> int:
        return 2 * (host.picker_bytes(units, hidden, max_tokens) + units * (5 * max_tokens + 4))


class Dense:
    """Every neuron, always."""

    mask: NDArray[np.bool_] | None = None

    def __init__(self, layout: Layout, max_tokens: int) -> None:
        self._all = Selection(max_tokens, 1, layout.expert_neurons)
        self._all.list_units([0])
        self._all.scores[:] = 1
        self.scales = self.guessed_scales = self._all.scores

    def select(self, step: Step, /) -> Selection:
        return self._all

    guess = select


class Routed:
    """The model's router. With slack, decoding may leave out experts that are not in memory."""

    mask: NDArray[np.bool_] | None = None

    def __init__(
        self, selections: Selections, routing: Routing, find_resident: Callable[[object], None]
    ) -> None:
        self._needed, self._guessed = selections.needed, selections.guessed
        self.scales, self.guessed_scales = self._needed.scores, self._guessed.scores
        self._select, self._guess = selections.now.route(routing), selections.ahead.route(routing)
        self._slack, self._resident = routing.slack, routing.resident
        self._find_resident, self._resident_pointer = find_resident, native.pointer(self._resident)

    def _update_resident(self, step: Step) -> None:
        if step.phase == "decode" and step.earliest_position >= _OPENING_TOKENS:
            self._find_resident(self._resident_pointer)
        else:
            self._resident[:] = 1  # so none is left out

    def select(self, step: Step, /) -> Selection:
        if self._slack:
            self._update_resident(step)
        self._select(len(step.tokens))
        return self._needed

    def guess(self, step: Step, /) -> Selection:
        if self._slack:
            self._update_resident(step)
        self._guess(len(step.tokens))
        return self._guessed


class Predicted:
    """Narrows another selector's experts to single neurons."""

    def __init__(self, experts: Selector, selections: Selections, prediction: Prediction) -> None:
        self._experts, self._needed, self._guessed = experts, selections.needed, selections.guessed
        self.scales, self.guessed_scales = experts.scales, experts.guessed_scales
        self.mask = self._needed.mask
        self._select = selections.now.predict(prediction, self.scales)
        self._guess = selections.ahead.predict(prediction, self.guessed_scales)

    def select(self, step: Step, /) -> Selection:
        self._experts.select(step)
        self._select(len(step.tokens))
        return self._needed

    def guess(self, step: Step, /) -> Selection:
        self._experts.guess(step)
        self._guess(len(step.tokens))
        return self._guessed
