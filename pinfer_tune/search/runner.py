"""Makes single runs. None outlasts the clock, and a fault is a result like any other."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic

from pinfer_tune.results.objective import Objective
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.outcomes import C, Fault, Run, TimeIsUp, Trial, faulty_components
from pinfer_tune.search.target import Target
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import HangError, InputError, RunError, WrongAnswerError
from pinfer_tune.system.progress import Reporter

_HUNG_RUNS, _HUNG_EXTRA_S = 5, 3  # a run has hung after so many usual runs' time, and so much more
_RECENT_RUNS = 9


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
        self._faulty_components: set[str] = set()

    @property
    def run_s(self) -> float:
        """How long a run usually takes."""
        return statistics.median(self._lengths_s[-_RECENT_RUNS:] or [self._first_s])

    def rate(self, run: Run) -> float:
        return self.objective.rate(run.measured)

    def trial(self, params: C, least_tokens_per_s: float = 0) -> Run | Fault:
        return self._attempt(
            params, lambda limit_s: self.target.trial(params, limit_s, least_tokens_per_s)
        )

    def confirm(self, params: C) -> Run | Fault:
        return self._attempt(params, lambda limit_s: self.target.confirm(params, limit_s))

    def verify(self, params: C, timeout_s: float) -> C | Fault:
        try:
            with self.clock.turn():
                return self.target.verify(params, timeout_s)
        except RunError as error:
            return self._fault(params, error)

    def learn_faults(self, trials: Sequence[Trial[C]]) -> None:
        """The trials may be another worker's, or an earlier run's."""
        self._faulty_components |= faulty_components(trials, self.target.traits)

    def trusts(self, params: C) -> bool:
        """False for a config on a faulty component, unless the default needs that one too."""
        own, default = (self.target.traits(one).component for one in (params, self.target.default))
        return own in ("", default) or own not in self._faulty_components

    def _fault(self, params: C, error: Exception) -> Fault:
        if isinstance(error, WrongAnswerError):
            self._faulty_components.add(self.target.traits(params).component)
        return Fault.of(error)

    def _attempt(self, params: C, run: Callable[[float], Run]) -> Run | Fault:
        with self.clock.turn():
            try:
                result, length_s = pauses.unpaused(partial(self._in_time, run))
            except (RunError, InputError) as error:
                return self._fault(params, error)
            if not result.cut_short:
                self._lengths_s.append(max(length_s, math.ulp(1)))
            return result

    def _in_time(self, run: Callable[[float], Run]) -> tuple[Run, float]:
        """Gives the run a time limit. Also returns the seconds that it took."""
        started, left_s = self.clock.elapsed_s, self.clock.left_s
        hung_s = _HUNG_RUNS * max(self.run_s, self._first_s) + _HUNG_EXTRA_S
        if left_s <= 0:
            raise TimeIsUp
        try:
            return run(min(hung_s, left_s)), self.clock.elapsed_s - started
        except HangError as error:
            if left_s < hung_s:
                raise TimeIsUp from error
            raise
