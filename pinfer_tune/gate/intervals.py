"""Confidence intervals for how much slower a candidate is, as the logarithm of a ratio."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pinfer_tune.gate.measurements import Timing
from pinfer_tune.gate.result import Verdict
from pinfer_tune.measure.paired import student_t

# A live comparison computes its intervals several times, and each time is a "look". RISK is the
# chance that any interval misses the true value at any look. The benchmarks share it equally, and
# each spends half of its share on the planned looks, and half on the look when time is up.
RISK = 0.05
LOOKS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)  # in pairs
_MIN_PAIRS_TO_TRIM, _TRIM_ONE_IN = 10, 5
# Saved runs get one look. These are the chances that it reports a regression where every benchmark
# is exactly at its threshold, and where nothing has changed, however noisy the machine is.
SAVED_RISK, SAVED_RISK_IF_UNCHANGED = 0.05, 0.005
_OUTLIER_MARGIN = 0.6  # the slowest runs are outliers if dropping them shrinks the margin to this


@dataclass(frozen=True)
class Interval:
    centre: float
    margin: float

    def verdict(self, threshold: float) -> Verdict:
        limit = math.log1p(threshold)
        low, high = self.centre - self.margin, self.centre + self.margin
        if low > limit:
            return "regression"
        if high < -limit:
            return "improved"
        return "pass" if high <= limit else "inconclusive"

    def settles(self, threshold: float) -> bool:
        """A benchmark that passes but seems faster keeps running, so that the gain can be shown."""
        verdict, seems_faster = self.verdict(threshold), self.centre < -math.log1p(2 * threshold)
        return verdict != "inconclusive" and not (verdict == "pass" and seems_faster)


def risk_of_look(benchmarks: int, *, last: bool) -> float:
    return RISK / benchmarks / 2 / (1 if last else len(LOOKS))


def log_slowdown(baseline: Timing, candidate: Timing) -> float:
    old, new = (candidate, baseline) if baseline.higher_is_better else (baseline, candidate)
    turns = [pair for pair in zip(old.turns, new.turns, strict=False) if min(pair) > 0]
    pairs = turns or [(old.value, new.value)]
    return float(np.median([math.log(after / before) for before, after in pairs]))


def paired(logs: Sequence[float], benchmarks: int, *, last: bool) -> Interval:
    """Tukey and McLaughlin's trimmed t. A burst of load spoils a few pairs, and those are cut."""
    count = len(logs)
    if count < 2:
        return Interval(logs[0], math.inf)
    cut = count // _TRIM_ONE_IN if count >= _MIN_PAIRS_TO_TRIM else 0
    kept = np.sort(logs)[cut : count - cut]
    winsorised = np.clip(logs, kept[0], kept[-1])
    error = math.sqrt(winsorised.var() * count / (len(kept) * (len(kept) - 1)))
    risk = risk_of_look(benchmarks, last=last)
    return Interval(float(kept.mean()), student_t(len(kept) - 1, 1 - risk) * error)


def _without_slowest(logs: Sequence[float], cut: int) -> tuple[float, float, int]:
    """The trimmed mean, its variance as Yuen estimates it, and its degrees of freedom."""
    kept = np.sort(logs)[: len(logs) - cut]
    squares = np.minimum(logs, kept[-1]).var() * len(logs)
    return float(kept.mean()), float(squares) / (len(kept) * (len(kept) - 1)), len(kept) - 1


def unpaired(
    baseline: Sequence[Timing],
    candidate: Sequence[Timing],
    benchmarks: int,
    threshold: float,
    drift: float,
) -> Interval:
    """Welch's t, with one timing for each run, widened by the machine's `drift` between sides.

    A burst of load can spoil a whole run. If that is what widens the interval, the slowest fifth
    of each side is set aside.
    """
    sign = -1 if baseline[0].higher_is_better else 1
    sides = [[sign * math.log(one.value) for one in side] for side in (baseline, candidate)]
    fewest = min(map(len, sides))
    if fewest < 2:
        return Interval(statistics.fmean(sides[1]) - statistics.fmean(sides[0]), math.inf)

    def welch(*, trimmed: bool) -> Interval:
        old, new = (_without_slowest(s, len(s) // _TRIM_ONE_IN if trimmed else 0) for s in sides)
        if not (variance := old[1] + new[1]):
            return Interval(new[0] - old[0], 0)
        degrees = round(1 / sum((part / variance) ** 2 / count for _, part, count in (old, new)))
        degrees = min(degrees, 2 * min(old[2], new[2]))  # Welch's is too high for unequal sides
        at_threshold, if_unchanged = (
            student_t(degrees, 1 - 2 * risk / benchmarks) * math.sqrt(variance)
            for risk in (SAVED_RISK, SAVED_RISK_IF_UNCHANGED)
        )
        return Interval(new[0] - old[0], max(at_threshold, if_unchanged - math.log1p(threshold)))

    found = welch(trimmed=False)
    if (
        fewest >= _TRIM_ONE_IN
        and (robust := welch(trimmed=True)).margin < _OUTLIER_MARGIN * found.margin
    ):
        found = robust
    return Interval(found.centre, math.hypot(found.margin, math.log1p(drift)))
