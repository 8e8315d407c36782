"""A whole search, for any target. `run_search` gives the steps, and the rest follows in order."""

import math
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic

from pinfer_tune.deploy.options import SearchOptions
from pinfer_tune.measure.speed import Speed
from pinfer_tune.results.out_folder import Subject, check_out_folder, confirmed_in, outranks
from pinfer_tune.results.saving import save_result
from pinfer_tune.results.tuned import FILE_NAME, AnyTuned, Search
from pinfer_tune.search import schedule
from pinfer_tune.search.baseline import Baseline
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.confirming import confirm_best
from pinfer_tune.search.coordinates import Coordinates
from pinfer_tune.search.exploring import Exploration
from pinfer_tune.search.least_memory import find_least_memory
from pinfer_tune.search.outcomes import C, TimeIsUp, Trial, Verdict, best_safe_trial, best_trial
from pinfer_tune.search.pooling import pooled
from pinfer_tune.search.runner import Runner, ShortRunner
from pinfer_tune.search.storage import Database, DatabaseError
from pinfer_tune.search.study import Study
from pinfer_tune.search.successive_halving import merits, race
from pinfer_tune.search.target import Screening, Target
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.files import validate
from pinfer_tune.system.memo import digest
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import Turns

_FEW_TRIALS = 5


@dataclass(frozen=True)
class Findings:
    """All that a report is made from."""

    tuned: AnyTuned
    target: Target[Any]
    trials: Sequence[Trial[Any]]
    default_rates: Sequence[float]  # of the default's runs, through the search
    screening: Screening | None

    @property
    def runs(self) -> list[tuple[Trial[Any], Speed]]:
        return [(trial, trial.measured) for trial in self.trials if trial.measured]


# Gives the report's files by name, for a result that will lie in the given folder.
RenderReport = Callable[[Findings, Path], Mapping[str, bytes]]


def run_search(
    subject: Subject,
    build_target: Callable[[], Target[C]],
    options: SearchOptions,
    render_report: RenderReport,
    reporter: Reporter,
) -> AnyTuned:
    """Finds the best config, confirms it, and writes it with its report to `options.out`."""
    # Refuse a bad folder or database now, and not after a long download.
    turns = Turns(reporter.note)
    check_out_folder(options.out, subject)
    database = Database.of(options.storage, options.out)
    with turns.take():
        database.check()
        target = build_target()

    clock = Clock(options.time_s, turns, is_fixed=options.time_is_fixed)
    clock.charge_start_up(options.started)
    with pauses.watching(), ExitStack() as stack:
        with clock.turn():
            first, run_s = target.first_run(clock)
            storage = stack.enter_context(database.open())
            study = Study.open(storage, *target.describe(), type(target.default))
            study.mark_abandoned_trials()
        stages = Stages(Runner(target, options.objective, clock, run_s, reporter), study, first)
        output = _Output(stages, options, database, render_report)

        try:
            output.resume()
            stages.warm_up()
            with output.tolerating_database_errors():
                seeds = stages.choose_seeds()
                stages.run_trials(seeds, options.seed, options.trials, output.record_progress)
            verdict = stages.conclude()
        except KeyboardInterrupt:
            output.save_interrupted()
            raise
        with clock.turn():
            return output.save(verdict)


