"""Gives each timing, counter and budget of a benchmark its verdict."""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence

from pinfer_tune.gate import precision_checks
from pinfer_tune.gate.intervals import Interval
from pinfer_tune.gate.measurements import Benchmark
from pinfer_tune.gate.result import NOT_RECORDED, Check, Findings, Kind, verdict_of
from pinfer_tune.gate.thresholds import Thresholds
from pinfer_tune.measure.quality import Quality, allowed_loss
from pinfer_tune.system.errors import unknown

_COUNTER_ROUNDING = 1e-12  # another program may round a counter that is a ratio
_MAX_NAMES_SHOWN = 5
# The quality budgets, each with the loss that rounding can cause even in a lossless config.
_ROUNDING_LOSS = {
    "kl": allowed_loss(Quality(kl=0), 0, lossy=False),
    "error": allowed_loss(Quality(error=0), 0, lossy=False),
}


def timing_thresholds(benchmarks: Collection[Benchmark], limits: Thresholds) -> dict[str, float]:
    """The threshold of each benchmark whose timing is to be compared."""
    shared = (one for one in benchmarks if one.baseline and not one.why_incomparable)
    found = {one.name: limits.for_timing(one.name, one.timing_metric) for one in shared}
    return {name: threshold for name, threshold in found.items() if threshold is not None}


def timing_check(
    benchmark: Benchmark,
    interval: Interval,
    threshold: float,
    reason_if_inconclusive: str,
    pairs: int | None = None,
) -> Check:
    verdict, is_bounded = interval.verdict(threshold), interval.margin < math.log(1e6)
    return benchmark.check(
        benchmark.timing_metric,
        "timing",
        verdict,
        baseline=statistics.median(one.timing.value for one in benchmark.baseline),
        candidate=statistics.median(one.timing.value for one in benchmark.candidate),
        change=math.expm1(interval.centre),
        low=math.expm1(interval.centre - interval.margin) if is_bounded else None,
        high=math.expm1(interval.centre + interval.margin) if is_bounded else None,
        threshold=threshold,
        pairs=pairs,
        reason=reason_if_inconclusive if verdict == "inconclusive" else None,
    )


def _counter_check(benchmark: Benchmark, metric: str, threshold: float) -> Check | None:
    before, after = benchmark.counter_values(metric)
    if not before:
        return None
    if not after:
        return benchmark.check(metric, "counter", "incomparable", reason=NOT_RECORDED)
    if len(before) > 1 or len(after) > 1:
        reason = "it differs between runs of one side"
        return benchmark.check(
            metric, "counter", "inconclusive", threshold=threshold, reason=reason
        )
    (baseline,), (candidate,) = before, after
    old, new = (candidate, baseline) if metric.endswith("hit_rate") else (baseline, candidate)
    verdict, change = verdict_of(old, new, threshold + _COUNTER_ROUNDING)
    figures = {"baseline": baseline, "candidate": candidate, "change": change}
    return benchmark.check(metric, "counter", verdict, threshold=threshold, **figures)


def _budget_check(benchmark: Benchmark, metric: str, threshold: float) -> Check:
    before, after = (
        [one.facts.budgets[metric] for one in side if metric in one.facts.budgets]
        for side in benchmark.sides
    )
    if not after:
        return benchmark.check(metric, "budget", "incomparable", reason=NOT_RECORDED)
    values, budget, reason = [use.value for use in after], min(use.budget for use in after), None
    baseline_budget = min((use.budget for use in before), default=budget)
    if budget > baseline_budget:
        reason = "the candidate's budget is larger than the baseline's"
        if metric in _ROUNDING_LOSS:  # otherwise it could excuse any loss by raising its budget
            budget = min(budget, max(baseline_budget, _ROUNDING_LOSS[metric]))
            reason += ", so it is held to the baseline's"
    is_finite = all(map(math.isfinite, values))
    return benchmark.check(
        metric,
        "budget",
        "pass" if is_finite and max(values) <= budget * (1 + threshold) else "regression",
        baseline=max((use.value for use in before if math.isfinite(use.value)), default=None),
        candidate=max(values) if is_finite else None,
        threshold=threshold,
        budget=budget,
        reason=reason if is_finite else "it is not a finite number",
    )


