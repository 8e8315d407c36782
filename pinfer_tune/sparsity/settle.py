"""Finds, by measuring through the engine, how far a dial can turn inside the quality budget."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pinfer_tune.engine.calibration import Curves, Doubles
from pinfer_tune.sparsity.dials import Dial
from pinfer_tune.system.progress import Update

Knobs = dict[str, Any]
Loss = Callable[[Knobs], float]

_MAX_BANDS = 12
_PROBE_RECALL = 0.6  # so much damage that one band's effect stands clear of rounding
_PROBE_SLACK, _LARGEST_SHARE = 0.6, 1.2
_AIM, _NEAR_ENOUGH = 0.92, 0.85  # of the budget, which other text may come closer to
_MAX_STEPS, _LONGEST_STEP = 5, 4
_WORTH_A_STAND_IN = 0.97


def bands(layers: int) -> list[Any]:
    return np.array_split(np.arange(layers), min(layers, _MAX_BANDS))


def sensitivities(selector: str, curves: Curves, loss: Loss, update: Update) -> Doubles:
    """Each layer's loss for a unit of its damage, from harming a few neighbours at a time."""
    layers = len(curves.damage)
    probes = 1 + np.abs(curves.recall[:, 1:] - _PROBE_RECALL).argmin(axis=1)
    found = np.zeros(layers)
    for band in bands(layers):
        sparsity = np.zeros(layers)
        sparsity[band] = curves.levels[probes[band]]
        measured = loss({"selector": selector, "sparsity": tuple(sparsity.tolist())})
        found[band] = min(measured, 1e3) / max(curves.damage[band, probes[band]].sum(), 1e-30)
        update((band[-1] + 1) / layers)
    return found


def slack_shares(layers: int, loss: Loss, update: Update) -> Doubles:
    """Less for the layers where slack does more harm; by a root, since the probes are noisy."""
    found = np.zeros(layers)
    for band in bands(layers):
        slack = np.zeros(layers)
        slack[band] = _PROBE_SLACK
        found[band] = np.clip(loss({"routing_slack": tuple(slack.tolist())}), 1e-9, 1e3) / len(band)
        update((band[-1] + 1) / layers)
    return np.minimum(np.sqrt(np.median(found) / found), _LARGEST_SHARE)


@dataclass(frozen=True)
class Setting:
    """A dial at one position."""

    dial: Dial
    spend: float
    stand_in: bool = False

    @property
    def knobs(self) -> Knobs:
        return self.dial.knobs(self.spend) | ({"mean_stand_in": True} if self.stand_in else {})

    def corrected(self, loss: float, budget: float) -> "Setting":
        """The position that should meet the budget, given this one's loss."""
        step = np.clip(_AIM * budget / max(loss, 1e-12), 1 / _LONGEST_STEP, _LONGEST_STEP)
        return replace(self, spend=self.spend * float(step))


def settle(
    dial: Dial, loss: Loss, budget: float, update: Update, *, try_stand_in: bool
) -> Setting | None:
    """The furthest position that was measured inside the budget."""
    setting, within, seen = Setting(dial, _AIM * budget), [], list[Knobs]()
    for _ in range(_MAX_STEPS):
        if setting.knobs in seen:
            break
        found = loss(setting.knobs)
        if try_stand_in and not seen:
            other = replace(setting, stand_in=True)
            if (lower := loss(other.knobs)) < _WORTH_A_STAND_IN * found:
                setting, found = other, lower
        seen.append(setting.knobs)
        update(len(seen) / _MAX_STEPS)
        if found <= budget:
            within.append(setting)
            if found >= _NEAR_ENOUGH * budget:
                break
        setting = setting.corrected(found, budget)
    return max(within, key=lambda one: one.spend, default=None)
