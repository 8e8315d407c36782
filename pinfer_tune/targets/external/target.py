"""A runtime as the target of a search."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from pinfer_tune.measure.device import memory_limit, this_device
from pinfer_tune.measure.speed import RuntimeMeasured, Speed
from pinfer_tune.results.launch import Launch
from pinfer_tune.results.objective import Objective
from pinfer_tune.results.tuned import (
    SCHEMA_VERSION,
    RuntimeBudget,
    RuntimeDefault,
    RuntimeKey,
    RuntimeTuned,
    Search,
    Setting,
)
from pinfer_tune.results.withholding import withheld_launch
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.coordinates import Chooser, Coordinates, Point
from pinfer_tune.search.outcomes import Fault, Run, TimeIsUp, Trial, Verdict
from pinfer_tune.search.target import Target, device_kind
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import HangError, OutOfMemoryError, RunError, WrongAnswerError
from pinfer_tune.system.memo import digest, weights_digest
from pinfer_tune.system.passwords import masked_model
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import format_size
from pinfer_tune.targets.external.described import DescribedProgram
from pinfer_tune.targets.external.knobs import Space, Value
from pinfer_tune.targets.external.private_text import PrivateText
from pinfer_tune.targets.external.program import Job, Program, Quality
from pinfer_tune.targets.external.watching import Bounds

_STAND_INS = 8
_CHECK_RUNS = 4  # a check is expected to take at least this many runs' time
_HUNG = 5  # times a check's usual time


class RuntimeTarget(Target[Setting]):
    _clock: Clock  # from the first run on

    def __init__(
        self,
        job: Job,
        program: Program,
        space: Space,
        objective: Objective,
        reporter: Reporter,
        *,
        own_description: bool = False,
    ) -> None:
        self._own_description = own_description
        self.name = program.name
        self.model = program.model_file or masked_model(job.model or program.name)
        self.space, self.default = space, space.default
        self._job, self._program, self._objective = job, program, objective
        self._reporter, self._text = reporter, PrivateText(job.texts, reporter)
        self._budget = RuntimeBudget(
            memory_bytes=job.memory_bytes, max_kl=job.max_kl, context=job.context
        )
        self._lossless = tuple(knob.default for knob in program.knobs if knob.lossy)
        self._notes: list[str] = []
        self._run_s = self._check_s = 0.0
        # For each setting of the knobs that change the outputs: its quality, or what is wrong.
        self._checked: dict[tuple[Value, ...], Quality | str] = {}

    def digest_model(self) -> "RuntimeTarget":
        """The one-off work: the model file's digest is remembered from here on."""
        self._program.fetch_model()
        with self._reporter.task("Reading the model"):
            weights_digest(self.model)
        return self

    def launch(self, params: Setting) -> tuple[Launch, list[str]]:
        """The command to deploy, without any value that may be secret, and notes for the user."""
        launch = self._program.launch(params.root)
        if isinstance(self._program, DescribedProgram):  # which withholds its own secrets
            notes = list(self._program.launch_notes(params.root))
        else:
            results = [*params.root.values(), self._job.context, self.model]
            launch, notes = withheld_launch(launch, results)
        return launch, [*self.space.notes(), *self._program.notes, *notes]

    def first_run(self, clock: Clock) -> tuple[Speed, float]:
        self._clock, program = clock, self._program
        with self._reporter.task(f"Running {program.name} with its defaults"):
            self.default, speed, self._run_s = self._run_default()
            started = pauses.awake_s()
            try:
                quality = program.check(self.default.root, Bounds(program.first_run_s))
            except RunError as error:
                cause = self._text.masked(error)
                raise RunError(f"the default config fails its check: {cause}") from None
        self._check_s = max(pauses.awake_s() - started, _CHECK_RUNS * self._run_s)
        self._checked[self._key(self.default)] = quality
        return speed, self._run_s

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        weights = weights_digest(self.model)
        about = {
            "model": self.model,
            "label": None,
            "runtime": self.name,
            "device": device_kind(Path(self.model) if weights else Path()),
            "budget": self._budget.model_dump(),
            "objective": asdict(self._objective),
        }
        identity = about | {
            "model": [weights or self.model, digest(asdict(self._job.texts))],
            "code": self._program.version,
            "space": [asdict(knob) for knob in self.space.knobs],
        }
        if self._job.workload:
            identity["workload"] = asdict(self._job.workload)
        return identity, about

    def starts(self) -> list[Coordinates]:
        return list(self.space.seeds())

    def suggest(self, chooser: Chooser) -> Setting | None:
        params = self.space.suggest(chooser)
        if params and self.default != self.space.default:  # keep what made the stand-in fit
            idle = {k.name: self.default.root[k.name] for k in self.space.knobs if k.idle}
            params = Setting(params.root | idle)
        return None if params and isinstance(self._checked.get(self._key(params)), str) else params

    def trial(self, params: Setting, timeout_s: float, least_tokens_per_s: float) -> Run:
        with self._text.kept_out_of_faults():
            speed = self._run(params, timeout_s, confirming=False)
        if self._lossy(params) == self._lossy(self.default) == self._lossless:
            return Run(speed)  # a change of rounding is checked only if it becomes a finalist
        try:
            self.verify(params, self._clock.left_s)
        except HangError:
            if self._clock.left_s <= 0:
                raise TimeIsUp from None
            raise
        return Run(speed)

    def confirm(self, params: Setting, timeout_s: float, pair: int) -> Run:
        with self._text.kept_out_of_faults():
            return Run(self._run(params, timeout_s, confirming=True))

    def verifying_runs(self, params: Setting) -> float:
        """0 where a trial of this run has checked the same outputs."""
        return 0 if self._key(params) in self._checked else self._check_s / self._run_s

    def verify(self, params: Setting, timeout_s: float) -> Setting:
        if (key := self._key(params)) not in self._checked:
            bounds = Bounds(min(timeout_s, _HUNG * self._check_s))
            try:
                with self._text.kept_out_of_faults():
                    self._checked[key] = self._program.check(params.root, bounds)
            except WrongAnswerError as error:
                self._checked[key] = str(error)
        if isinstance(excess := self._checked[key], str):
            raise WrongAnswerError(excess)
        return params

    def result(
        self, verdict: Verdict[Setting], search: Search, trials: Sequence[Trial[Setting]]
    ) -> tuple[RuntimeTuned, dict[str, Path]]:
        limit, budget, default = memory_limit(), self._job.memory_bytes, self.default
        enforced = limit and budget and limit <= budget
        about_memory = "Without --memory, memory was only observed."
        if budget:
            about_memory = f"The budget of {format_size(budget)} was " + (
                "enforced, by the limit of the control group that this ran in."
                if enforced
                else "observed, not enforced: a run whose resident size passed it was rejected."
            )
        launch, launch_notes = self.launch(verdict.params)
        tuned = RuntimeTuned(
            schema_version=SCHEMA_VERSION,
            model=self.model,
            label=None,
            device=this_device(),
            backend=self.name,
            runtime=RuntimeKey(
                version=self._program.version,
                program=self._program.path,
                weights=weights_digest(self.model),
                memory="enforced" if enforced else "observed",
                launch=launch,
                own_description=self._own_description,
            ),
            budget=self._budget,
            params=verdict.params,
            measured=RuntimeMeasured(**self._figures(verdict.params, verdict.measured)),
            default=RuntimeDefault(params=default, **self._figures(default, verdict.default)),
            speedup=verdict.speedup,
            search=search,
            notes=[about_memory, *launch_notes, *self._notes, *verdict.notes],
        )
        return tuned, {}

    def _figures(self, params: Setting, speed: Speed) -> dict[str, Any]:
        found, checked = speed.model_dump(), self._checked.get(self._key(params))
        quality = checked if isinstance(checked, Quality) else Quality()
        return found | {"kl": quality.kl, "figures": found["figures"] | quality.figures}

    def _stand_ins(self) -> list[Setting]:
        """Configs to try if the default takes too much memory, the most frugal first."""
        space = self.space
        frugal = {
            knob.name: value
            for knob in space.knobs
            if (value := self._program.frugal.get(knob.name)) in knob.choices
        }
        seeds = (space.suggest(Point(seed)) for seed in space.seeds())
        found = [Setting(space.default.root | frugal), *filter(None, seeds)]
        lossless = self._lossy(space.default)
        others = (one for one in found if one != space.default and self._lossy(one) == lossless)
        return list(dict.fromkeys(others))[:_STAND_INS]

    def _run_default(self) -> tuple[Setting, Speed, float]:
        program, faults = self._program, list[Fault]()
        for params in (self.space.default, *self._stand_ins()):
            started = pauses.awake_s()
            try:
                speed = pauses.unpaused(
                    partial(self._run, params, program.first_run_s, confirming=False)
                )
            except OutOfMemoryError as error:
                faults.append(Fault("out_of_memory", self._text.stored(error)))
                continue
            except RunError as error:
                cause = self._text.masked(error)
                raise RunError(f"the first run of {program.name} failed: {cause}") from None
            if faults:
                self._notes.append(f"The usual default fails ({faults[0]}), so another stands in.")
            return params, speed, pauses.awake_s() - started
        raise RunError(
            f"none of {len(faults)} configs of {program.name} fits in memory ({faults[0].detail}). "
            "Raise --memory, or have the system enforce it, so that mapped weights are paged"
        )

    def _run(self, params: Setting, timeout_s: float, *, confirming: bool) -> Speed:
        budget = self._job.memory_bytes
        speed = self._program.run(params.root, Bounds(timeout_s, budget), confirming=confirming)
        if budget and speed.peak_rss_bytes > budget:
            used = format_size(speed.peak_rss_bytes)
            raise OutOfMemoryError(f"a run used {used}, more than the budget")
        return speed

    def _lossy(self, params: Setting) -> tuple[Value, ...]:
        return tuple(params.root[knob.name] for knob in self.space.knobs if knob.lossy)

    def _key(self, params: Setting) -> tuple[Value, ...]:
        """The values of the knobs that change the outputs."""
        knobs = (knob for knob in self.space.knobs if knob.lossy or knob.rounds)
        return tuple(params.root[knob.name] for knob in knobs)
