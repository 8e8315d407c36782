"""A whole search, inside its time: explore, race, and confirm."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Generic

from pinfer_tune.search.baseline import Control
from pinfer_tune.search.config import C
from pinfer_tune.search.confirming import LEAST_PAIRS, Pairs, confirm, summary
from pinfer_tune.search.coordinates import Coordinates
from pinfer_tune.search.exploring import Exploration
from pinfer_tune.search.least_memory import Shrinking
from pinfer_tune.search.runner import Runner, TimeIsUp
from pinfer_tune.search.study import Study, Trial
from pinfer_tune.search.successive_halving import merits, race
from pinfer_tune.search.suspects import unsound
from pinfer_tune.search.verdict import Verdict, best_single_run, leader
from pinfer_tune.system.errors import InputError, RunError

_WARM_UP, _RACE, _END = 0.1, 0.25, 0.02  # shares of the time
# A gain that is not proved is lost, so confirmation gets these pairs, within two more shares.
_PAIRS, _CONFIRMATION = 24, (0.15, 0.4)
_MOST_RACE_RUNS, _MOST_PAIRS = 400, 60  # more would add little
_RACE_RUNS_PER_TRIAL, _FEWEST_PAIRS_ALLOWED = 4, 8
_MOST_RIVALS = 3
_FEW_TRIALS = 5


@dataclass
class Stages(Generic[C]):
    runner: Runner[C]
    study: Study[C]
    control: Control[C]
    predicted: dict[C, float] = field(default_factory=dict)
    _notes: list[str] = field(default_factory=list)

    @property
    def _end_s(self) -> float:
        return (1 - _END) * self.runner.clock.time_s

    def _confirmation_s(self) -> float:
        runner, time_s = self.runner, self.runner.clock.time_s
        fewest, most = (share * time_s / (2 * runner.run_s) for share in _CONFIRMATION)
        pairs = min(max(_PAIRS, fewest), most, _MOST_PAIRS)
        return 2 * max(pairs, LEAST_PAIRS + 0.5) * runner.run_s

    def exploring_ends_s(self) -> float:
        race_s = min(_RACE * self.runner.clock.time_s, _MOST_RACE_RUNS * self.runner.run_s)
        return self._end_s - self._confirmation_s() - race_s

    @property
    def late(self) -> bool:
        return self.runner.clock.elapsed_s > self.exploring_ends_s()

    def warm_up(self) -> None:
        clock = self.runner.clock
        with suppress(TimeIsUp):
            self.control.warm_up(clock.elapsed_s + _WARM_UP * clock.time_s)

    def explore(
        self,
        seeds: Sequence[Coordinates],
        seed: int,
        most_trials: int | None,
        stepped: Callable[[], None],
    ) -> None:
        with suppress(TimeIsUp):
            exploration = Exploration(self.runner, self.study, self.control, seeds, seed)
            exploration.run(self.exploring_ends_s, most_trials, stepped)

    def _predict(self, trials: Sequence[Trial[C]]) -> None:
        configs, clock = [trial.params for trial in trials if trial.measured], self.runner.clock
        if len(configs) > 1 and clock.left_s > self._confirmation_s():
            with suppress(InputError, RunError), clock.turn():
                rates = self.runner.target.predict(
                    configs, (clock.left_s - self._confirmation_s()) / 3
                )
                self.predicted = dict(zip(configs, rates or (), strict=False))

    def _contest(self, ranked: Sequence[C], most_pairs: int) -> tuple[C | None, Pairs]:
        """The first config that keeps the quality budget, and runs without faults."""
        runner, clock, tried = self.runner, self.runner.clock, list[C]()
        for params in filter(runner.trusts, ranked):
            if params.lossy_kind and any(one.lossy_kind == params.lossy_kind for one in tried):
                continue
            pairs_s = 2 * LEAST_PAIRS * runner.run_s
            if clock.left_s < pairs_s + runner.target.verifying_runs(params) * runner.run_s:
                continue
            tried.append(params)
            try:
                with clock.turn():
                    rival = runner.target.verify(params, clock.left_s - pairs_s)
            except RunError as error:
                fault = runner.fault(params, error)
            else:
                pairs = confirm(runner, rival, self._end_s, most_pairs)
                if not pairs.fault:
                    return rival, pairs
                fault = pairs.fault
            self._notes.append(f"A finalist is out ({fault}).")
            if len(tried) == _MOST_RIVALS:
                break
        return None, confirm(runner, None, self._end_s, most_pairs)

    def _trusted(self) -> list[Trial[C]]:
        self.runner.distrusted |= unsound(self.study.last_read)
        return [trial for trial in self.study.last_read if self.runner.trusts(trial.params)]

    def conclude(self) -> Verdict[C]:
        runner, trials = self.runner, self._trusted()
        self._predict(trials)
        done, late = sum(trial.finished for trial in self.study.last_read), self.late
        if late and 0 < done < _FEW_TRIALS:
            runner.reporter.note(
                f"Warning: the time allowed only {done} trial{'s' * (done > 1)}, "
                "so a longer --time may find a faster config."
            )
        most_pairs = min(max(2 * done, _FEWEST_PAIRS_ALLOWED), _MOST_PAIRS)
        best = leader(trials)
        verifying_s = runner.target.verifying_runs(best.params) * runner.run_s if best else 0
        race_ends_s = self._end_s - self._confirmation_s() - verifying_s

        if goal := runner.objective.min_tokens_per_s:
            lossless = leader(trial for trial in trials if not trial.params.lossy_kind)
            knobs = (trial.coordinates if trial else {} for trial in (best, lossless))
            shrinking = Shrinking(runner, goal, *knobs)
            share = shrinking.bisect((runner.clock.elapsed_s + 2 * race_ends_s) / 3)
            return shrinking.prove(share, self._end_s, most_pairs, self.control.latest)

        most_runs = min(_RACE_RUNS_PER_TRIAL * done, _MOST_RACE_RUNS)
        ranked = race(
            runner, merits(trials, self.predicted, self.control.noise), race_ends_s, most_runs
        )
        rival, pairs = self._contest(ranked, most_pairs)
        default, speedup = (
            summary(pairs.default or [self.control.latest]),
            pairs.speedup(runner.objective),
        )
        short = not speedup and (
            rival or (any(map(runner.trusts, ranked)) and not self._notes) or (not done and late)
        )
        if short:
            self._notes.append("The time was too short to confirm a rival; raise --time.")
        notes = tuple(self._notes)
        if rival and speedup and speedup.low > 1:
            return Verdict(rival, summary(pairs.rival), default, speedup, notes=notes)
        kept = Verdict(runner.target.default, default, default, unproven=speedup, notes=notes)
        return replace(kept, confirmed=bool(pairs.default) and not short)

    def best_so_far(self) -> Verdict[C]:
        """From single runs, so it claims nothing."""
        default = self.control.latest
        best = best_single_run(self._trusted(), self.runner.objective)
        if best and best.measured:
            return Verdict(best.params, best.measured, default, confirmed=False)
        return Verdict(self.runner.target.default, default, default, confirmed=False)
