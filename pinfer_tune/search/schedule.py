"""How a search's time is shared among its stages."""

import math
from dataclasses import dataclass
from typing import Any

from pinfer_tune.search.confirming import LEAST_PAIRS
from pinfer_tune.search.runner import Runner

# Shares of the whole time.
_WARM_UP, _SCREENING, _RACE, _SAVING = 0.1, 0.03, 0.25, 0.02
# A gain that is not confirmed is lost, so confirmation gets this many pairs, within these shares.
_WANTED_PAIRS, _CONFIRMATION = 24, (0.15, 0.4)
_MOST_SCREENING_S, _MOST_RACE_RUNS, _MOST_PAIRS = 20, 400, 60  # more would add little
# A search of few trials has shorter other stages too.
_SCREENING_RUNS_PER_TRIAL = 0.25
_RACE_RUNS_PER_TRIAL, _PAIRS_PER_TRIAL, _ALWAYS_ALLOWED_PAIRS = 4, 2, 8


@dataclass(frozen=True)
class Schedule:
    """The times follow the length of a run, as the runner learns it."""

    runner: Runner[Any]

    @property
    def _time_s(self) -> float:
        return self.runner.clock.time_s

    @property
    def warm_up_s(self) -> float:
        return _WARM_UP * self._time_s

    def screening_s(self, most_trials: int | None) -> float:
        for_trials_s = _SCREENING_RUNS_PER_TRIAL * (most_trials or math.inf) * self.runner.run_s
        return min(_SCREENING * self._time_s, _MOST_SCREENING_S, for_trials_s)

    @property
    def confirmation_s(self) -> float:
        pair_s = 2 * self.runner.run_s
        fewest, most = (share * self._time_s / pair_s for share in _CONFIRMATION)
        pairs = min(max(_WANTED_PAIRS, fewest), most, _MOST_PAIRS)
        return max(pairs, LEAST_PAIRS + 0.5) * pair_s

    def trials_end_s(self, trials: int | None = None) -> float:
        """Given the number of trials so far, it leaves the race only the time that they can use."""
        runs = most_race_runs(trials) if trials else _MOST_RACE_RUNS
        return self.race_ends_s() - min(_RACE * self._time_s, runs * self.runner.run_s)

    def race_ends_s(self) -> float:
        return self.confirmation_ends_s() - self.confirmation_s

    def confirmation_ends_s(self) -> float:
        return (1 - _SAVING) * self._time_s

    @property
    def trials_are_over(self) -> bool:
        return self.runner.clock.elapsed_s > self.trials_end_s()


def most_race_runs(trials: int) -> int:
    return min(_RACE_RUNS_PER_TRIAL * trials, _MOST_RACE_RUNS)


def most_pairs(trials: int) -> int:
    return min(max(_PAIRS_PER_TRIAL * trials, _ALWAYS_ALLOWED_PAIRS), _MOST_PAIRS)
