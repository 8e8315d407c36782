"""Runs two sides in pairs, in a random order, until every answer is clear or time is up."""

import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

from pinfer_tune.gate import intervals
from pinfer_tune.gate.judging import (
    Judged,
    Seen,
    gathered,
    judged,
    timed,
    timing_check,
    timing_verdict,
)
from pinfer_tune.gate.observed import Run
from pinfer_tune.gate.result import Check
from pinfer_tune.gate.thresholds import Thresholds
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.progress import Reporter

ROLES = ("baseline", "candidate")
FIRST_RUN_S = 3600
_HUNG, _LEAST_PATIENCE_S = 10, 30  # times the first pair's time
_WARM_UP_SHARE = 0.1  # a first pair that takes more of the time is too dear to throw away

# Runs once, in a fresh process, within a time-out. It may skip the benchmarks that are not named.
Side = Callable[[Collection[str] | None, float], Run]
# The same for both sides, in the order of the indices. The baseline is 0.
Pair = Callable[[Collection[str] | None, float, Sequence[int]], tuple[Run, Run]]


@dataclass(frozen=True)
class Terms:
    thresholds: Thresholds
    time_s: float
    reporter: Reporter


@contextmanager
def blaming(role: str) -> Iterator[None]:
    """A side that fails has no result, which is not the same as a regression."""
    try:
        yield
    except (InputError, RunError) as error:
        raise InputError(f"the {role}: {error}") from error


class _Race:
    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self.runs: tuple[list[Run], list[Run]] = [], []
        self.limits: dict[str, float] = {}
        self.logs: dict[str, list[float]] = {}  # of the benchmarks that are still open
        self.settled: dict[str, tuple[intervals.Interval, int]] = {}

    def add(self, baseline: Run, candidate: Run, *, counts: bool) -> None:
        self.runs[0].append(baseline)
        self.runs[1].append(candidate)
        if len(self.runs[0]) == 1:
            self.limits = timed(gathered(*self.runs), self._thresholds)
            self.logs = {name: [] for name in self.limits}
        for name, logs in list(self.logs.items()):
            if counts and name in baseline and name in candidate:
                logs.append(intervals.worsening(baseline[name].timing, candidate[name].timing))
                if len(logs) in intervals.LOOKS:
                    self._look(name)

    def _look(self, name: str) -> None:
        """What passes, but seems to have improved, runs on so that the gain can be shown."""
        logs, threshold = self.logs[name], self.limits[name]
        interval = intervals.paired(logs, len(self.limits), last=False)
        verdict = timing_verdict(interval, threshold)
        promising = verdict == "pass" and interval.centre < -math.log1p(2 * threshold)
        if verdict != "inconclusive" and not promising:
            self.settled[name] = interval, len(self.logs.pop(name))

    def check(self, seen: Seen) -> Check:
        if seen.name in self.settled:
            interval, pairs = self.settled[seen.name]
        elif pairs := len(logs := self.logs[seen.name]):
            interval = intervals.paired(logs, len(self.limits), last=True)
        else:
            first = intervals.worsening(seen.baseline[0].timing, seen.candidate[0].timing)
            interval = intervals.Interval(first, math.inf)
        advice = f"time was up after {pairs} pair{'s' * (pairs != 1)}; raise --time"
        return timing_check(seen, interval, self.limits[seen.name], advice, pairs)


def in_sequence(*sides: Side) -> Pair:
    def pair(
        wanted: Collection[str] | None, timeout_s: float, order: Sequence[int]
    ) -> tuple[Run, Run]:
        runs = {}
        for index in order:
            with blaming(ROLES[index]):
                runs[index] = sides[index](wanted, timeout_s)
        return runs[0], runs[1]

    return pair


def _count_alike(baseline: Run, candidate: Run) -> bool:
    """If not, a second pair must show that the difference repeats, whatever the time."""
    shared = baseline.keys() & candidate.keys()
    return all(baseline[name].facts.counters == candidate[name].facts.counters for name in shared)


def race(pair: Pair, terms: Terms, *, warm_up: bool = True) -> Judged:
    """Every second pair reverses the one before, so a steady drift favours nobody."""
    state, started, order = _Race(terms.thresholds), pauses.awake_s(), [0, 1]
    timeout_s = max(terms.time_s, FIRST_RUN_S)
    with pauses.watching(), terms.reporter.task("Comparing") as update:
        for done in count(1):
            order = random.sample(order, 2) if done % 2 else order[::-1]
            # The second pair is whole too, to show that the counters repeat.
            wanted = set(state.logs) if done > 2 else None
            runs = pauses.unpaused(partial(pair, wanted, timeout_s, order))
            elapsed_s = pauses.awake_s() - started
            if done == 1:
                timeout_s = max(_HUNG * elapsed_s, _LEAST_PATIENCE_S)
            cold = warm_up and done == 1 and elapsed_s < _WARM_UP_SHARE * terms.time_s
            state.add(*runs, counts=not cold)
            late = elapsed_s + elapsed_s / done > terms.time_s
            if (late or not state.logs) if done > 1 else (late and _count_alike(*runs)):
                break
            update(elapsed_s / terms.time_s, f"pair {done}, {len(state.logs)} still unclear")
    benchmarks = gathered(*state.runs)
    timings = {seen.name: state.check(seen) for seen in benchmarks if seen.name in state.limits}
    return judged(benchmarks, timings, terms.thresholds, pauses.awake_s() - started)
