"""The first stage: one run each of many configs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from pinfer_tune.search.config import C
from pinfer_tune.search.control import Control
from pinfer_tune.search.coordinates import Coordinates
from pinfer_tune.search.proposing import Sampling, propose, tpe
from pinfer_tune.search.runner import Fault, Runner
from pinfer_tune.search.study import Study, Trial
from pinfer_tune.search.suspects import unsound

_TRIALS_PER_CONTROL = 5
_HOPELESS = 1.5  # times slower than the leaders
_LEADERS = 3


@dataclass(frozen=True)
class Exploration(Generic[C]):
    runner: Runner[C]
    study: Study[C]
    control: Control[C]
    seeds: Sequence[Coordinates]
    seed: int
    sampling: Sampling = tpe

    def _least_tokens_per_s(self, trials: Sequence[Trial[C]]) -> float:
        objective, default = self.runner.objective, self.control.latest.tokens_per_s
        if objective.name == "speed":
            values = sorted(trial.value for trial in trials if trial.value)[-_LEADERS:]
            lead = values[0] if len(values) == _LEADERS else 1
            return self.control.level * max(lead, 1) / _HOPELESS
        if objective.name == "ttft":
            return 0
        return (objective.min_tokens_per_s or default) / _HOPELESS**2

    def _step(self, trials: Sequence[Trial[C]]) -> bool:
        """False when the space is used up."""
        study, runner = self.study, self.runner
        runner.distrusted |= unsound(trials)
        found = propose(
            runner.target, study.stored(), self.seeds, self.seed, self.sampling, runner.trusts
        )
        if not found:
            return False
        trial_id, result = study.begin(*found), None
        try:
            result = runner.trial(found[1], self._least_tokens_per_s(trials))
        finally:
            value = 0 if not result or isinstance(result, Fault) else self.control.value(result)
            study.end(trial_id, result, value)
        if isinstance(result, Fault):
            runner.reporter.note(f"Trial {len(trials)} failed ({result}).")
        return True

    def run(
        self, until_s: Callable[[], float], most_trials: int | None, stepped: Callable[[], None]
    ) -> None:
        """Until the clock's `until_s`, or until the study has so many. It gets one at least."""
        clock, started, made = self.runner.clock, self.runner.clock.elapsed_s, 0
        with self.runner.reporter.task("Searching") as update:
            while True:
                with clock.turn():
                    self.study.bury_the_lost()
                    trials = self.study.trials()
                    done = sum(trial.finished for trial in trials)
                    best = max((trial.value or 0 for trial in trials), default=0)
                    by_time = (clock.elapsed_s - started) / max(until_s() - started, 1e-3)
                    if made:
                        update(
                            max(by_time, done / most_trials if most_trials else 0),
                            f"trial {done}, best single run {best:.2f}x the default",
                        )
                    if done >= (most_trials or done + 1):
                        return
                    if done and clock.elapsed_s + self.runner.run_s > until_s():
                        return
                    if made and not made % _TRIALS_PER_CONTROL:
                        self.control.update()
                    if not self._step(trials):
                        return
                    made += 1
                    stepped()
