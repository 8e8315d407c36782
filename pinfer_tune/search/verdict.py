"""What a search has shown."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic

from pinfer_tune.measure.paired import Ratio
from pinfer_tune.measure.speed import Speed
from pinfer_tune.search.config import C
from pinfer_tune.search.objective import Objective
from pinfer_tune.search.study import Trial

NO_CLAIM = Ratio(1, 1, 1, pairs=0)


@dataclass(frozen=True)
class Verdict(Generic[C]):
    params: C
    measured: Speed
    default: Speed
    speedup: Ratio = NO_CLAIM
    unproven: Ratio | None = None  # the rival's speed-up, where the default was kept
    over_min_speed: Ratio | None = None
    notes: tuple[str, ...] = ()
    confirmed: bool = True  # False where the search ended without its proof


def best_single_run(trials: Iterable[Trial[C]], objective: Objective) -> Trial[C] | None:
    """Of those that beat the default. A lossy config's quality is not yet known, so it is out."""
    ahead = [
        trial
        for trial in trials
        if trial.outcome == "ok" and not trial.params.lossy_kind and (trial.value or 0) > 1
        if trial.measured and trial.measured.tokens_per_s >= (objective.min_tokens_per_s or 0)
    ]
    return leader(ahead)


def leader(trials: Iterable[Trial[C]]) -> Trial[C] | None:
    return max(trials, key=lambda trial: trial.value or 0, default=None)
