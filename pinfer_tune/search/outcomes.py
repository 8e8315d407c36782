"""What comes of one run, of one trial, and of a whole search."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel

from pinfer_tune.measure.paired import Ratio
from pinfer_tune.measure.speed import Speed
from pinfer_tune.results.objective import Objective
from pinfer_tune.search.coordinates import Coordinates
from pinfer_tune.system.errors import (
    DamagedStoreError,
    HangError,
    OutOfMemoryError,
    SlowPromptsError,
    WrongAnswerError,
)

C = TypeVar("C", bound=BaseModel)  # a config: a frozen model with a value for every knob

FaultKind = Literal["crash", "hang", "out_of_memory", "wrong_answer", "slow_prompts"]
# A pruned trial was cut short. A lost one was running when its tuner stopped, or its time ran out.
Outcome = Literal["ok", "pruned", "running", "lost"] | FaultKind

NO_CLAIM = Ratio(1, 1, 1, pairs=0)

_FAULT_KINDS: dict[type[Exception], FaultKind] = {
    HangError: "hang",
    OutOfMemoryError: "out_of_memory",
    WrongAnswerError: "wrong_answer",
    SlowPromptsError: "slow_prompts",
}
_MOST_FAULTS = 2  # of a component that has never run well
_CLEARLY_WORSE = 0.85


@dataclass(frozen=True)
class Traits:
    """What configs can have in common, so that a finding about one applies to the others."""

    # An optional part that the config runs on. It takes the blame for the config's faults.
    component: str = ""
    # Why the config may fail `Target.verify`. If it does, others with that risk are skipped.
    risk: str = ""
    # Compute threads. A count that is clearly too low is dropped, with all lower ones.
    threads: int = 0


@dataclass(frozen=True)
class Run:
    measured: Speed
    cut_short: bool = False
    deviation: float | None = None  # of its outputs from the default's, as a relative error
    speedup: float | None = None  # of a short trial, over the config that it is measured against


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    detail: str

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        if isinstance(error, DamagedStoreError):  # it says nothing of a config, and ends the search
            raise error
        return cls(_FAULT_KINDS.get(type(error), "crash"), str(error))

    def __str__(self) -> str:
        return f"{self.kind.replace('_', ' ')}: {self.detail}"


class TimeIsUp(Exception):  # noqa: N818 (it is no error)
    """The search's time ran out during a run, which says nothing about that run's config."""


@dataclass(frozen=True)
class Trial(Generic[C]):
    number: int
    params: C
    coordinates: Coordinates
    outcome: Outcome
    value: float | None = None  # how many times better than the default at that moment
    measured: Speed | None = None
    deviation: float | None = None
    detail: str | None = None

    @property
    def finished(self) -> bool:
        return self.outcome not in ("running", "lost")

    @property
    def failed(self) -> bool:
        return self.finished and not self.measured


@dataclass(frozen=True)
class Verdict(Generic[C]):
    """The config that a search chose, and the evidence for it."""

    params: C
    measured: Speed
    default: Speed
    speedup: Ratio = NO_CLAIM
    unproven: Ratio | None = None  # the rival's speed-up, where the default was kept
    over_min_speed: Ratio | None = None
    notes: tuple[str, ...] = ()
    confirmed: bool = True  # False if the search ended before its confirmation did
    runs: int = 1  # that `measured` sums up


def faulty_components(trials: Iterable[Trial[C]], traits: Callable[[C], Traits]) -> set[str]:
    """One wrong answer is enough, since a fault that depends on timing may spare some runs."""
    by_component = defaultdict(list)
    for trial in trials:
        if trial.finished and (component := traits(trial.params).component):
            by_component[component].append(trial)
    return {
        component
        for component, own in by_component.items()
        if any(trial.outcome == "wrong_answer" for trial in own)
        or (len(own) > _MOST_FAULTS and all(trial.failed for trial in own))
    }


def too_few_threads(trials: Iterable[Trial[C]], traits: Callable[[C], Traits], usual: int) -> int:
    """The highest count below the usual one whose every trial was clearly worse, or else 0."""
    values = defaultdict(list)
    for trial in trials:
        if trial.value:
            values[traits(trial.params).threads].append(trial.value)
    bar = _CLEARLY_WORSE * statistics.median(values.get(usual, [1]))
    return max((n for n, own in values.items() if n < usual and max(own) < bar), default=0)


def best_trial(trials: Iterable[Trial[C]]) -> Trial[C] | None:
    return max(trials, key=lambda trial: trial.value or 0, default=None)


def best_safe_trial(
    trials: Iterable[Trial[C]], traits: Callable[[C], Traits], objective: Objective
) -> Trial[C] | None:
    """The best of those that beat the default, and that can be deployed without being verified."""
    return best_trial(
        trial
        for trial in trials
        if trial.outcome == "ok" and not traits(trial.params).risk and (trial.value or 0) > 1
        if trial.measured and trial.measured.tokens_per_s >= (objective.min_tokens_per_s or 0)
    )
