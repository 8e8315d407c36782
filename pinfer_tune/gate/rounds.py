"""The statistics of engines that take turns: a benchmark's rounds, and what they show so far."""

import math
from dataclasses import dataclass, field

import numpy as np

from pinfer_tune.gate import intervals
from pinfer_tune.gate.intervals import Interval
from pinfer_tune.measure.paired import student_t

# Two processes of one config differ steadily, by where their pages lie, and no number of rounds
# can show that. Each opening of the engines is allowed this much, or more if the openings differ.
PROCESS_ALLOWANCE = 0.03
LEAST_ROUNDS = 4
_LEAST_TOKENS = 100  # before the first look, since a slowdown may spare most tokens
_LOOK_GROWTH = 1.4  # the next look comes after this many times the rounds


@dataclass(frozen=True)
class Estimate:
    """The logarithm of the slowdown, and the two parts of its margin."""

    centre: float
    noise: float  # shrinks with more rounds
    processes: float  # shrinks with more openings

    @property
    def interval(self) -> Interval:
        return Interval(self.centre, math.hypot(self.noise, self.processes))


def estimate(openings: list[list[tuple[float, float]]], risk: float) -> Estimate:
    """From each round's seconds for the baseline and the candidate.

    It is the ratio of their total times. Nothing is trimmed, since a few slow tokens may be just
    what is wrong with the candidate.
    """
    parts = [np.array(rounds) for rounds in openings if rounds]  # each [rounds, 2]
    totals = np.array([part.sum(axis=0) for part in parts])  # [openings, 2]
    centre = math.log(totals[:, 1].sum() / totals[:, 0].sum())
    if (degrees := sum(len(part) - 1 for part in parts)) < 1:
        return Estimate(centre, math.inf, 0)
    weights = totals[:, 0] / totals[:, 0].sum()
    # The variance of each opening's log ratio, from its rounds' shares of each side's time.
    shares = [part / part.sum(axis=0) for part in parts]
    variances = np.array([np.square(np.diff(share)).sum() for share in shares])
    variances *= (degrees + len(parts)) / degrees
    noise = student_t(degrees, 1 - risk) * math.sqrt(weights**2 @ variances)

    overlap, allowance = float(weights @ weights), math.log1p(PROCESS_ALLOWANCE)
    if len(parts) > 1:
        squares = np.square(np.log(totals[:, 1] / totals[:, 0]) - centre)
        excess = weights @ (squares - (1 - weights) * variances) / (1 - overlap)
        allowance = max(allowance, 2 * math.sqrt(max(excess, 0)))
    return Estimate(centre, noise, allowance * math.sqrt(overlap))


@dataclass
class Rounds:
    """One benchmark's. It takes no more once it is settled."""

    threshold: float
    benchmarks: int  # that share the risk
    openings: list[list[tuple[float, float]]] = field(default_factory=list)
    tokens: int = 0  # that each side was timed on
    is_settled: bool = False
    _looks: int = 0
    _next_look: float = LEAST_ROUNDS

    @property
    def count(self) -> int:
        return sum(map(len, self.openings))

    def add(self, seconds: tuple[float, float], tokens: int) -> None:
        if not self.is_settled:
            self.openings[-1].append(seconds)
            self.tokens += tokens

    def seconds(self, side: int) -> float:
        return sum(one[side] for opening in self.openings for one in opening)

    def estimate(self, *, last: bool = False) -> Estimate:
        return estimate(self.openings, intervals.risk_of_look(self.benchmarks, last=last))

    def look_if_due(self) -> None:
        is_due = self.count >= self._next_look and self.tokens >= _LEAST_TOKENS
        if self.is_settled or not is_due or self._looks == len(intervals.LOOKS):
            return
        self._looks, self._next_look = self._looks + 1, _LOOK_GROWTH * self.count
        interval = self.estimate().interval
        # One unlucky process must not fail the gate, while there is time to open another.
        is_doubted = interval.verdict(self.threshold) == "regression" and self._is_one_opening
        self.is_settled = interval.settles(self.threshold) and not is_doubted

    @property
    def _is_one_opening(self) -> bool:
        return sum(map(bool, self.openings)) == 1

    @property
    def needs_other_processes(self) -> bool:
        """Whether opening the engines again would tell more than further rounds in these."""
        if self.is_settled or len(self.openings[-1]) < LEAST_ROUNDS:
            return False
        found = self.estimate()
        is_regression = found.interval.verdict(self.threshold) == "regression"
        return found.processes > found.noise or (is_regression and self._is_one_opening)