def _exact_metrics(benchmark: Benchmark) -> dict[str, Kind]:
    """The names of its counters and budgets, which are compared without statistics."""
    kinds: dict[str, Kind] = {}
    for one in benchmark.baseline + benchmark.candidate:
        kinds |= dict.fromkeys(one.facts.counters, "counter")
        kinds |= dict.fromkeys(one.facts.budgets, "budget")
        kinds |= dict.fromkeys(precision_checks.metrics(one), "counter")
    return kinds


def _benchmark_checks(
    benchmark: Benchmark, timing: Check | None, thresholds: Thresholds
) -> Iterator[Check | None]:
    kinds = _exact_metrics(benchmark)
    limits = {metric: thresholds.for_exact(benchmark.name, metric) for metric in kinds}
    exact = {metric: limit for metric, limit in limits.items() if limit is not None}
    is_timed = thresholds.for_timing(benchmark.name, benchmark.timing_metric) is not None
    if benchmark.why_incomparable:
        if exact or is_timed:
            yield benchmark.untimed(benchmark.why_incomparable)
        return
    for metric in list(exact):  # Precision comes first: a speed means little at another one.
        if metric in precision_checks.SOURCE_LOSS_FLOORS:
            yield precision_checks.weights_check(benchmark, metric, exact.pop(metric))
        elif metric == precision_checks.KV_CACHE_BITS and any(
            one.kv_cache_bits for one in benchmark.candidate
        ):
            yield precision_checks.kv_cache_check(benchmark, exact.pop(metric))
    if is_timed and benchmark.baseline:
        yield timing or benchmark.untimed("it did not run every time")
    for metric, threshold in exact.items():
        check = _counter_check if kinds[metric] == "counter" else _budget_check
        yield check(benchmark, metric, threshold)
    failure = next(filter(None, (one.quality_failure for one in benchmark.candidate)), None)
    if failure and thresholds.for_exact(benchmark.name, "quality") is not None:
        yield benchmark.check("quality", "budget", "regression", reason=failure)


def short_list(names: Sequence[str]) -> str:
    hidden = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + (f", and {hidden} more" if hidden > 0 else "")


def _notes(benchmarks: Collection[Benchmark], thresholds: Thresholds) -> Iterator[str]:
    if new := [one.name for one in benchmarks if not one.baseline]:
        yield f"New in the candidate, so not compared: {short_list(new)}."
    names_by_label: dict[str, list[str]] = {}
    for benchmark in benchmarks:
        for label in {one.facts.label for one in benchmark.baseline + benchmark.candidate}:
            if label and thresholds.timings:
                names_by_label.setdefault(label, []).append(benchmark.name)
    for label, names in names_by_label.items():
        yield f"These speeds are {label}: {short_list(names)}."
    figures = [(b.name, m) for b in benchmarks for m in (b.timing_metric, *_exact_metrics(b))]
    known = dict.fromkeys(part.rpartition("::")[2] for figure in figures for part in figure)
    for key in thresholds.unused_keys(figures):
        yield f"A threshold has no effect: {unknown('name', key, known)}"


def check_all(
    benchmarks: Collection[Benchmark], timings: Mapping[str, Check], thresholds: Thresholds
) -> Findings:
    """The caller checks the timings, because live and saved runs need different statistics."""
    found = Findings([], list(_notes(benchmarks, thresholds)))
    for one in benchmarks:
        found.checks += filter(None, _benchmark_checks(one, timings.get(one.name), thresholds))
    if not found.checks:
        found.notes.append(
            "Nothing is left to compare: every figure is left out, or none is a counter."
        )
    return found
