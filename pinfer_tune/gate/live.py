"""Runs the two sides in pairs, until every benchmark has a verdict or time is up."""

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

from pinfer_tune.gate import intervals
from pinfer_tune.gate.checks import check_all, timing_check, timing_thresholds
from pinfer_tune.gate.measurements import Benchmark, Run, group_by_benchmark
from pinfer_tune.gate.result import Check, Findings
from pinfer_tune.gate.thresholds import Thresholds
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.progress import Reporter

ROLES = ("baseline", "candidate")
FIRST_RUN_TIMEOUT_S = 3600
_TIMEOUT_FACTOR, _MIN_TIMEOUT_S = 10, 30  # later runs get that many times the first pair's time
_MAX_WARM_UP_SHARE = 0.1  # a first pair that takes more of the time is counted, not discarded

Wanted = Collection[str] | None  # the benchmarks that a run must include; None for all
RunSide = Callable[[Wanted, float], Run]  # runs one side in a new process, with a timeout
# Runs both sides in the order of the roles given, and returns the runs by role.
RunPair = Callable[[Wanted, float, Sequence[str]], dict[str, Run]]


@dataclass(frozen=True)
class RunSettings:
    """The settings that apply to every kind of operand."""

    thresholds: Thresholds
    time_s: float
    reporter: Reporter


@contextmanager
def errors_of(role: str) -> Iterator[None]:
    """Names the side in its errors. A side that fails is bad input, and not a regression."""
    try:
        yield
    except (InputError, RunError) as error:
        raise InputError(f"the {role}: {error}") from error


def timeout_after(first_s: float) -> float:
    """For work that is no longer than some which took so long."""
    return max(_TIMEOUT_FACTOR * first_s, _MIN_TIMEOUT_S)


def one_after_the_other(*sides: RunSide) -> RunPair:
    def run_pair(wanted: Wanted, timeout_s: float, order: Sequence[str]) -> dict[str, Run]:
        runs = {}
        for role in order:
            with errors_of(role):
                runs[role] = sides[ROLES.index(role)](wanted, timeout_s)
        return runs

    return run_pair


class _SequentialTest:
    """Collects the pairs' log ratios, and tracks which benchmarks need more pairs."""

    def __init__(self, thresholds: dict[str, float]) -> None:
        self.thresholds, self.unsettled = thresholds, set(thresholds)
        self._log_ratios: dict[str, list[float]] = {name: [] for name in thresholds}

    def add(self, baseline: Run, candidate: Run) -> None:
        for name in self.unsettled & baseline.keys() & candidate.keys():
            ratios = self._log_ratios[name]
            ratios.append(intervals.log_slowdown(baseline[name].timing, candidate[name].timing))
            if len(ratios) in intervals.LOOKS and self._is_settled(name):
                self.unsettled.remove(name)

    def _is_settled(self, name: str) -> bool:
        interval = intervals.paired(self._log_ratios[name], len(self.thresholds), last=False)
        return interval.settles(self.thresholds[name])

    def check(self, benchmark: Benchmark) -> Check:
        name, ratios = benchmark.name, self._log_ratios[benchmark.name]
        warm_up = intervals.log_slowdown(*(side[0].timing for side in benchmark.sides))
        last, pairs = name in self.unsettled, len(ratios)
        interval = intervals.paired(ratios or [warm_up], len(self.thresholds), last=last)
        advice = f"time was up after {pairs} pair{'' if pairs == 1 else 's'}; raise --time"
        return timing_check(benchmark, interval, self.thresholds[name], advice, pairs)


def _same_counters(baseline: Run, candidate: Run) -> bool:
    shared = baseline.keys() & candidate.keys()
    return all(baseline[name].facts.counters == candidate[name].facts.counters for name in shared)


def compare_live(run_pair: RunPair, settings: RunSettings, *, warm_up: bool = True) -> Findings:
    """The order is random, and every second pair reverses it, so a steady drift cancels out."""
    started, order = pauses.awake_s(), list(ROLES)
    timeout_s = max(settings.time_s, FIRST_RUN_TIMEOUT_S)
    baseline, candidate, test = list[Run](), list[Run](), _SequentialTest({})
    with pauses.watching(), settings.reporter.task("Comparing") as update:
        for pairs in count(1):
            order = random.sample(order, 2) if pairs % 2 else order[::-1]
            # The second pair also runs every benchmark, to show that the counters repeat.
            wanted = set(test.unsettled) if pairs > 2 else None
            runs = pauses.unpaused(partial(run_pair, wanted, timeout_s, order))
            baseline.append(runs["baseline"])
            candidate.append(runs["candidate"])
            elapsed_s = pauses.awake_s() - started
            if pairs == 1:
                timeout_s = timeout_after(elapsed_s)
                first = group_by_benchmark(baseline, candidate).values()
                test = _SequentialTest(timing_thresholds(first, settings.thresholds))
            if not (warm_up and pairs == 1 and elapsed_s < _MAX_WARM_UP_SHARE * settings.time_s):
                test.add(baseline[-1], candidate[-1])
            out_of_time = elapsed_s + elapsed_s / pairs > settings.time_s
            # If the counters differ, a second pair must confirm that, however long it takes.
            if pairs == 1 and out_of_time and _same_counters(baseline[0], candidate[0]):
                break
            if pairs > 1 and (out_of_time or not test.unsettled):
                break
            update(
                elapsed_s / settings.time_s, f"pair {pairs}, {len(test.unsettled)} still unclear"
            )
    benchmarks = group_by_benchmark(baseline, candidate)
    timings = {name: test.check(benchmarks[name]) for name in test.thresholds}
    found = check_all(benchmarks.values(), timings, settings.thresholds)
    found.elapsed_s = pauses.awake_s() - started
    return found
