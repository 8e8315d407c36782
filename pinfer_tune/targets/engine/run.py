"""Tuning our own engine: prepare, search, confirm, and write the result."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.texts import read_texts
from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.quality import Quality
from pinfer_tune.report.findings import EngineFindings
from pinfer_tune.results.ownership import check_out_folder
from pinfer_tune.results.saving import save_result
from pinfer_tune.results.subject import Subject
from pinfer_tune.results.tuned import (
    Search,
    Tuned,
)
from pinfer_tune.search.coordinates import Coordinates
from pinfer_tune.search.driver import Tuning, checked_database, started_clock
from pinfer_tune.search.request import Request
from pinfer_tune.search.runner import Runner
from pinfer_tune.search.study import Study
from pinfer_tune.search.verdict import Verdict
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.files import validate
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import Turns
from pinfer_tune.targets.engine.build import build_problem
from pinfer_tune.targets.engine.identity import device_kind, identity
from pinfer_tune.targets.engine.problem import Problem
from pinfer_tune.targets.engine.result import tuned_config, unpaid, unused
from pinfer_tune.targets.engine.seeds import Screening, screen
from pinfer_tune.targets.engine.target import EngineTarget

_SCREENING, _MOST_SCREENING_S = 0.03, 20  # a share of the time


class _EngineTuning(Tuning[Params, Tuned]):
    def __init__(
        self,
        request: Request,
        target: EngineTarget,
        study: Study[Params],
        runner: Runner[Params],
        notes: list[str],
    ) -> None:
        super().__init__(request, study, runner, target.pilot)
        self._target, self._problem, self._notes = target, target.problem, notes
        self._screening: Screening | None = None
        self._files: dict[str, Path] = {}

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
                found = pauses.unpaused(partial(call_worker, job, clock.left_s / 3))
            except (InputError, RunError) as error:
                self._reporter.note(f"The search has no cost model: {error}.")
                return None
            self._study.keep("screening", asdict(found))
        self._reporter.note(
            f"The cost model screened {found.configs} configs in {found.elapsed_s:.1f} s."
        )
        return found

    def _seeds(self) -> Sequence[Coordinates]:
        self._screening = self._screen()
        return self._screening.seeds if self._screening else self._target.starts()

    def _config(self, verdict: Verdict[Params], search: Search) -> Tuned:
        problem, trials, target = self._problem, self._study.last_read, self._target
        notes = [*self._notes, *target.notes, *verdict.notes]
        notes += unpaid(problem, trials) if verdict.confirmed and not verdict.params.lossy else ()
        notes += unused(problem, trials, verdict.params)
        quality = target.qualities.get(verdict.params, Quality())
        tuned, self._files = tuned_config(problem, target.default, verdict, quality, search, notes)
        return tuned

    def _write(self, tuned: Tuned) -> None:
        problem, stages = self._problem, self._stages
        ranking = problem.prepared_for(tuned.params).fitter().ranking(tuned.params.cluster_size)
        findings = EngineFindings(
            tuned, self._request.out, self._study.last_read, stages.control.rates, stages.predicted,
            self._screening, problem.prepared.fitter().plan(self._target.default), ranking,
        )  # fmt: skip
        save_result(findings, self._files, self._reporter)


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
    check_out_folder(request.out, Subject(request.model))
    database = checked_database(request, turns)
    with turns.take():
        problem, notes = build_problem(request, setup, texts, reporter)

    clock = started_clock(request, turns, started)
    with pauses.watching(), ExitStack() as stack:
        with clock.turn():
            target = EngineTarget(problem, clock.time_s, reporter)
            target.check_default()
            storage = stack.enter_context(database.open())
            study = Study.open(storage, identity(problem, setup), _about(problem), Params)
            study.mark_abandoned_trials()
        runner = Runner(target, request.objective, clock, target.run_s, reporter)
        return _EngineTuning(request, target, study, runner, notes).run()
