"""Makes single runs. None outlasts the clock, and a fault is a result like any other."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, Literal

from pinfer_tune.search.clock import Clock
from pinfer_tune.search.config import C
from pinfer_tune.search.objective import Objective
from pinfer_tune.search.target import Run, Target
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import (
    DamagedStoreError,
    HangError,
    InputError,
    OutOfMemoryError,
    RunError,
    WrongAnswerError,
)
from pinfer_tune.system.progress import Reporter

FaultKind = Literal["crash", "hang", "out_of_memory", "wrong_answer"]

_KINDS: dict[type[Exception], FaultKind] = {
    HangError: "hang",
    OutOfMemoryError: "out_of_memory",
    WrongAnswerError: "wrong_answer",
}
_HUNG, _HUNG_EXTRA_S = 5, 3  # a run has hung after so many usual runs' time, and so much more
_RECENT = 9


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    detail: str

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        if isinstance(error, DamagedStoreError):  # it says nothing of a config, and ends the search
            raise error
        return cls(_KINDS.get(type(error), "crash"), str(error))

    def __str__(self) -> str:
        return f"{self.kind.replace('_', ' ')}: {self.detail}"


class TimeIsUp(Exception):  # noqa: N818 (it is no error)
    """The clock cut a run short, which says nothing about its config."""


class Runner(Generic[C]):
    def __init__(
        self,
        target: Target[C],
        objective: Objective,
        clock: Clock,
        run_s: float,
        reporter: Reporter,
    ) -> None:
        """`run_s` is a first estimate of a run's length, with its start-up."""
        self.target, self.objective, self.clock, self.reporter = target, objective, clock, reporter
        self._first_s, self._lengths_s = run_s, list[float]()
        self.distrusted: set[str] = set()  # accelerators

    @property
    def run_s(self) -> float:
        return statistics.median(self._lengths_s[-_RECENT:] or [self._first_s])

    def rate(self, run: Run) -> float:
        return self.objective.rate(run.measured)

    def trusts(self, params: C) -> bool:
        """The default's accelerator is one that the user named, so there is no other to use."""
        return params.accelerator not in self.distrusted - {"", self.target.default.accelerator}

    def fault(self, params: C, error: Exception) -> Fault:
        if isinstance(error, WrongAnswerError):
            self.distrusted.add(params.accelerator)
        return Fault.of(error)

    def _in_time(self, run: Callable[[float], Run]) -> tuple[Run, float]:
        """Also gives the seconds that it took."""
        started, left_s = self.clock.elapsed_s, self.clock.left_s
        hung_s = _HUNG * max(self.run_s, self._first_s) + _HUNG_EXTRA_S
        if left_s <= 0:
            raise TimeIsUp
        try:
            return run(min(hung_s, left_s)), self.clock.elapsed_s - started
        except HangError as error:
            if left_s < hung_s:
                raise TimeIsUp from error
            raise

    def _attempt(self, params: C, run: Callable[[float], Run]) -> Run | Fault:
        with self.clock.turn():
            try:
                result, length_s = pauses.unpaused(partial(self._in_time, run))
            except (RunError, InputError) as error:
                return self.fault(params, error)
            if not result.cut_short:
                self._lengths_s.append(max(length_s, math.ulp(1)))
            return result

    def trial(self, params: C, least_tokens_per_s: float = 0) -> Run | Fault:
        return self._attempt(
            params, lambda limit_s: self.target.trial(params, limit_s, least_tokens_per_s)
        )

    def confirm(self, params: C) -> Run | Fault:
        return self._attempt(params, lambda limit_s: self.target.confirm(params, limit_s))
