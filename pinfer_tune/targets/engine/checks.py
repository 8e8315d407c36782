"""What every run of a search must keep to: the memory budget, and the default's outputs."""

import math
from dataclasses import dataclass

import numpy as np

from pinfer_tune.engine.knobs import Params
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.results.tuned import Budget
from pinfer_tune.system.errors import OutOfMemoryError, WrongAnswerError
from pinfer_tune.system.units import format_size

_RUNAWAY = 1.25  # a worker is stopped at this many budgets; its true peak is checked at its end
# Far above rounding, and above what a quality budget allows; a wrong output is about 1 off.
_LOSSLESS_DEVIATION, _LOSSY_DEVIATION = 0.15, 0.5


def on_backend(params: Params) -> str:
    return f" on the backend {params.accelerator}" if params.accelerator else ""


def _deviation(expected: Floats, found: Floats) -> float:
    """Over the tokens that both have. Adding a constant to all logits changes nothing."""
    count = min(len(expected), len(found))
    expected, found = (x[:count] - x[:count].mean(axis=1, keepdims=True) for x in (expected, found))
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-30))


@dataclass(frozen=True)
class RunChecks:
    budget: Budget

    @property
    def runaway_bytes(self) -> float:
        return _RUNAWAY * self.budget.memory_bytes

    def check_peak(self, peak_rss_bytes: int) -> None:
        if peak_rss_bytes > self.budget.memory_bytes:
            raise OutOfMemoryError(
                f"a run used {format_size(peak_rss_bytes)}, more than the budget"
            )

    def check_answer(self, params: Params, expected: Floats, found: Floats) -> float:
        """Returns the relative error. Both are [tokens, a few] samples of the outputs."""
        deviation = _deviation(expected, found)
        lossy = _LOSSY_DEVIATION + math.sqrt(max(self.budget.max_kl, self.budget.max_error))
        if not deviation <= (lossy if params.lossy else _LOSSLESS_DEVIATION):
            raise WrongAnswerError(
                f"its outputs{on_backend(params)} are {deviation:.0%} off the default's"
            )
        return deviation
