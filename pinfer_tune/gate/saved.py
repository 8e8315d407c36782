"""Compares saved runs. Each file is from its own process, so several show the noise of runs."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pinfer_tune.gate import intervals
from pinfer_tune.gate.checks import check_all, timing_check, timing_thresholds
from pinfer_tune.gate.measurements import Benchmark, Measurement, group_by_benchmark
from pinfer_tune.gate.result import Check, Findings
from pinfer_tune.gate.saved_formats import SavedRun
from pinfer_tune.gate.thresholds import Thresholds
from pinfer_tune.measure.device import same_memory
from pinfer_tune.system.errors import InputError

DEFAULT_DRIFT = 0.04
_FREQUENCY = re.compile(r"\s*(?:@|at)?\s*[\d.]+\s*[GM]Hz", re.IGNORECASE)
_TYPICAL_RISK_DIVISOR = 10  # a second test of the same runs may add only a little risk
# Another instruction set rounds differently, which can send a few tokens to other experts.
_ROUTING_COUNTERS, _MAX_ROUTING_CHANGE = ("read_bytes_per_token", "hit_rate"), 0.02
_TOO_FEW = (
    "one run cannot show the noise between runs; save five a side, or compare live, "
    "or use --counters-only"
)
_NO_SPEED = "the runs were too short to give a speed"
_UNCLEAR = "the runs vary too much to settle it; save more of them, or compare live"


def _differences(first: Mapping[str, Any], *others: Mapping[str, Any]) -> str:
    found = []
    for other in others:
        for name, old in first.items():
            new = other.get(name, old)
            if name == "cpu":
                old, new = (_FREQUENCY.sub("", str(cpu)).strip() for cpu in (old, new))
            if not (same_memory(old, new) if name == "memory_bytes" else old == new):
                found.append(f"{name}: {old} against {new}")
    return "; ".join(dict.fromkeys(found))


def _require_one_tool(baseline: Sequence[SavedRun], candidate: Sequence[SavedRun]) -> None:
    for first, *others in (baseline, candidate):
        if odd := next((one for one in others if one.tool != first.tool), None):
            raise InputError(f"{first.path} is from {first.tool}, but {odd.path} from {odd.tool}")
    if baseline[0].tool != candidate[0].tool:
        raise InputError(
            f"the baseline is from {baseline[0].tool} and the candidate from {candidate[0].tool}"
        )


def _machine_mismatch(runs: Sequence[SavedRun]) -> str | None:
    if not all(one.machine["cpu"] for one in runs):
        return "a result does not name its processor, so it may be from another machine"
    if differences := _differences(*(one.machine for one in runs)):
        return f"the timings are from different machines ({differences})"
    return None


def _independent_runs(side: Sequence[SavedRun], other: Sequence[SavedRun]) -> list[SavedRun]:
    """Drops copies of a run, and files that both sides name, since they add no evidence."""
    theirs = {one.path.resolve() for one in other}
    own = [one for one in side if one.path.resolve() not in theirs]
    return list({one.fingerprint: one for one in own or side[:1]}.values())


def _took_turns(baseline: Sequence[SavedRun], candidate: Sequence[SavedRun]) -> bool:
    """Whether the runs' dates alternate, as in ABAB or ABBA. Then both saw the same drift."""
    dates = [(one.date, side) for side, runs in enumerate((baseline, candidate)) for one in runs]
    if not all(date for date, _ in dates):
        return False
    changes = sum(a[1] != b[1] for a, b in pairwise(sorted(dates)))
    return changes >= max(len(baseline), len(candidate), 2)


def _best_rounds(side: Sequence[Measurement]) -> list[Measurement]:
    return [
        replace(one, timing=replace(one.timing, value=one.timing.best or one.timing.value))
        for one in side
    ]


def _timing_check(benchmark: Benchmark, threshold: float, benchmarks: int, drift: float) -> Check:
    """Compares the runs' fastest rounds, which noise moves least, and also their typical ones."""

    def check(sides: list[list[Measurement]], risk_shares: int) -> Check:
        before, after = ([one.timing for one in side] for side in sides)
        interval = intervals.unpaired(before, after, risk_shares, threshold, drift)
        return timing_check(Benchmark(benchmark.name, *sides), interval, threshold, _UNCLEAR)

    sides = [[one for one in side if not math.isnan(one.timing.value)] for side in benchmark.sides]
    if not all(sides):
        return benchmark.untimed(_NO_SPEED, "inconclusive")
    typical = check(sides, benchmarks * _TYPICAL_RISK_DIVISOR)
    if min(map(len, sides)) < 2:
        return typical.model_copy(update={"reason": _TOO_FEW})
    best = check([_best_rounds(side) for side in sides], benchmarks)
    if typical.verdict == "regression" and best.verdict != "regression":
        return typical.model_copy(update={"reason": "its typical round is slower, if not its best"})
    return best


def _excuse_rerouting(check: Check) -> Check:
    is_small = abs(check.change or math.inf) <= _MAX_ROUTING_CHANGE
    if check.metric in _ROUTING_COUNTERS and check.verdict != "pass" and is_small:
        reason = "another instruction set may round, and so route, that differently"
        return check.model_copy(update={"verdict": "inconclusive", "reason": reason})
    return check


def _describe_runs(role: str, runs: Sequence[SavedRun]) -> str:
    if len(runs) == 1:
        return f"The {role} has 1 run, {runs[0].path}."
    return f"The {role} has {len(runs)} runs, from {runs[0].path} to {runs[-1].path}."


def _benchmarks(*sides: Sequence[SavedRun]) -> dict[str, Benchmark]:
    return group_by_benchmark(*([file.run for file in side] for side in sides))


def compare_saved(
    baseline: Sequence[SavedRun],
    candidate: Sequence[SavedRun],
    thresholds: Thresholds,
    drift: float | None,
) -> Findings:
    _require_one_tool(baseline, candidate)
    files = [*baseline, *candidate]
    benchmarks = _benchmarks(baseline, candidate).values()
    limits, mismatch = timing_thresholds(benchmarks, thresholds), _machine_mismatch(files)
    is_timed = bool(limits) and not mismatch
    before, after = _independent_runs(baseline, candidate), _independent_runs(candidate, baseline)

    notes: list[str] = []
    if len(files) > 2:
        notes += _describe_runs("baseline", before), _describe_runs("candidate", after)
    if copies := len(files) - len(before) - len(after):
        notes.append(f"Left out of the timings, as copies or on both sides: {copies} of the files.")
    if drift is None:
        drift = 0 if _took_turns(before, after) else DEFAULT_DRIFT
        if drift and is_timed and min(len(before), len(after)) > 1:
            notes.append(
                "The runs' dates do not show that the sides took turns, so each interval allows "
                f"{drift:.0%} for the machine's drift."
            )
    if is_timed and (differences := _differences(*(one.settings for one in files))):
        notes.append(f"The runs differ in {differences}.")

    if mismatch:
        timings = {one.name: one.untimed(mismatch) for one in benchmarks}
    else:
        timings = {
            name: _timing_check(benchmark, limits[name], len(limits), drift)
            for name, benchmark in _benchmarks(before, after).items()
            if name in limits and all(benchmark.sides)
        }
    found = check_all(benchmarks, timings, thresholds)
    if len({(one.machine.get("machine"), one.machine.get("isa")) for one in files}) > 1:
        found.checks = [_excuse_rerouting(check) for check in found.checks]
    return Findings(found.checks, notes + found.notes)