class Stages(Generic[C]):
    """The measuring stages of a search, in their order."""

    def __init__(self, runner: Runner[C], study: Study[C], first_run: Speed) -> None:
        self.runner, self.study = runner, study
        self.schedule, self.baseline = schedule.Schedule(runner), Baseline(runner, first_run)
        self.screening: Screening | None = None
        self._ranked: list[C] = []  # after short trials: all configs, from the best down

    def warm_up(self) -> None:
        with suppress(TimeIsUp):
            if self.runner.target.fresh_share:  # short trials have controls of their own
                self.baseline.warm_up(self.runner.clock.elapsed_s + self.schedule.warm_up_s)

    def choose_seeds(self) -> Sequence[Coordinates]:
        """Those that counting favours, which the study keeps, or else the target's own starts."""
        target, clock, reporter = self.runner.target, self.runner.clock, self.runner.reporter
        screen = partial(target.screen, self.schedule.screening_s)
        with clock.turn():
            if kept := self.study.recall("screening"):
                self.screening = validate(Screening, kept)
            elif not self.schedule.trials_are_over:
                try:
                    self.screening = pauses.unpaused(partial(screen, clock.left_s / 3))
                except (InputError, RunError) as error:
                    reporter.note(f"The search goes without its trace: {error}.")
                if found := self.screening:
                    self.study.keep("screening", asdict(found))
                    reporter.note(found.sentence)
        return self.screening.seeds if self.screening else target.starts()

    def run_trials(
        self,
        seeds: Sequence[Coordinates],
        seed: int,
        most_trials: int | None,
        after_trial: Callable[[], None],
    ) -> None:
        """Fresh runs for the knobs that need a new process, and then short trials for the rest."""
        share = self.runner.target.fresh_share
        self.schedule = schedule.Schedule(self.runner, self.runner.clock.elapsed_s)
        settled = self.screening.settled if self.screening else {}
        if share:
            fresh = Exploration(self.runner, self.study, self.baseline, seeds, settled, seed)
            most = most_trials and math.ceil(share * most_trials)
            with suppress(TimeIsUp):
                fresh.run(self.schedule.trials_end_s, most, after_trial)
        if share < 1:
            earlier = self._race(self.schedule.race_ends_s()) if share else []
            self._run_short_trials(earlier, seed, most_trials, after_trial)

    def _race(self, until_s: float) -> list[C]:
        runs = schedule.most_race_runs(self._finished())
        return race(self.runner, merits(self._trusted_trials()), until_s, runs)

    def _run_short_trials(
        self, earlier: list[C], seed: int, most_trials: int | None, after_trial: Callable[[], None]
    ) -> None:
        """Around the winner so far. They keep the turn, since their process keeps its memory."""
        target, clock = self.runner.target, self.runner.clock
        values = {trial.params: trial.value or 0 for trial in self._trusted_trials()}
        around = earlier[0] if earlier and values.get(earlier[0], 0) > 1 else target.default
        ends_s = self.schedule.choosing_ends_s() - self._verifying_s(around)
        if not (trials := target.short_trials(around, self.screening, ends_s - clock.elapsed_s)):
            return
        short = ShortRunner(self.runner, trials, values.get(around, 1))
        until_s = partial(self.schedule.short_trials_end_s, short, clock.elapsed_s, ends_s)
        exploration = Exploration(short, self.study, None, trials.seeds(), {}, seed)
        with clock.turn(), closing(trials):
            self.study.trials()
            most = self._finished() + schedule.MOST_SHORT_TRIALS
            with suppress(TimeIsUp):
                exploration.run(until_s, min(most_trials or most, most), after_trial)
            own = [trial for trial in self._trusted_trials() if short.covers(trial.params)]
            ranked = race(short, pooled(merits(own)), ends_s, schedule.most_race_runs(len(own)))
        self._ranked = ranked + [params for params in earlier if not short.covers(params)]

    def conclude(self) -> Verdict[C]:
        """Picks one config from the trials, and confirms it in fresh runs against the default."""
        runner, trials, done = self.runner, self._trusted_trials(), self._finished()
        out_of_time = self.schedule.trials_are_over
        if out_of_time and 0 < done < _FEW_TRIALS:
            runner.reporter.note(
                f"Warning: the time allowed only {done} trial{'s' * (done > 1)}, "
                "so a longer --time may find a faster config."
            )
        best = best_trial(trials)
        race_ends_s = self.schedule.choosing_ends_s()
        race_ends_s -= self._verifying_s(best.params) if best else 0
        ends_s, pairs = self.schedule.confirmation_ends_s(), schedule.most_pairs(done)

        if runner.objective.name == "memory":
            runs = schedule.most_race_runs(done)
            return find_least_memory(
                runner, self.baseline, trials, race_ends_s, ends_s, runs, pairs
            )
        ranked = self._ranked or self._race(race_ends_s)
        untried = out_of_time and not done
        return confirm_best(runner, self.baseline, ranked, ends_s, pairs, untried=untried)

    def best_so_far(self) -> Verdict[C]:
        """The best single run, for a search that was interrupted. It claims no gain."""
        target, default = self.runner.target, self.baseline.latest
        best = best_safe_trial(self._trusted_trials(), target.traits, self.runner.objective)
        if best and best.measured:
            return Verdict(best.params, best.measured, default, confirmed=False)
        return Verdict(target.default, default, default, confirmed=False)

    def _trusted_trials(self) -> list[Trial[C]]:
        self.runner.learn_faults(self.study.last_read)
        return [trial for trial in self.study.last_read if self.runner.trusts(trial.params)]

    def _finished(self) -> int:
        return sum(trial.finished for trial in self.study.last_read)

    def _verifying_s(self, params: C) -> float:
        return self.runner.target.verifying_runs(params) * self.runner.run_s


