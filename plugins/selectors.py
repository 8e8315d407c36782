"""The built-in lossy selectors."""

import numpy as np

from pinfer_tune.model.weight_types import BLOCK, Floats
from pinfer_tune.plugin import Predictor, Stage, Threshold, hookimpl
from pinfer_tune.system.units import round_up

_RANK_SHARE = 8  # of the narrower side of the gate
_SHRINKAGE = 0.1  # of the inputs' covariance, towards its diagonal, for directions not yet seen
_ITERATIONS = 2


class LowBit:
    """A copy of the gate at 2.5 bits a weight."""

    name = "low_bit"

    def stages(self, neurons: int, hidden: int) -> list[Stage]:
        return [Stage("q2", neurons)]

    def fit(self, gate: Floats, inputs: Floats) -> list[Floats]:
        return [gate]


class LowRank:
    """The projection of the gate's outputs on their main directions, over real inputs.

    That is the truncated SVD of the gate, whitened by the inputs' covariance. Subspace iteration
    finds it without forming either of those.
    """

    name = "low_rank"

    def stages(self, neurons: int, hidden: int) -> list[Stage]:
        narrow = min(neurons, hidden)
        rank = min(round_up(max(narrow // _RANK_SHARE, 1), BLOCK), narrow)
        return [Stage("q8_0", rank), Stage("q8_0", neurons)]

    def fit(self, gate: Floats, inputs: Floats) -> list[Floats]:
        rank = self.stages(*gate.shape)[0].rows
        x = (inputs - inputs.mean(axis=0)) / np.float32(len(inputs) ** 0.5)
        unseen = _SHRINKAGE * (x * x).sum(axis=0)[:, None] + np.float32(1e-12)
        first = gate.T @ np.random.default_rng(0).standard_normal((len(gate), rank), np.float32)
        for _ in range(_ITERATIONS):
            second = np.linalg.qr(gate @ (x.T @ (x @ first) + unseen * first))[0]
            first = gate.T @ second
        return [first.T, second]


@hookimpl
def pinfer_tune_selectors() -> list[Threshold | Predictor]:
    thresholds = [Threshold("exact", 0), Threshold("gate", 1), Threshold("two_step", 0.4)]
    return [*thresholds, LowRank(), LowBit()]
