"""Compares two tuned configs. Each runs as it would be deployed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.source import has_weights
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.gate import live
from pinfer_tune.gate.bench_case import BenchCase
from pinfer_tune.gate.measurements import BudgetUse, Facts, Measurement, Run, Timing
from pinfer_tune.gate.result import Findings
from pinfer_tune.hooks import registry
from pinfer_tune.measure.speed import DecodeLimit, time_here
from pinfer_tune.results.tuned import AnyTuned, RuntimeTuned, Tuned
from pinfer_tune.results.version1 import kl_budget
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system.errors import InputError, WrongAnswerError
from pinfer_tune.system.memo import weights_digest
from pinfer_tune.system.progress import Reporter
from pinfer_tune.targets.external.program import Job, Program
from pinfer_tune.targets.external.watching import Bounds


@dataclass(frozen=True)
class Config:
    path: str
    tuned: AnyTuned

    @property
    def weights(self) -> str:
        tuned = self.tuned
        if isinstance(tuned, Tuned):
            return tuned.store.weights
        return tuned.runtime.weights or tuned.model

    def has_weights_of(self, other: "Config") -> bool:
        """A GGUF's weights have one name in place, and another when packed."""
        if self.weights == other.weights or not isinstance(self.tuned, Tuned):
            return self.weights == other.weights
        return any(
            all(has_weights(model, config.weights) for config in (self, other))
            for model in dict.fromkeys([self.tuned.model, other.tuned.model])
        )

    @property
    def runner(self) -> str:
        return "pinfer-tune" if isinstance(self.tuned, Tuned) else self.tuned.backend


def _engine_side(case: BenchCase) -> live.RunSide:
    quality = case.quality()

    def run(_: live.Wanted, timeout_s: float) -> Run:
        job = partial(time_here, case.deployed.spec, case.passage, DecodeLimit())
        measured = call_worker(job, timeout_s).measured
        timing = Timing("tokens_per_s", measured.tokens_per_s, higher_is_better=True)
        return {"decode": Measurement(timing, case.facts(measured, quality))}

    return run


@dataclass(frozen=True)
class _RuntimeConfig:
    """A config for another runtime, such as llama.cpp, with the result of its quality check."""

    tuned: RuntimeTuned
    program: Program
    kl: float | None = None  # None if the config is lossless
    quality_failure: str | None = None


def _open_runtime(tuned: RuntimeTuned) -> _RuntimeConfig:
    try:
        runtime = registry.runtime(tuned.backend)
    except InputError as error:
        raise InputError(
            f"its runtime {tuned.backend} is no plugin; compare its launch commands with cmd:"
        ) from error
    if tuned.runtime.weights not in (None, weights_digest(tuned.model)):
        raise InputError(f"{tuned.model} is missing, or does not hold the tuned weights")
    budget, values, objective = tuned.budget, tuned.params.root, tuned.search.objective
    job = Job(
        tuned.model, Path(tuned.runtime.program).parent, builtin_texts(), objective,
        budget.context, budget.memory_bytes, kl_budget(budget.max_kl), time_s=0,
    )  # fmt: skip
    program = runtime.open(job)
    if unknown := {knob.name for knob in program.knobs} ^ values.keys():
        raise InputError(
            f"it and this {program.name} differ in the knob {min(unknown)}; tune again"
        )
    try:
        quality = program.check(values, Bounds(program.first_run_s))
    except WrongAnswerError as error:
        return _RuntimeConfig(tuned, program, quality_failure=str(error))
    return _RuntimeConfig(tuned, program, quality.kl)


def _runtime_side(config: _RuntimeConfig, *, with_kl: bool) -> live.RunSide:
    """If either side is lossy, both are `with_kl`, so that the two KL budgets are compared."""
    budget, failure = config.tuned.budget, config.quality_failure

    def run(_: live.Wanted, timeout_s: float) -> Run:
        speed = config.program.run(config.tuned.params.root, Bounds(timeout_s), confirming=True)
        budgets = {}
        if with_kl and not failure:
            budgets["kl"] = BudgetUse(value=config.kl or 0, budget=kl_budget(budget.max_kl))
        if limit := budget.memory_bytes:
            budgets["peak_rss_bytes"] = BudgetUse(value=speed.peak_rss_bytes, budget=limit)
        name, timing = "decode", Timing("tokens_per_s", speed.tokens_per_s, higher_is_better=True)
        if config.tuned.search.objective == "ttft" and speed.time_to_first_token_s:
            name, timing = "first token", Timing("time_s", speed.time_to_first_token_s)
        return {name: Measurement(timing, Facts(budgets=budgets), failure)}

    return run


def _sides(configs: Sequence[Config], reporter: Reporter) -> list[live.RunSide]:
    """Measures each side's quality, once. On our engine, both decode the baseline's tokens."""
    sides: list[live.RunSide] = []
    runtimes: list[_RuntimeConfig] = []
    case = None
    for role, config in zip(live.ROLES, configs, strict=True):
        with live.errors_of(role), reporter.task(f"Checking the {role}'s quality"):
            if isinstance(config.tuned, RuntimeTuned):
                runtimes.append(_open_runtime(config.tuned))
                continue
            deployed = deployment(config.path, Setup(), reporter, measured=True)
            case = case or BenchCase.of(deployed, Setup())
            sides.append(_engine_side(replace(case, deployed=deployed)))
    with_kl = any(one.kl is not None for one in runtimes)
    return sides or [_runtime_side(one, with_kl=with_kl) for one in runtimes]


def compare_configs(baseline: Config, candidate: Config, settings: live.RunSettings) -> Findings:
    if baseline.runner != candidate.runner:
        raise InputError(
            f"the baseline was tuned for {baseline.runner} and the candidate for "
            f"{candidate.runner}, which are not timed alike"
        )
    if not baseline.has_weights_of(candidate):
        raise InputError(
            "the two were tuned for other weights "
            f"({baseline.tuned.model} and {candidate.tuned.model}), so they do other work"
        )
    sides = _sides([baseline, candidate], settings.reporter)
    return live.compare_live(live.one_after_the_other(*sides), settings)
