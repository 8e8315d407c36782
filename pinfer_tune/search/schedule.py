"""How a search's time is shared among its stages."""

from dataclasses import dataclass
from typing import Any

from pinfer_tune.search.confirming import LEAST_PAIRS
from pinfer_tune.search.runner import Runner

# Shares of the whole time.
_WARM_UP, _SCREENING, _RACE, _SAVING = 0.1, 0.03, 0.25, 0.02
# A gain that is not confirmed is lost, so confirmation gets this many pairs, within these shares.
_WANTED_PAIRS, _CONFIRMATION = 24, (0.15, 0.4)
_SLOW_CONFIRMATION = 0.55  # or up to this share, for the pairs that the target asks for
_MOST_SCREENING_S, _MOST_RACE_RUNS, _MOST_PAIRS = 20, 400, 60  # more would add little
# A search of few trials has shorter other stages too.
_RACE_RUNS_PER_TRIAL, _PAIRS_PER_TRIAL, _ALWAYS_ALLOWED_PAIRS = 4, 2, 8
_FRESH_RACE = 0.3  # of the time for fresh runs, where short trials follow
# Of the time for short trials, their race gets this share, once there have been so many.
_SHORT_RACE, _LEAST_SHORT_TRIALS = 0.4, 32
MOST_SHORT_TRIALS = 100  # in one run, since others wait for their turn meanwhile


@dataclass(frozen=True)
class Schedule:
    """The times follow the length of a run, as the runner learns it."""

    runner: Runner[Any]
    trials_began_s: float = 0  # the two kinds of trial share the time from then on

    @property
    def _time_s(self) -> float:
        return self.runner.clock.time_s

    @property
    def warm_up_s(self) -> float:
        return _WARM_UP * self._time_s

    @property
    def screening_s(self) -> float:
        return min(_SCREENING * self._time_s, _MOST_SCREENING_S)

    @property
    def confirmation_s(self) -> float:
        pair_s = 2 * self.runner.run_s
        fewest, most = (share * self._time_s / pair_s for share in _CONFIRMATION)
        pairs = min(max(_WANTED_PAIRS, fewest), most, _MOST_PAIRS)
        asked = self.runner.target.wanted_pairs + 0.25
        asked = min(asked, _SLOW_CONFIRMATION * self._time_s / pair_s)
        return max(pairs, asked, LEAST_PAIRS + 0.5) * pair_s

    def trials_end_s(self, trials: int | None = None) -> float:
        """For fresh runs. The race gets only the time that the trials so far can use."""
        runs = most_race_runs(trials) if trials else _MOST_RACE_RUNS
        race_s = _RACE * self._time_s
        if self.runner.target.fresh_share < 1:
            race_s = _FRESH_RACE * (self.race_ends_s() - self.trials_began_s)
        return self.race_ends_s() - min(race_s, runs * self.runner.run_s)

    def race_ends_s(self) -> float:
        span_s = self.choosing_ends_s() - self.trials_began_s
        return self.trials_began_s + self.runner.target.fresh_share * span_s

    def short_trials_end_s(
        self, short: Runner[Any], started_s: float, ends_s: float, trials: int
    ) -> float:
        """Where they are the only trials, the first ones may take all but confirmation's least."""
        if trials < _LEAST_SHORT_TRIALS:
            spare_s = self.confirmation_s - 2 * LEAST_PAIRS * self.runner.run_s
            return ends_s if self.runner.target.fresh_share else ends_s + spare_s
        return ends_s - min(
            _SHORT_RACE * (ends_s - started_s), most_race_runs(trials) * short.run_s
        )

    def choosing_ends_s(self) -> float:
        return self.confirmation_ends_s() - self.confirmation_s

    def confirmation_ends_s(self) -> float:
        return (1 - _SAVING) * self._time_s

    def all_trials_end_s(self) -> float:
        """About when the last trial of either kind ends."""
        if self.runner.target.fresh_share == 1:
            return self.trials_end_s()
        return self.choosing_ends_s() - _RACE * self._time_s / 2

    @property
    def trials_are_over(self) -> bool:
        return self.runner.clock.elapsed_s > self.all_trials_end_s()


def most_race_runs(trials: int) -> int:
    return min(_RACE_RUNS_PER_TRIAL * trials, _MOST_RACE_RUNS)


def most_pairs(trials: int) -> int:
    return min(max(_PAIRS_PER_TRIAL * trials, _ALWAYS_ALLOWED_PAIRS), _MOST_PAIRS)
