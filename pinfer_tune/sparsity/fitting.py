"""Finds the strongest lossy setting within the quality budget, by measuring with the engine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pinfer_tune.engine.calibration import Curves, Doubles
from pinfer_tune.sparsity.allocators import LossAllocator
from pinfer_tune.system.progress import Update

Knobs = dict[str, Any]
Loss = Callable[[Knobs], float]

_MAX_GROUPS = 12
_PROBE_RECALL = 0.6  # so much damage that one group's effect stands clear of rounding
_PROBE_SLACK, _LARGEST_SHARE = 0.6, 1.2
_TARGET_SHARE, _NEAR_ENOUGH = 0.92, 0.85  # of the budget, leaving a margin for other text
_MAX_STEPS, _LONGEST_STEP = 5, 4
_WORTH_A_STAND_IN = 0.97


def _layer_groups(layers: int) -> list[Any]:
    return np.array_split(np.arange(layers), min(layers, _MAX_GROUPS))


def sensitivities(selector: str, curves: Curves, loss: Loss, update: Update) -> Doubles:
    """Each layer's loss per unit of damage, measured by making a few layers sparse at a time."""
    layers = len(curves.damage)
    probes = 1 + np.abs(curves.recall[:, 1:] - _PROBE_RECALL).argmin(axis=1)
    found = np.zeros(layers)
    for group in _layer_groups(layers):
        sparsity = np.zeros(layers)
        sparsity[group] = curves.levels[probes[group]]
        measured = loss({"selector": selector, "sparsity": tuple(sparsity.tolist())})
        found[group] = min(measured, 1e3) / max(curves.damage[group, probes[group]].sum(), 1e-30)
        update((group[-1] + 1) / layers)
    return found


def slack_shares(layers: int, loss: Loss, update: Update) -> Doubles:
    """Gives less slack to the layers that it harms more. A square root damps the probes' noise."""
    found = np.zeros(layers)
    for group in _layer_groups(layers):
        slack = np.zeros(layers)
        slack[group] = _PROBE_SLACK
        found[group] = np.clip(loss({"routing_slack": tuple(slack.tolist())}), 1e-9, 1e3) / len(
            group
        )
        update((group[-1] + 1) / layers)
    return np.minimum(np.sqrt(np.median(found) / found), _LARGEST_SHARE)


@dataclass(frozen=True)
class Setting:
    """The knobs that one allowed loss gives."""

    allocator: LossAllocator
    spend: float
    stand_in: bool = False

    @property
    def knobs(self) -> Knobs:
        return self.allocator.knobs(self.spend) | ({"mean_stand_in": True} if self.stand_in else {})

    def corrected(self, loss: float, budget: float) -> "Setting":
        """The setting that should meet the budget, given this one's measured loss."""
        step = np.clip(_TARGET_SHARE * budget / max(loss, 1e-12), 1 / _LONGEST_STEP, _LONGEST_STEP)
        return replace(self, spend=self.spend * float(step))


def fit_to_budget(
    allocator: LossAllocator, loss: Loss, budget: float, update: Update, *, try_stand_in: bool
) -> Setting | None:
    """The strongest setting whose measured loss was within the budget, if there was one."""
    setting, within, seen = Setting(allocator, _TARGET_SHARE * budget), [], list[Knobs]()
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
