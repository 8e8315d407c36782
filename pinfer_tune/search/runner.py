"""Makes single runs. None outlasts the clock, and a fault is a result like any other."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic

from pinfer_tune.results.objective import Objective
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.coordinates import Chooser
from pinfer_tune.search.outcomes import (
    C,
    Fault,
    Run,
    TimeIsUp,
    Trial,
    faulty_components,
    too_few_threads,
)
from pinfer_tune.search.target import ShortTrials, Target
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import HangError, InputError, RunError, WrongAnswerError
from pinfer_tune.system.progress import Reporter

_HUNG_RUNS, _HUNG_EXTRA_S = 5, 3  # a run has hung after so many usual runs' time, and so much more
_RECENT_RUNS = 9
_SHORT_SHARE = 0.25  # about how long a short trial is, beside a fresh run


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
        self._too_few_threads = 0

    @property
    def run_s(self) -> float:
        """How long a run usually takes."""
        return statistics.median(self._lengths_s[-_RECENT_RUNS:] or [self._first_s])

    def suggest(self, chooser: Chooser) -> C | None:
        return self.target.suggest(chooser)

    def covers(self, params: C) -> bool:
        """Whether it can run this config."""
        return True

    def rate(self, run: Run) -> float:
        return self.objective.rate(run.measured)

    def trial(self, params: C, least_tokens_per_s: float = 0) -> Run | Fault:
        return self._attempt(
            params, lambda limit_s: self.target.trial(params, limit_s, least_tokens_per_s)
        )

    def confirm(self, params: C, pair: int) -> Run | Fault:
        return self._attempt(params, lambda limit_s: self.target.confirm(params, limit_s, pair))

    def verify(self, params: C, timeout_s: float) -> C | Fault:
        try:
            with self.clock.turn():
                return self.target.verify(params, timeout_s)
        except RunError as error:
            return self._fault(params, error)

    def learn_faults(self, trials: Sequence[Trial[C]]) -> None:
        """The trials may be another worker's, or an earlier run's."""
        self._faulty_components |= faulty_components(trials, self.target.traits)
        usual = self.target.traits(self.target.default).threads
        self._too_few_threads = too_few_threads(trials, self.target.traits, usual)

    def is_worth_trying(self, params: C) -> bool:
        threads = self.target.traits(params).threads
        return self.trusts(params) and not 0 < threads <= self._too_few_threads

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


class ShortRunner(Runner[C]):
    """Makes short trials. Each has its own control, so its rate is a multiple of the default's."""

    def __init__(self, fresh: Runner[C], trials: ShortTrials[C], level: float) -> None:
        """`level` is the value of the config that the trials are measured against."""
        super().__init__(fresh.target, fresh.objective, fresh.clock, fresh.run_s, fresh.reporter)
        self._trials, self._level = trials, level
        self._faulty_components = fresh._faulty_components

    @property
    def run_s(self) -> float:
        """Without the first, which also opened the process."""
        guess_s = _SHORT_SHARE * self._first_s
        return statistics.median(self._lengths_s[1:][-_RECENT_RUNS:] or [guess_s])

    def suggest(self, chooser: Chooser) -> C | None:
        return self._trials.suggest(chooser)

    def covers(self, params: C) -> bool:
        return self._trials.covers(params)

    def rate(self, run: Run) -> float:
        assert run.speedup
        return self._level * run.speedup

    def trial(self, params: C, least_tokens_per_s: float = 0) -> Run | Fault:
        return self._attempt(params, partial(self._trials.trial, params))