class _Output(Generic[C]):
    """Keeps a search's progress in its study, and its result in the study and the output folder."""

    def __init__(
        self, stages: Stages[C], options: SearchOptions, database: Database, render: RenderReport
    ) -> None:
        self._stages, self._options, self._database = stages, options, database
        self._study, self._clock = stages.study, stages.runner.clock
        self._reporter, self._render = stages.runner.reporter, render
        self._spent_key = "spent " + digest(socket.gethostname(), str(options.out.absolute()))
        self._spent_earlier_s = 0.0

    def resume(self) -> None:
        """A run that was cut off has spent part of its time, but still needs its later stages."""
        if done := sum(trial.finished for trial in self._study.trials()):
            self._reporter.note(f"Resuming a study that has {done} finished trials.")
        for_trials_s = max(self._stages.schedule.all_trials_end_s() - self._clock.elapsed_s, 0)
        self._spent_earlier_s = min(self._study.recall(self._spent_key) or 0, for_trials_s)
        self._clock.charge(self._spent_earlier_s)

    def record_progress(self) -> None:
        self._study.keep(self._spent_key, self._clock.elapsed_s)

    @contextmanager
    def tolerating_database_errors(self) -> Iterator[None]:
        try:
            with self._database.errors():
                yield
        except DatabaseError as error:
            self._reporter.note(f"Going on with the trials so far: {error}.")

    def save(self, verdict: Verdict[C]) -> AnyTuned:
        tuned, files = self._result(verdict, interrupted=False)
        with self.tolerating_database_errors():
            self._study.keep(self._spent_key, 0)
            self._study.offer_result(tuned)
        earlier = confirmed_in(self._options.out)
        if earlier and outranks(earlier, tuned):
            self._reporter.note("This run proved less than the last one, whose result stays.")
            return earlier
        if (goal := tuned.search.min_tokens_per_s) and not verdict.confirmed:
            self._save_unconfirmed(verdict, interrupted=False)
            raise RunError(f"no config was shown to reach {goal:g} tokens/s. {verdict.notes[0]}")
        self._write(tuned, files)
        return tuned

    def save_interrupted(self) -> None:
        self._study.abandon_transaction()
        with self.tolerating_database_errors():
            self._study.trials()
        self._save_unconfirmed(self._stages.best_so_far(), interrupted=True)
        self._reporter.note("The same command resumes the search.")

    def _save_unconfirmed(self, verdict: Verdict[C], *, interrupted: bool) -> None:
        """A run that failed or was interrupted never replaces a confirmed config."""
        path = self._options.out / FILE_NAME
        if confirmed_in(self._options.out):
            self._reporter.note(
                f"{path} is confirmed, so it stays. The new trials are in the study."
            )
        else:
            self._write(*self._result(verdict, interrupted=interrupted))
            self._reporter.note(f"Wrote the best config so far, unconfirmed, to {path}.")

    def _result(
        self, verdict: Verdict[C], *, interrupted: bool
    ) -> tuple[AnyTuned, Mapping[str, Path]]:
        trials, objective = self._study.last_read, self._options.objective
        search = Search(
            trials=sum(trial.finished for trial in trials),
            failed_trials=sum(trial.failed for trial in trials),
            configs=len({trial.params for trial in trials if trial.measured}),
            elapsed_s=round(self._clock.elapsed_s - self._spent_earlier_s, 1),
            seed=self._options.seed,
            unproven=verdict.unproven,
            objective=objective.name,
            min_tokens_per_s=objective.min_tokens_per_s,
            over_min_speed=verdict.over_min_speed,
            confirmed=verdict.confirmed,
            interrupted=interrupted,
            study=self._study.name,
            workload=self._options.workload,
        )
        return self._stages.runner.target.result(verdict, search, trials)

    def _write(self, tuned: AnyTuned, files: Mapping[str, Path]) -> None:
        stages, trials = self._stages, self._study.last_read
        target, rates = stages.runner.target, stages.baseline.rates
        found = Findings(tuned, target, trials, rates, stages.screening)
        save_result(self._options.out, tuned, files, partial(self._render, found), self._reporter)
