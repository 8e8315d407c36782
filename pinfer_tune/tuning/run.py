"""A whole tuning run: prepare, search, confirm, and write the result."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

from pinfer_tune import worker
from pinfer_tune.errors import InputError, RunError
from pinfer_tune.files import validate
from pinfer_tune.measure.quality import Quality
from pinfer_tune.measure.turns import Turns
from pinfer_tune.memo import digest
from pinfer_tune.progress import Reporter
from pinfer_tune.report.findings import Findings
from pinfer_tune.report.writing import write_reports
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.control import Control
from pinfer_tune.search.runner import Runner
from pinfer_tune.search.stages import Stages
from pinfer_tune.search.storage import Database, DatabaseError
from pinfer_tune.search.study import Study
from pinfer_tune.search.verdict import Verdict
from pinfer_tune.tuning.identity import device_kind, identity
from pinfer_tune.tuning.posing import pose
from pinfer_tune.tuning.problem import Problem
from pinfer_tune.tuning.request import Request
from pinfer_tune.tuning.result import result_of, tuned_config, unpaid, unused
from pinfer_tune.tuning.screening import Screening, screen
from pinfer_tune.tuning.setup import Setup
from pinfer_tune.tuning.target import EngineTarget
from pinfer_tune.tuning.texts import read_texts
from pinfer_tune.tuning.tuned import (
    FILE_NAME,
    Search,
    Tuned,
    check_writable,
    confirmed_in,
    outranks,
    save_tuned,
)

_SCREENING, _MOST_SCREENING_S = 0.03, 20  # a share of the time
_STARTING, _MOST_STARTING_S = 0.1, 3  # what finding the one-off work already done may take of it


class _Tuning:
    """One worker's part in a study."""

    def __init__(
        self, request: Request, target: EngineTarget, study: Study, runner: Runner, notes: list[str]
    ) -> None:
        self._request, self._target, self._problem = request, target, target.problem
        self._study, self._clock, self._reporter = study, runner.clock, runner.reporter
        self._stages, self._notes = Stages(runner, study, Control(runner, target.pilot)), notes
        self._screening: Screening | None = None
        self._spent = "spent " + digest(socket.gethostname(), str(request.out.absolute()))
        self._earlier_s = 0.0

    @contextmanager
    def _despite_the_database(self) -> Iterator[None]:
        try:
            with Database.of(self._request.storage, self._request.out).errors():
                yield
        except DatabaseError as error:
            self._reporter.note(f"Going on with the trials so far: {error}.")

    def _screen(self) -> Screening | None:
        clock, rate = self._clock, self._stages.control.level
        seconds = min(_SCREENING * clock.time_s, _MOST_SCREENING_S)
        job = partial(screen, self._problem, rate, seconds, self._request.seed)
        with clock.turn():
            if kept := self._study.recall("screening"):
                return validate(Screening, kept)
            if self._stages.late:
                return None
            try:
                found = worker.call(job, clock.left_s / 3)
            except (InputError, RunError) as error:
                self._reporter.note(f"The search has no cost model: {error}.")
                return None
            self._study.keep("screening", asdict(found))
        self._reporter.note(
            f"The cost model screened {found.configs} configs in {found.elapsed_s:.1f} s."
        )
        return found

    def _resume(self) -> None:
        """A run that was cut off has spent part of its time, but still needs its later stages."""
        if done := sum(trial.finished for trial in self._study.trials()):
            self._reporter.note(f"Resuming a study that has {done} finished trials.")
        unused_s = max(self._stages.exploring_ends_s() - self._clock.elapsed_s, 0)
        self._earlier_s = min(self._study.recall(self._spent) or 0, unused_s)
        self._clock.charge(self._earlier_s)

    def search(self) -> Verdict:
        request, study = self._request, self._study
        self._resume()
        self._stages.warm_up()
        with self._despite_the_database():
            self._screening = self._screen()
            seeds = self._screening.seeds if self._screening else self._target.starts()
            self._stages.explore(
                seeds,
                request.seed,
                request.trials,
                lambda: study.keep(self._spent, self._clock.elapsed_s),
            )
        return self._stages.conclude()

    def _result(self, verdict: Verdict, *, interrupted: bool) -> tuple[Tuned, dict[str, Path]]:
        problem, trials, target = self._problem, self._study.last_read, self._target
        search = Search(
            trials=sum(trial.finished for trial in trials),
            failed_trials=sum(trial.failed for trial in trials),
            elapsed_s=round(self._clock.elapsed_s - self._earlier_s, 1),
            seed=self._request.seed,
            unproven=verdict.unproven,
            objective=problem.objective.name,
            min_tokens_per_s=problem.objective.min_tokens_per_s,
            over_min_speed=verdict.over_min_speed,
            confirmed=verdict.confirmed,
            interrupted=interrupted,
            study=self._study.name,
        )
        notes = [*self._notes, *target.notes, *verdict.notes]
        notes += unpaid(problem, trials) if verdict.confirmed and not verdict.params.lossy else ()
        notes += unused(problem, trials, verdict.params)
        quality = target.qualities.get(verdict.params, Quality())
        return tuned_config(problem, target.default, verdict, quality, search, notes)

    def _write(self, tuned: Tuned, files: dict[str, Path]) -> None:
        problem, stages = self._problem, self._stages
        save_tuned(tuned, files, self._request.out)
        ranking = problem.prepared_for(tuned.params).fitter().ranking(tuned.params.cluster_size)
        findings = Findings(
            tuned, self._request.out, self._study.last_read,
            problem.prepared.fitter().plan(self._target.default), ranking, stages.predicted,
            stages.control.rates, self._screening,
        )  # fmt: skip
        write_reports(findings)

    def _fall_back(self, verdict: Verdict, *, interrupted: bool) -> None:
        """For a run that fails, which replaces no confirmed config."""
        path = self._request.out / FILE_NAME
        if confirmed_in(self._request.out):
            self._reporter.note(
                f"{path} is confirmed, so it stays. The new trials are in the study."
            )
        else:
            self._write(*self._result(verdict, interrupted=interrupted))
            self._reporter.note(f"Wrote the best config so far, unconfirmed, to {path}.")

    def keep_best(self) -> None:
        with self._despite_the_database():
            self._study.trials()
        self._fall_back(self._stages.best_so_far(), interrupted=True)
        self._reporter.note("The same command resumes the search.")

    def _share(self, tuned: Tuned) -> None:
        self._study.keep(self._spent, 0)
        earlier = result_of(self._study)
        if not (earlier and outranks(earlier, tuned)):
            self._study.keep("result", tuned.model_dump(mode="json"))

    def finish(self, verdict: Verdict) -> Tuned:
        tuned, files = self._result(verdict, interrupted=False)
        earlier, goal = confirmed_in(self._request.out), tuned.search.min_tokens_per_s
        with self._despite_the_database():
            self._share(tuned)
        if earlier and outranks(earlier, tuned):
            self._reporter.note("This run proved less than the last one, whose result stays.")
            return earlier
        if goal and not verdict.confirmed:
            self._fall_back(verdict, interrupted=False)
            raise RunError(f"no config was shown to reach {goal:g} tokens/s. {verdict.notes[0]}")
        self._write(tuned, files)
        return tuned


