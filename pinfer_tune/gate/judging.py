"""From the runs of both sides to verdicts."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from pinfer_tune.gate.intervals import Interval
from pinfer_tune.gate.observed import Observed, Run
from pinfer_tune.gate.precision import (
    CACHE_BITS,
    SOURCE_FLOORS,
    cache_checks,
    source_checks,
    source_metric,
)
from pinfer_tune.gate.result import Check, Kind, Verdict
from pinfer_tune.gate.thresholds import Thresholds
from pinfer_tune.measure.quality import Quality, allowed_loss
from pinfer_tune.system.errors import unknown

_ROUNDING = 1e-12  # of a counter that is a ratio, as another program may write it
_NAMED = 5
# The budgets for quality, each with the loss that even a lossless config may show.
_ROUNDING_LOSS = {
    "kl": allowed_loss(Quality(kl=0), 0, lossy=False),
    "error": allowed_loss(Quality(error=0), 0, lossy=False),
}


@dataclass(frozen=True)
class Judged:
    checks: list[Check]
    notes: list[str]
    elapsed_s: float = 0


@dataclass(frozen=True)
class Seen:
    """Every run of one benchmark, on each side."""

    name: str
    baseline: list[Observed]
    candidate: list[Observed]

    @property
    def metric(self) -> str:
        return (self.baseline or self.candidate)[0].timing.metric

    @property
    def mismatch(self) -> str | None:
        if not self.candidate:
            return "it is missing from the candidate"
        if len({one.facts.work for one in self.baseline + self.candidate} - {None}) > 1:
            return "the two sides ran on other weights or tokens"
        return None

    def exact_metrics(self) -> dict[str, Kind]:
        found: dict[str, Kind] = {}
        for one in self.baseline + self.candidate:
            found |= dict.fromkeys(one.facts.counters, "counter")
            found |= dict.fromkeys(one.facts.budgets, "budget")
            if source := source_metric(one.facts):
                found[source] = "counter"
            if one.cache_bits:
                found[CACHE_BITS] = "counter"
        return found


def gathered(baseline: Sequence[Run], candidate: Sequence[Run]) -> list[Seen]:
    names = dict.fromkeys(name for run in (*baseline, *candidate) for name in run)
    return [
        Seen(name, *([run[name] for run in runs if name in run] for runs in (baseline, candidate)))
        for name in names
    ]


def timed(benchmarks: Sequence[Seen], thresholds: Thresholds) -> dict[str, float]:
    """The threshold of each timing that is to be compared."""
    shared = (seen for seen in benchmarks if seen.baseline and not seen.mismatch)
    found = {seen.name: thresholds.of_timing(seen.name, seen.metric) for seen in shared}
    return {name: threshold for name, threshold in found.items() if threshold is not None}


def timing_verdict(interval: Interval, threshold: float) -> Verdict:
    limit = math.log1p(threshold)
    low, high = interval.centre - interval.margin, interval.centre + interval.margin
    if low > limit:
        return "regression"
    if high < -limit:
        return "improved"
    return "pass" if high <= limit else "inconclusive"


def timing_check(
    seen: Seen, interval: Interval, threshold: float, if_unclear: str, pairs: int | None = None
) -> Check:
    verdict, bounded = timing_verdict(interval, threshold), interval.margin < math.log(1e6)
    return Check(
        benchmark=seen.name,
        metric=seen.metric,
        kind="timing",
        verdict=verdict,
        baseline=statistics.median(one.timing.value for one in seen.baseline),
        candidate=statistics.median(one.timing.value for one in seen.candidate),
        change=math.expm1(interval.centre),
        low=math.expm1(interval.centre - interval.margin) if bounded else None,
        high=math.expm1(interval.centre + interval.margin) if bounded else None,
        threshold=threshold,
        pairs=pairs,
        reason=if_unclear if verdict == "inconclusive" else None,
    )


def incomparable(seen: Seen, reason: str, metric: str = "", kind: Kind = "timing") -> Check:
    metric = metric or seen.metric
    return Check(
        benchmark=seen.name, metric=metric, kind=kind, verdict="incomparable", reason=reason
    )


def _counter_checks(seen: Seen, metric: str, threshold: float) -> Iterator[Check]:
    before, after = (
        {one.facts.counters[metric] for one in side if metric in one.facts.counters}
        for side in (seen.baseline, seen.candidate)
    )
    if not before:
        return
    if not after:
        yield incomparable(seen, "the candidate does not record it", metric, "counter")
        return
    check = partial(Check, benchmark=seen.name, metric=metric, kind="counter", threshold=threshold)
    if len(before) > 1 or len(after) > 1:
        yield check(verdict="inconclusive", reason="it differs between runs of one side")
        return
    (baseline,), (candidate,) = before, after
    old, new = (candidate, baseline) if metric.endswith("hit_rate") else (baseline, candidate)
    allowed = 1 + threshold + _ROUNDING
    yield check(
        verdict="regression"
        if new > old * allowed
        else "improved"
        if old > new * allowed
        else "pass",
        baseline=baseline,
        candidate=candidate,
        change=new / old - 1 if old else None if new else 0,
    )


def _budget_checks(seen: Seen, metric: str, threshold: float) -> Iterator[Check]:
    before, after = (
        [one.facts.budgets[metric] for one in side if metric in one.facts.budgets]
        for side in (seen.baseline, seen.candidate)
    )
    if not after:
        yield incomparable(seen, "the candidate does not record it", metric, "budget")
        return
    values, budget, reason = [one.value for one in after], min(one.budget for one in after), None
    baselines = min((one.budget for one in before), default=budget)
    if budget > baselines:
        reason = "the candidate's budget is larger than the baseline's"
        if metric in _ROUNDING_LOSS:  # or it could lose any quality, by allowing itself that
            budget = min(budget, max(baselines, _ROUNDING_LOSS[metric]))
            reason += ", so it is held to the baseline's"
    if not (finite := all(map(math.isfinite, values))):
        reason = "it is not a finite number"
    yield Check(
        benchmark=seen.name,
        metric=metric,
        kind="budget",
        verdict="pass" if finite and max(values) <= budget * (1 + threshold) else "regression",
        baseline=max((one.value for one in before if math.isfinite(one.value)), default=None),
        candidate=max(values) if finite else None,
        threshold=threshold,
        budget=budget,
        reason=reason,
    )


def _checks(seen: Seen, timing: Check | None, thresholds: Thresholds) -> Iterator[Check]:
    levels = {metric: thresholds.of_exact(seen.name, metric) for metric in seen.exact_metrics()}
    exact = {metric: level for metric, level in levels.items() if level is not None}
    if seen.mismatch:
        if exact or thresholds.of_timing(seen.name, seen.metric) is not None:
            yield incomparable(seen, seen.mismatch)
        return
    sides = seen.baseline, seen.candidate
    for metric in list(exact):  # first, since a speed means little at another precision
        if metric in SOURCE_FLOORS:
            yield from source_checks(seen.name, metric, *sides, exact.pop(metric))
        elif metric == CACHE_BITS and any(one.cache_bits for one in seen.candidate):
            yield from cache_checks(seen.name, *sides, exact.pop(metric))
    if timing:
        yield timing
    elif seen.baseline and thresholds.of_timing(seen.name, seen.metric) is not None:
        yield incomparable(seen, "it did not run every time")
    for metric, threshold in exact.items():
        is_counter = seen.exact_metrics()[metric] == "counter"
        yield from (_counter_checks if is_counter else _budget_checks)(seen, metric, threshold)
    breach = next((one.breach for one in seen.candidate if one.breach), None)
    if breach and thresholds.of_exact(seen.name, "quality") is not None:
        yield Check(
            benchmark=seen.name,
            metric="quality",
            kind="budget",
            verdict="regression",
            reason=breach,
        )


def listed(names: Sequence[str]) -> str:
    more = f", and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _notes(benchmarks: Sequence[Seen], thresholds: Thresholds) -> Iterator[str]:
    if new := [seen.name for seen in benchmarks if not seen.baseline]:
        yield f"New in the candidate, so not compared: {listed(new)}."
    labelled: dict[str, list[str]] = {}
    for seen in benchmarks:
        for label in {one.facts.label for one in seen.baseline + seen.candidate}:
            if label and thresholds.timings:
                labelled.setdefault(label, []).append(seen.name)
    for label, names in labelled.items():
        yield f"These speeds are {label}: {listed(names)}."
    figures = [(s.name, metric) for s in benchmarks for metric in (s.metric, *s.exact_metrics())]
    known = dict.fromkeys(part.rpartition("::")[2] for figure in figures for part in figure)
    for key in thresholds.unused(figures):
        yield f"A threshold has no effect: {unknown('name', key, known)}"


def judged(
    benchmarks: Sequence[Seen],
    timings: Mapping[str, Check],
    thresholds: Thresholds,
    elapsed_s: float = 0,
) -> Judged:
    checks = [c for seen in benchmarks for c in _checks(seen, timings.get(seen.name), thresholds)]
    notes = list(_notes(benchmarks, thresholds))
    if not checks:
        notes.append("Nothing is left to compare: every figure is left out, or none is a counter.")
    return Judged(checks, notes, elapsed_s)
