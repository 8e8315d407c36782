"""Intervals for how much worse a candidate is, as the logarithm of a ratio."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pinfer_tune.gate.observed import Timing
from pinfer_tune.measure.paired import student_t

# The chance that any interval of a comparison misses, at any look. Benchmarks share it equally.
# Half of each one's goes to the planned looks, and half to the look when time is up.
RISK = 0.05
LOOKS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)  # in pairs
_TRIMMED_FROM, _TRIMMED_PART = 10, 5


@dataclass(frozen=True)
class Interval:
    centre: float
    margin: float


def worsening(baseline: Timing, candidate: Timing) -> float:
    old, new = (candidate, baseline) if baseline.higher_is_better else (baseline, candidate)
    turns = [pair for pair in zip(old.turns, new.turns, strict=False) if min(pair) > 0]
    pairs = turns or [(old.value, new.value)]
    return float(np.median([math.log(after / before) for before, after in pairs]))


def paired(logs: Sequence[float], benchmarks: int, *, last: bool) -> Interval:
    """Tukey and McLaughlin's trimmed t. A burst of load spoils a few pairs, and those are cut."""
    count = len(logs)
    if count < 2:
        return Interval(logs[0], math.inf)
    cut = count // _TRIMMED_PART if count >= _TRIMMED_FROM else 0
    kept = np.sort(logs)[cut : count - cut]
    winsorised = np.clip(logs, kept[0], kept[-1])
    error = math.sqrt(winsorised.var() * count / (len(kept) * (len(kept) - 1)))
    risk = RISK / benchmarks / 2 / (1 if last else len(LOOKS))
    return Interval(float(kept.mean()), student_t(len(kept) - 1, 1 - risk) * error)


def unpaired(baseline: Timing, candidate: Timing, benchmarks: int, drift: float) -> Interval:
    """Welch's t. One process's samples cannot show how far the next would be: that is `drift`."""
    centre, sides = worsening(baseline, candidate), (baseline, candidate)
    if min(side.samples for side in sides) < 2:
        return Interval(centre, math.inf)
    error = math.hypot(baseline.error, candidate.error)
    spread = sum((side.error / error) ** 4 / (side.samples - 1) for side in sides) if error else 1
    margin = student_t(max(int(1 / spread), 1), 1 - RISK / benchmarks) * error
    return Interval(centre, math.hypot(margin, math.log1p(drift)))
