"""The best of many noisy runs flatters itself, so the search's result is measured again."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from pinfer_tune.engine.params import Params
from pinfer_tune.errors import RunError
from pinfer_tune.measure.paired import Ratio, geometric_mean, paired_ratio, rounds
from pinfer_tune.measure.speed import Measured
from pinfer_tune.progress import Reporter
from pinfer_tune.tuning.study import Trial
from pinfer_tune.tuning.target import Target

_FINALISTS, _FINAL_ROUNDS = 4, 3
_LEAST_PAIRS, _MOST_PAIRS = 4, 16


@dataclass(frozen=True)
class Verdict:
    params: Params
    measured: Measured
    default: Measured
    speedup: Ratio
    unproven: Ratio | None = None  # the rival's speed-up, where the default was kept


def _race(
    label: str,
    runs: Sequence[Callable[[], Measured | None]],
    least: int,
    most: int,
    deadline: float,
    reporter: Reporter,
) -> list[list[Measured | None]]:
    """[round][contender]"""
    results, started = [], time.monotonic()
    with reporter.task(label) as update:
        for result in rounds(runs, least=least, most=most, deadline=deadline):
            results.append(result)
            by_time = (time.monotonic() - started) / max(deadline - started, 1e-3)
            update(
                max(len(results) / most, min(by_time, len(results) / least)),
                f"round {len(results)}",
            )
    return results


def _or_none(
    run: Callable[[Params], Measured], params: Params, reporter: Reporter
) -> Measured | None:
    try:
        return run(params)
    except RunError as error:
        reporter.note(f"A finalist failed, and is out: {error}")
        return None


def choose_rival(
    target: Target, trials: Sequence[Trial], deadline: float, reporter: Reporter
) -> Params | None:
    """The best of the trials other than the default, after racing the top few."""
    ran = [trial for trial in trials if trial.tokens_per_s and trial.params != target.default]
    finalists = [
        trial.params for trial in sorted(ran, key=lambda t: -(t.tokens_per_s or 0))[:_FINALISTS]
    ]
    if len(finalists) < 2 or time.monotonic() > deadline:
        return finalists[0] if finalists else None
    runs = [partial(_or_none, target.trial, params, reporter) for params in finalists]
    results = _race("Racing the finalists", runs, 1, _FINAL_ROUNDS, deadline, reporter)
    speeds = {
        params: geometric_mean([run.tokens_per_s for run in column])
        for params, column in zip(finalists, zip(*results, strict=True), strict=True)
        if all(column)
    }
    return max(speeds, key=speeds.__getitem__, default=None)


def _summary(runs: Sequence[Measured]) -> Measured:
    """The counters are the same in every run; speed and memory are not."""
    return runs[0].model_copy(
        update={
            "tokens_per_s": geometric_mean([run.tokens_per_s for run in runs]),
            "peak_rss_bytes": max(run.peak_rss_bytes for run in runs),
        }
    )


def confirm(target: Target, rival: Params | None, deadline: float, reporter: Reporter) -> Verdict:
    """Races the rival against the default, which it must beat by the whole interval."""
    runs: list[Callable[[], Measured | None]] = [partial(target.confirm, target.default)]
    if rival:
        runs.append(partial(_or_none, target.confirm, rival, reporter))
    results = _race(
        "Confirming", runs, _LEAST_PAIRS, _MOST_PAIRS if rival else _LEAST_PAIRS, deadline, reporter
    )
    default_runs, *others = (
        [run for run in column if run] for column in zip(*results, strict=True)
    )
    default, ratio = _summary(default_runs), None
    if rival and len(others[0]) == len(default_runs):
        ratio = paired_ratio(
            *([run.tokens_per_s for run in side] for side in (others[0], default_runs))
        )
        if ratio.low > 1:
            return Verdict(rival, _summary(others[0]), default, ratio)
    return Verdict(target.default, default, default, Ratio(1, 1, 1, pairs=0), unproven=ratio)