def _about(problem: Problem) -> dict[str, object]:
    prepared = problem.prepared
    return {
        "model": prepared.model,
        "label": prepared.label(problem.space().default),
        "quant": prepared.store.manifest.quant,
        "device": device_kind(prepared.store.folder),
        "budget": problem.budget.model_dump(),
        "objective": asdict(problem.objective),
        "version": version("pinfer-tune"),
    }


def run(request: Request, setup: Setup, reporter: Reporter, started: float) -> Tuned:
    """`started` is when the user asked, by time.monotonic."""
    texts, turns = read_texts(setup.text), Turns(reporter.note)
    database = Database.of(request.storage, request.out)
    check_writable(request.out)
    if not database.file or database.file.exists():
        with turns.take(), database.open():  # fails now, and not after a long download
            pass
    with turns.take():
        problem, notes = pose(request, setup, texts, reporter)

    clock = Clock(request.time_s, turns)
    starting_s = time.monotonic() - started - turns.waited_s
    clock.charge(min(starting_s, _STARTING * clock.time_s, _MOST_STARTING_S))
    with ExitStack() as stack:
        with clock.turn():
            target = EngineTarget(problem, clock.time_s, reporter)
            target.check_default()
            storage = stack.enter_context(database.open())
            study = Study.open(storage, identity(problem, setup), _about(problem))
            study.bury_the_lost()
        runner = Runner(target, request.objective, clock, target.run_s, reporter)
        tuning = _Tuning(request, target, study, runner, notes)
        try:
            verdict = tuning.search()
        except KeyboardInterrupt:
            storage.remove_session()  # it may have been stopped in a transaction
            tuning.keep_best()
            raise
        with clock.turn():
            return tuning.finish(verdict)
