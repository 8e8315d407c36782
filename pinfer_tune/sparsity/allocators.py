"""Shares out an allowed loss among the layers, as a lossy knob's value for each."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pinfer_tune.engine.calibration import Curves, Doubles
from pinfer_tune.engine.knobs import MAX_SLACK

# Routing slack costs about KL = (slack / _UNIT_SLACK) ** _SLACK_POWER. Measurements correct it.
_UNIT_SLACK, _SLACK_POWER = 3.0, 1.3


class LossAllocator(Protocol):
    def knobs(self, spend: float) -> dict[str, Any]: ...


@dataclass(frozen=True)
class SparsityAllocator:
    """The loss is modelled as the sum, over the layers, of sensitivity times damage."""

    selector: str
    curves: Curves
    sensitivities: Doubles
    exempt: Collection[int]
    least_recall: float

    def _levels(self, spend: float) -> Any:
        """Greedily raises the level of whichever layer saves the most bytes for its added loss."""
        losses = self.sensitivities[:, None] * self.curves.damage
        losses[self.curves.recall < self.least_recall] = np.inf
        losses[list(self.exempt), 1:] = np.inf
        layers = np.arange(len(losses))
        chosen = np.zeros_like(layers)
        while True:
            now = losses[layers, chosen, None]
            savings = self.curves.touched[layers, chosen, None] - self.curves.touched
            worth = savings / np.maximum(losses - now, 1e-9 * spend + 1e-300)
            worth[now.sum() + losses - now > spend] = 0
            layer, level = np.unravel_index(worth.argmax(), worth.shape)
            if worth[layer, level] <= 0:
                return chosen
            chosen[layer] = level

    def touched(self, spend: float) -> float:
        """The share of the FFN's bytes that a token still needs."""
        levels = self._levels(spend)[:, None]
        return float(np.take_along_axis(self.curves.touched, levels, 1).mean())

    def knobs(self, spend: float) -> dict[str, Any]:
        levels = self.curves.levels[self._levels(spend)]
        return {"selector": self.selector, "sparsity": tuple(levels.tolist())}


@dataclass(frozen=True)
class RoutingAllocator:
    shares: tuple[float, ...]  # of the slack, for each layer

    def knobs(self, spend: float) -> dict[str, Any]:
        slack = _UNIT_SLACK * spend ** (1 / _SLACK_POWER)
        return {"routing_slack": tuple(round(min(s * slack, MAX_SLACK), 3) for s in self.shares)}


@dataclass(frozen=True)
class KvAllocator:
    """It has one level, whatever may be spent."""

    def knobs(self, spend: float) -> dict[str, Any]:
        return {"kv_type": "q8_0"}
