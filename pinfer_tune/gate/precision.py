"""Whether the candidate holds the model less exactly: its weights, or a runtime's KV cache."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from pinfer_tune.gate.observed import Facts, Observed, Packed
from pinfer_tune.gate.result import Check
from pinfer_tune.store.store import Conversion

CACHE_BITS = "kv_cache_bits"
# A loss against the user's file may rise by this much, which is about what f16 rounds away.
SOURCE_FLOORS = {"source_kl": 1e-4, "source_error": 2e-3}
_WEIGHT_ERROR_FLOOR = 1e-3
_TOLERANCE = 0.1  # one store's loss differs by a few percent between instruction sets
_BITS = {"q4_0": 4, "q8_0": 8}
_FULL_BITS = 16  # f16, or the types that the file itself has


def packed_as(quant: str, conversion: Conversion | None) -> Packed:
    """A conversion's error is of the weights that it changed, and ours is of them all."""
    error = conversion.error * math.sqrt(conversion.share) if conversion else None
    return Packed(quant=quant, error=error)


def source_metric(facts: Facts) -> str | None:
    """The name that this benchmark's loss against the user's file has, or would have."""
    if measured := SOURCE_FLOORS.keys() & facts.counters.keys():
        return min(measured)
    if not facts.packed:
        return None
    return "source_error" if "error" in facts.budgets else "source_kl"


def _is_exact(packed: Packed) -> bool:
    return packed.error is not None and packed.error <= _WEIGHT_ERROR_FLOOR


def _is_coarser(baseline: Packed, candidate: Packed, tolerance: float) -> bool:
    if baseline.error is not None and candidate.error is not None:
        return candidate.error > baseline.error * (1 + tolerance) + _WEIGHT_ERROR_FLOOR
    return _BITS.get(candidate.quant, _FULL_BITS) < _BITS.get(baseline.quant, _FULL_BITS)


def _in_words(packed: Packed) -> str:
    quant = "the file's own types" if packed.quant == "own" else packed.quant
    return quant if packed.error is None else f"{quant} (a relative error of {packed.error:.2%})"


def source_checks(
    name: str,
    metric: str,
    baseline: Sequence[Observed],
    candidate: Sequence[Observed],
    threshold: float,
) -> Iterator[Check]:
    """By the measured loss. Where a side lacks that, by what packing did to the weights."""
    floor, tolerance = SOURCE_FLOORS[metric], max(threshold, _TOLERANCE)
    old, new = (
        max(
            (one.facts.counters[metric] for one in side if metric in one.facts.counters),
            default=None,
        )
        for side in (baseline, candidate)
    )
    check = partial(
        Check, benchmark=name, metric=metric, kind="counter", baseline=old, candidate=new
    )
    if old is not None and new is not None:
        most, is_better = old * (1 + tolerance) + floor, old > new * (1 + tolerance) + floor
        yield check(
            verdict="regression" if new > most else "improved" if is_better else "pass",
            change=new / old - 1 if old > floor else None if new > floor else 0,
            threshold=tolerance,
            reason="its weights are further from the model's file" if new > most else None,
        )
        return

    before, after = (
        dict.fromkeys(one.facts.packed for one in side if one.facts.packed)
        for side in (baseline, candidate)
    )
    is_exact = new <= floor if new is not None else after and all(map(_is_exact, after))
    if is_exact or not baseline:
        return
    coarser = [(a, b) for a in before for b in after if _is_coarser(a, b, tolerance)]
    if coarser:
        was, now = map(_in_words, coarser[0])
        yield check(verdict="regression", reason=f"its weights went from {was} to {now}")
    elif not after and new is None:
        yield check(verdict="incomparable", reason="the candidate does not record it")
    elif not (before and after):
        reason = "the baseline does not record it; save the baseline again"
        yield check(verdict="inconclusive", reason=reason)


def cache_checks(
    name: str, baseline: Sequence[Observed], candidate: Sequence[Observed], threshold: float
) -> Iterator[Check]:
    """llama-bench measures no quality, so a speed that was bought with bits would pass unseen."""
    old, new = (
        min((one.cache_bits for one in side if one.cache_bits), default=None)
        for side in (baseline, candidate)
    )
    if old and new and new * (1 + threshold) < old:
        yield Check(
            benchmark=name,
            metric=CACHE_BITS,
            kind="counter",
            verdict="regression",
            baseline=old,
            candidate=new,
            change=old / new - 1,
            threshold=threshold,
            reason="its KV cache has a lower precision",
        )
