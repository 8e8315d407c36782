"""Compares saved runs. Each is a process of its own, so several show the noise between runs."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pinfer_tune.gate import intervals
from pinfer_tune.gate.judging import (
    Judged,
    Seen,
    gathered,
    incomparable,
    judged,
    timed,
    timing_check,
)
from pinfer_tune.gate.observed import Observed
from pinfer_tune.gate.result import Check
from pinfer_tune.gate.saved import Saved
from pinfer_tune.gate.thresholds import Thresholds
from pinfer_tune.measure.device import same_memory
from pinfer_tune.system.errors import InputError

DEFAULT_DRIFT = 0.04
_FREQUENCY = re.compile(r"\s*(?:@|at)?\s*[\d.]+\s*[GM]Hz", re.IGNORECASE)
_TYPICAL_STRICTNESS = 10  # a second look at the same runs may add only a little to the risk
# Another instruction set rounds otherwise, which can send a few tokens to other experts.
_ROUTED, _REROUTED_SHARE = ("read_bytes_per_token", "hit_rate"), 0.02
_TOO_FEW = (
    "one run cannot show the noise between runs; save five a side, or compare live, "
    "or use --counters-only"
)
_NO_SPEED = "the runs were too short to give a speed"
_UNCLEAR = "the runs vary too much to settle it; save more of them, or compare live"


def _different_values(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for name, one in before.items():
        other = after.get(name, one)
        if name == "cpu":
            one, other = (_FREQUENCY.sub("", str(cpu)).strip() for cpu in (one, other))
        if not (same_memory(one, other) if name == "memory_bytes" else one == other):
            yield f"{name}: {one} against {other}"


def _differences(first: Mapping[str, Any], *others: Mapping[str, Any]) -> str:
    return "; ".join(dict.fromkeys(d for other in others for d in _different_values(first, other)))


def _check_writers(baseline: Sequence[Saved], candidate: Sequence[Saved]) -> None:
    for first, *others in (baseline, candidate):
        if odd := next((one for one in others if one.writer != first.writer), None):
            raise InputError(
                f"{first.path} is from {first.writer}, but {odd.path} from {odd.writer}"
            )
    if baseline[0].writer != candidate[0].writer:
        raise InputError(
            f"the baseline is from {baseline[0].writer} and the candidate from "
            f"{candidate[0].writer}"
        )


def _why_foreign(runs: Sequence[Saved]) -> str | None:
    if not all(one.machine["cpu"] for one in runs):
        return "a result does not name its processor, so it may be from another machine"
    if differences := _differences(*(one.machine for one in runs)):
        return f"the timings are from different machines ({differences})"
    return None


def _independent(side: Sequence[Saved], other: Sequence[Saved]) -> list[Saved]:
    """A copy of a run adds no evidence, and nor does a file that both sides name."""
    theirs = {one.path.resolve() for one in other}
    own = [one for one in side if one.path.resolve() not in theirs]
    return list({one.fingerprint: one for one in own or side[:1]}.values())


def _took_turns(baseline: Sequence[Saved], candidate: Sequence[Saved]) -> bool:
    """Whether the runs' dates alternate, as in ABAB or ABBA. Then both met the same drift."""
    dates = [(one.date, side) for side, runs in enumerate((baseline, candidate)) for one in runs]
    if not all(date for date, _ in dates):
        return False
    changes = sum(a[1] != b[1] for a, b in pairwise(sorted(dates)))
    return changes >= max(len(baseline), len(candidate), 2)


def _at_best(side: Sequence[Observed]) -> list[Observed]:
    return [
        replace(one, timing=replace(one.timing, value=one.timing.best or one.timing.value))
        for one in side
    ]


def _timing(seen: Seen, threshold: float, benchmarks: int, drift: float) -> Check:
    """Noise only ever slows a round, so a run's fastest varies far less than its typical one."""

    def check(runs: Seen, strictness: int = 1) -> Check:
        before, after = ([one.timing for one in side] for side in (runs.baseline, runs.candidate))
        interval = intervals.unpaired(before, after, benchmarks * strictness, threshold, drift)
        return timing_check(runs, interval, threshold, _UNCLEAR)

    baseline, candidate = (
        [one for one in side if not math.isnan(one.timing.value)]
        for side in (seen.baseline, seen.candidate)
    )
    if not (baseline and candidate):
        return incomparable(seen, _NO_SPEED).model_copy(update={"verdict": "inconclusive"})
    typical = check(Seen(seen.name, baseline, candidate), _TYPICAL_STRICTNESS)
    if min(len(baseline), len(candidate)) < 2:
        return typical.model_copy(update={"reason": _TOO_FEW})
    best = check(Seen(seen.name, _at_best(baseline), _at_best(candidate)))
    if typical.verdict == "regression" and best.verdict != "regression":
        return typical.model_copy(update={"reason": "its typical round is slower, if not its best"})
    return best


def _across_instruction_sets(check: Check) -> Check:
    is_small = abs(check.change or math.inf) <= _REROUTED_SHARE
    if check.metric in _ROUTED and check.verdict != "pass" and is_small:
        reason = "another instruction set may round, and so route, that differently"
        return check.model_copy(update={"verdict": "inconclusive", "reason": reason})
    return check


def _described(role: str, runs: Sequence[Saved]) -> str:
    if len(runs) == 1:
        return f"The {role} has 1 run, {runs[0].path}."
    return f"The {role} has {len(runs)} runs, from {runs[0].path} to {runs[-1].path}."


def compare_saved(
    baseline: Sequence[Saved],
    candidate: Sequence[Saved],
    thresholds: Thresholds,
    drift: float | None,
) -> Judged:
    _check_writers(baseline, candidate)
    every = [*baseline, *candidate]
    before, after = _independent(baseline, candidate), _independent(candidate, baseline)
    benchmarks = gathered([one.run for one in baseline], [one.run for one in candidate])
    evidence = {s.name: s for s in gathered([o.run for o in before], [o.run for o in after])}
    limits, foreign = timed(benchmarks, thresholds), _why_foreign(every)

    notes = (
        [] if len(every) == 2 else [_described("baseline", before), _described("candidate", after)]
    )
    if repeats := len(every) - len(before) - len(after):
        notes.append(
            f"Left out of the timings, as copies or on both sides: {repeats} of the files."
        )
    is_timed = bool(limits) and not foreign
    if drift is None:
        drift = 0 if _took_turns(before, after) else DEFAULT_DRIFT
        if drift and is_timed and min(len(before), len(after)) > 1:
            notes.append(
                "The runs' dates do not show that the sides took turns, so each interval allows "
                f"{drift:.0%} for the machine's drift."
            )
    if is_timed and (differences := _differences(*(one.setting for one in every))):
        notes.append(f"The runs differ in {differences}.")

    timings = {}
    for seen in (seen for seen in benchmarks if seen.name in limits):
        runs = evidence.get(seen.name)
        if foreign:
            timings[seen.name] = incomparable(seen, foreign)
        elif runs and runs.baseline and runs.candidate:
            timings[seen.name] = _timing(runs, limits[seen.name], len(limits), drift)
    found = judged(benchmarks, timings, thresholds)
    if len({(one.machine.get("machine"), one.machine.get("isa")) for one in every}) > 1:
        found = replace(found, checks=[*map(_across_instruction_sets, found.checks)])
    return replace(found, notes=[*notes, *found.notes])
