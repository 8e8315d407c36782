"""Tuning another runtime: the same search, confirmation and report, over its own knobs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pinfer_tune.deploy.options import DEFAULT_CONTEXT, Setup
from pinfer_tune.deploy.prepare import BUILTIN
from pinfer_tune.deploy.texts import read_texts
from pinfer_tune.hooks import registry
from pinfer_tune.measure.device import memory_limit, this_device
from pinfer_tune.measure.speed import RuntimeMeasured, Speed
from pinfer_tune.report.findings import Findings
from pinfer_tune.results.launch import Launch
from pinfer_tune.results.ownership import check_out_folder
from pinfer_tune.results.saving import save_result
from pinfer_tune.results.subject import Subject
from pinfer_tune.results.tuned import (
    SCHEMA_VERSION,
    RuntimeBudget,
    RuntimeDefault,
    RuntimeKey,
    RuntimeTuned,
    Search,
)
from pinfer_tune.results.withholding import withheld_launch
from pinfer_tune.search.coordinates import Coordinates
from pinfer_tune.search.driver import Tuning, checked_database, started_clock
from pinfer_tune.search.request import Request
from pinfer_tune.search.runner import Runner
from pinfer_tune.search.study import Study
from pinfer_tune.search.verdict import Verdict
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import user_path
from pinfer_tune.system.memo import digest, weights_digest
from pinfer_tune.system.passwords import masked_model
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import Turns
from pinfer_tune.system.units import format_size
from pinfer_tune.targets.engine.identity import code_digest, device_kind
from pinfer_tune.targets.external.described import DescribedProgram
from pinfer_tune.targets.external.knobs import Setting, Space, narrowed
from pinfer_tune.targets.external.private_text import PrivateText
from pinfer_tune.targets.external.program import Job, Program
from pinfer_tune.targets.external.target import RuntimeTarget

_ENGINE_OPTIONS = {
    "vram_bytes": "--vram", "quant": "--quant", "max_error": "--max-error", "backend": "--backend",
    "store_dir": "--store-dir", "profile": "--profile",
}  # fmt: skip


@dataclass(frozen=True)
class Posed:
    job: Job
    program: Program
    space: Space

    @property
    def model(self) -> str:
        return masked_model(self.job.model or self.program.name)

    @property
    def budget(self) -> RuntimeBudget:
        job = self.job
        return RuntimeBudget(memory_bytes=job.memory_bytes, max_kl=job.max_kl, context=job.context)

    @property
    def memory(self) -> Literal["enforced", "observed"]:
        limit, budget = memory_limit(), self.job.memory_bytes
        return "enforced" if limit and budget and limit <= budget else "observed"

    def _withheld(self, params: Setting) -> tuple[Launch, list[str]]:
        launch = self.program.launch(params.root)
        if isinstance(self.program, DescribedProgram):  # its templates tell what is literal
            return launch, []
        return withheld_launch(launch, [*params.root.values(), self.job.context, self.model])

    def launch(self, params: Setting) -> Launch:
        """The command to deploy, without any value that may be secret."""
        return self._withheld(params)[0]

    def plan_notes(self, params: Setting) -> list[str]:
        """About the space, the program, and the launch of these params."""
        return [*self.space.notes(), *self.program.notes, *self._withheld(params)[1]]

    def notes(self, params: Setting) -> list[str]:
        about_memory = "Without --memory, memory was only observed."
        if budget := self.job.memory_bytes:
            about_memory = f"The budget of {format_size(budget)} was " + (
                "enforced, by the limit of the control group that this ran in."
                if self.memory == "enforced"
                else "observed, not enforced: a run whose resident size passed it was rejected."
            )
        return [about_memory, *self.plan_notes(params)]


def build_problem(
    request: Request,
    setup: Setup,
    name: str,
    folder: Path | None,
    knobs: Mapping[str, str],
    reporter: Reporter,
) -> Posed:
    is_file = name.lower().endswith(".toml") or "/" in name
    opened = partial(DescribedProgram, user_path(name)) if is_file else registry.runtime(name).open
    for field, flag in _ENGINE_OPTIONS.items():
        if getattr(setup, field):
            reporter.note(f"Warning: {flag} has no effect with --runtime.")
    if setup.memory_bytes == 0:
        raise InputError("--memory must be more than 0")
    model, path = None if request.model == BUILTIN else request.model, user_path(request.model)
    if model and os.path.exists(path):  # noqa: PTH110 (Path's raises for long names)
        model = str(path.absolute())
    # The limits in the user's own file are a budget that they asked for. A plugin has none.
    max_kl = setup.max_kl if is_file else setup.max_kl or 0.0
    job = Job(
        model, folder and user_path(folder), read_texts(setup.text), request.objective.name,
        setup.context or DEFAULT_CONTEXT, setup.memory_bytes, max_kl, request.time_s,
    )  # fmt: skip
    program = opened(job)
    space = Space(narrowed(program.knobs, knobs), program.allows)
    if not program.allows(space.default.root):
        values = ", ".join(f"{knob}={value}" for knob, value in space.default.root.items())
        raise InputError(f"the default config breaks a constraint of {program.name}: {values}")
    posed = Posed(job, program, space)
    for word in (posed.model, *posed.launch(space.default).arguments):
        if word.encode(errors="replace").decode() != word:
            raise InputError(f"{word!a} or the locale is not UTF-8, so tuned.json cannot hold it")
    return posed


class _RuntimeTuning(Tuning[Setting, RuntimeTuned]):
    def __init__(
        self,
        request: Request,
        posed: Posed,
        target: RuntimeTarget,
        study: Study[Setting],
        runner: Runner[Setting],
    ) -> None:
        super().__init__(request, study, runner, target.pilot)
        self._posed, self._target = posed, target

    def _seeds(self) -> Sequence[Coordinates]:
        return list(self._posed.space.seeds())

    def _figures(self, params: Setting, speed: Speed) -> dict[str, Any]:
        found, quality = speed.model_dump(), self._target.quality(params)
        return found | {"kl": quality.kl, "figures": found["figures"] | quality.figures}

    def _config(self, verdict: Verdict[Setting], search: Search) -> RuntimeTuned:
        posed, program, default = self._posed, self._posed.program, self._target.default
        return RuntimeTuned(
            schema_version=SCHEMA_VERSION,
            model=posed.model,
            label=None,
            device=this_device(),
            backend=program.name,
            runtime=RuntimeKey(
                version=program.version,
                program=program.path,
                weights=weights_digest(posed.model),
                memory=posed.memory,
                launch=posed.launch(verdict.params),
            ),
            budget=posed.budget,
            params=verdict.params,
            measured=RuntimeMeasured(**self._figures(verdict.params, verdict.measured)),
            default=RuntimeDefault(params=default, **self._figures(default, verdict.default)),
            speedup=verdict.speedup,
            search=search,
            notes=[*posed.notes(verdict.params), *self._target.notes, *verdict.notes],
        )

    def _write(self, tuned: RuntimeTuned) -> None:
        out, trials = self._request.out, self._study.last_read
        found = Findings(tuned, out, trials, self._stages.control.rates, {}, None)
        save_result(found, {}, self._reporter)


def run(request: Request, posed: Posed, reporter: Reporter, started: float) -> RuntimeTuned:
    turns, program = Turns(reporter.note), posed.program
    check_out_folder(request.out, Subject(posed.model, program.name))
    database = checked_database(request, turns)
    with turns.take(), reporter.task("Reading the model"):
        weights = weights_digest(posed.model)
    about = {
        "model": posed.model,
        "label": None,
        "runtime": program.name,
        "device": device_kind(Path(posed.model) if weights else Path()),
        "budget": posed.budget.model_dump(),
        "objective": asdict(request.objective),
        "version": version("pinfer-tune"),
    }
    identity = about | {
        "model": [weights or posed.model, digest(asdict(posed.job.texts))],
        "code": [code_digest(), program.version],
        "space": [asdict(knob) for knob in posed.space.knobs],
    }
    clock = started_clock(request, turns, started)
    with pauses.watching(), ExitStack() as stack:
        with clock.turn():
            with reporter.task(f"Running {program.name} with its defaults"):
                text = PrivateText(posed.job.texts, reporter)
                target = RuntimeTarget(program, posed.space, posed.job.memory_bytes, clock, text)
            study = Study.open(stack.enter_context(database.open()), identity, about, Setting)
            study.mark_abandoned_trials()
        runner = Runner(target, request.objective, clock, target.run_s, reporter)
        return _RuntimeTuning(request, posed, target, study, runner).run()
