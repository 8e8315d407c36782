"""One run each of many configs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from pinfer_tune.search.baseline import Baseline
from pinfer_tune.search.coordinates import Coordinates
from pinfer_tune.search.outcomes import C, Fault, Run, Trial
from pinfer_tune.search.proposing import hung_once, propose
from pinfer_tune.search.runner import Runner
from pinfer_tune.search.study import Study

_TRIALS_PER_BASELINE_RUN = 5
_HOPELESS = 1.5  # times slower than the leaders
_LEADERS = 3
_REPEAT_SHARE = 0.2  # of the time that is left for trials: the most that a second hang may cost


@dataclass(frozen=True)
class Exploration(Generic[C]):
    runner: Runner[C]
    study: Study[C]
    baseline: Baseline[C] | None  # short trials need none
    seeds: Sequence[Coordinates]
    settled: Coordinates
    seed: int

    def _least_tokens_per_s(self, trials: Sequence[Trial[C]]) -> float:
        """A trial that is slower than this cannot win, and may be cut short."""
        if not self.baseline:
            return 0
        objective, default = self.runner.objective, self.baseline.latest.tokens_per_s
        if objective.name == "speed":
            values = sorted(trial.value for trial in trials if trial.value)[-_LEADERS:]
            lead = values[0] if len(values) == _LEADERS else 1
            return self.baseline.rate * max(lead, 1) / _HOPELESS
        if objective.name == "ttft":
            return 0
        return (objective.min_tokens_per_s or default) / _HOPELESS**2

    def _measure(self, params: C, least_tokens_per_s: float, until_s: float) -> Run | Fault:
        """One hang may be the machine's doing, so the run is repeated if there is time for that."""
        clock, started = self.runner.clock, self.runner.clock.elapsed_s
        result = self.runner.trial(params, least_tokens_per_s)
        affordable = clock.elapsed_s - started <= _REPEAT_SHARE * (until_s - clock.elapsed_s)
        if isinstance(result, Fault) and result.kind == "hang" and affordable:
            return self.runner.trial(params, least_tokens_per_s)
        return result

    def _run_trial(self, trials: Sequence[Trial[C]], inherited: int, until_s: float) -> bool:
        """False when the space is used up. The first `inherited` trials are of earlier runs."""
        study, runner = self.study, self.runner
        runner.learn_faults(trials)
        # What held the machine up in an earlier run may be gone, so its hangs get one more trial.
        hung = (t for t in hung_once(trials) if t in trials[:inherited] and runner.covers(t.params))
        again = {trial.number: trial.coordinates for trial in hung}
        stored = [trial for trial in study.stored() if trial.number not in again]
        seeds = [*again.values(), *self.seeds]
        found = propose(runner, stored, seeds, self.settled, self.seed)
        if not found:
            return False
        trial_id, result = study.begin(*found), None
        try:
            result = self._measure(found[1], self._least_tokens_per_s(trials), until_s)
        finally:
            value_of = self.baseline.value if self.baseline else runner.rate
            study.end(trial_id, result, value_of(result) if isinstance(result, Run) else 0)
        if isinstance(result, Fault):
            runner.reporter.note(f"Trial {len(trials)} failed ({result}).")
        return True

    def run(
        self,
        until_s: Callable[[int], float],
        most_trials: int | None,
        after_trial: Callable[[], None],
    ) -> None:
        """Runs until the clock reaches `until_s`, or the study has `most_trials`, at least one."""
        clock, started, made = self.runner.clock, self.runner.clock.elapsed_s, 0
        with self.runner.reporter.task("Searching") as update:
            while True:
                with clock.turn():
                    self.study.mark_abandoned_trials()
                    trials = self.study.trials()
                    done = sum(trial.finished for trial in trials)
                    best = max((trial.value or 0 for trial in trials), default=0)
                    by_time = (clock.elapsed_s - started) / max(until_s(done) - started, 1e-3)
                    if not made:
                        inherited = len(trials)
                    else:
                        update(
                            max(by_time, done / most_trials if most_trials else 0),
                            f"trial {done}, best single run {best:.2f}x the default",
                        )
                    if most_trials and done >= most_trials:
                        return
                    if done and clock.elapsed_s + self.runner.run_s > until_s(done):
                        return
                    if self.baseline and made and not made % _TRIALS_PER_BASELINE_RUN:
                        self.baseline.update()
                    if not self._run_trial(trials, inherited, until_s(done)):
                        return
                    made += 1
                    after_trial()
