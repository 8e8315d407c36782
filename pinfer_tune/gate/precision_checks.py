"""Checks that the candidate has not lowered the precision of its weights or of its KV cache."""

import math
from collections.abc import Iterator
from functools import partial

from pinfer_tune.gate.measurements import Benchmark, Measurement, WeightPrecision
from pinfer_tune.gate.result import NOT_RECORDED, Check, verdict_of
from pinfer_tune.store.store import Conversion

KV_CACHE_BITS = "kv_cache_bits"
# The loss against the user's file may rise by this much, which is about what f16 rounds away.
SOURCE_LOSS_FLOORS = {"source_kl": 1e-4, "source_error": 2e-3}
_WEIGHT_ERROR_FLOOR = 1e-3
_MIN_TOLERANCE = 0.1  # one store's loss differs by a few percent between instruction sets
_BITS = {"q4_0": 4, "q8_0": 8}
_FULL_BITS = 16  # for f16, and for weights kept in the file's own types


def weight_precision(quant: str, conversion: Conversion | None) -> WeightPrecision:
    """A conversion's error covers only the weights that it changed, so this scales it to all."""
    error = conversion.error * math.sqrt(conversion.share) if conversion else None
    return WeightPrecision(quant=quant, error=error)


def metrics(measurement: Measurement) -> Iterator[str]:
    """The names of the precision checks that apply to a measurement."""
    facts = measurement.facts
    if recorded := SOURCE_LOSS_FLOORS.keys() & facts.counters.keys():
        yield min(recorded)
    elif facts.packed:
        yield "source_error" if "error" in facts.budgets else "source_kl"
    if measurement.kv_cache_bits:
        yield KV_CACHE_BITS


def _is_exact(weights: WeightPrecision) -> bool:
    return weights.error is not None and weights.error <= _WEIGHT_ERROR_FLOOR


def _is_coarser(baseline: WeightPrecision, candidate: WeightPrecision, tolerance: float) -> bool:
    if baseline.error is not None and candidate.error is not None:
        return candidate.error > baseline.error * (1 + tolerance) + _WEIGHT_ERROR_FLOOR
    return _BITS.get(candidate.quant, _FULL_BITS) < _BITS.get(baseline.quant, _FULL_BITS)


def _describe(weights: WeightPrecision) -> str:
    quant = "the file's own types" if weights.quant == "own" else weights.quant
    return quant if weights.error is None else f"{quant} (a relative error of {weights.error:.2%})"


def weights_check(benchmark: Benchmark, metric: str, threshold: float) -> Check | None:
    """Compares the measured losses or, if a side has none, how the weights were stored."""
    floor, tolerance = SOURCE_LOSS_FLOORS[metric], max(threshold, _MIN_TOLERANCE)
    old, new = (max(values, default=None) for values in benchmark.counter_values(metric))
    check = partial(benchmark.check, metric, "counter", baseline=old, candidate=new)
    if old is not None and new is not None:
        verdict, change = verdict_of(old, new, tolerance, floor)
        why = "its weights are further from the model's file" if verdict == "regression" else None
        return check(verdict, change=change, threshold=tolerance, reason=why)

    before, after = (
        dict.fromkeys(one.facts.packed for one in side if one.facts.packed)
        for side in benchmark.sides
    )
    is_lossless = new <= floor if new is not None else after and all(map(_is_exact, after))
    if is_lossless or not benchmark.baseline:
        return None
    if coarser := [(a, b) for a in before for b in after if _is_coarser(a, b, tolerance)]:
        was, now = map(_describe, coarser[0])
        return check("regression", reason=f"its weights went from {was} to {now}")
    if not after and new is None:
        return check("incomparable", reason=NOT_RECORDED)
    if not (before and after):
        reason = "the baseline does not record it; save the baseline again"
        return check("inconclusive", reason=reason)
    return None


def kv_cache_check(benchmark: Benchmark, threshold: float) -> Check | None:
    """llama-bench measures no quality, so without this a coarser cache would look like a gain."""
    old, new = (
        min((one.kv_cache_bits for one in side if one.kv_cache_bits), default=None)
        for side in benchmark.sides
    )
    if not (old and new and new * (1 + threshold) < old):
        return None
    figures = {"baseline": old, "candidate": new, "change": old / new - 1, "threshold": threshold}
    reason = "its KV cache has a lower precision"
    return benchmark.check(KV_CACHE_BITS, "counter", "regression", reason=reason, **figures)
