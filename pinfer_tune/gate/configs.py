"""Compares two tuned configs. Each runs as it would be deployed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pinfer_tune.deploy.source import has_weights
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.gate import live
from pinfer_tune.gate.engine_configs import compare_engine_configs
from pinfer_tune.gate.measurements import BudgetUse, Facts, Measurement, Run, Timing
from pinfer_tune.gate.result import Findings
from pinfer_tune.hooks import registry
from pinfer_tune.measure.speed import Speed
from pinfer_tune.measure.workload import Workload
from pinfer_tune.results.objective import ObjectiveName
from pinfer_tune.results.tuned import AnyTuned, RuntimeTuned, Tuned
from pinfer_tune.results.version1 import kl_budget
from pinfer_tune.system.errors import InputError, WrongAnswerError
from pinfer_tune.system.memo import weights_digest
from pinfer_tune.system.progress import Reporter
from pinfer_tune.targets.external.knobs import Values, lossy_changes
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


@dataclass(frozen=True)
class _RuntimeConfig:
    """A config for another runtime, such as llama.cpp, with the result of its quality check."""

    tuned: RuntimeTuned
    program: Program
    values: Values  # of its knobs
    kl: float | None = None  # None if the config is lossless
    quality_failure: str | None = None
    unmeasured: tuple[str, ...] = ()  # its changes to lossy knobs, if its check measured nothing


def _open_runtime(
    tuned: RuntimeTuned, objective: ObjectiveName, workload: Workload | None
) -> Program:
    advice = "compare its launch commands with cmd:"
    try:
        runtime = registry.runtime(tuned.backend)
    except InputError as error:
        raise InputError(f"its runtime {tuned.backend} is no plugin; {advice}") from error
    if tuned.runtime.own_description:
        raise InputError(f"it was tuned with your own description of {tuned.backend}; {advice}")
    if tuned.runtime.weights not in (None, weights_digest(tuned.model)):
        raise InputError(f"{tuned.model} is missing, or does not hold the tuned weights")
    budget = tuned.budget
    job = Job(
        tuned.model, Path(tuned.runtime.program).parent, builtin_texts(), objective,
        budget.context, budget.memory_bytes, kl_budget(budget.max_kl), time_s=0, workload=workload,
    )  # fmt: skip
    program: Program = runtime.open(job)
    return program


def _open_like(tuned: RuntimeTuned, baseline: _RuntimeConfig) -> Program:
    """For the baseline's requests. Each side would otherwise fit them to its own context."""
    search, wanted = baseline.tuned.search, baseline.program.timed_workload
    program = _open_runtime(tuned, search.objective, search.workload)
    if not (wanted and (own := program.timed_workload)):
        return program
    if own.total_tokens < wanted.total_tokens:
        raise InputError(
            f"its context of {tuned.budget.context} is too short for the baseline's "
            f"workload, which has {wanted}"
        )
    if own.total_tokens > wanted.total_tokens:
        return _open_runtime(tuned, search.objective, wanted)
    return program


def _values(tuned: RuntimeTuned, program: Program) -> Values:
    """A config that was tuned for one client has the defaults of the knobs for several."""
    defaults, values = {knob.name: knob.default for knob in program.knobs}, tuned.params.root
    if unknown := (defaults.keys() ^ values.keys()) - {*program.client_knobs}:
        raise InputError(
            f"it and this {program.name} differ in the knob {min(unknown)}; tune again"
        )
    return {**defaults, **values}


def _checked(config: _RuntimeConfig, baseline: Values) -> _RuntimeConfig:
    program, values = config.program, config.values
    try:
        quality = program.check(values, Bounds(program.first_run_s))
    except WrongAnswerError as error:
        return replace(config, quality_failure=str(error))
    if quality.kl is not None or quality.figures:
        return replace(config, kl=quality.kl)
    changes = (
        f"{name}={values[name]}"
        for name in lossy_changes(program.knobs, values)
        if values[name] != baseline.get(name)
    )
    return replace(config, unmeasured=tuple(changes))


def _timing(objective: ObjectiveName, speed: Speed) -> tuple[str, Timing]:
    """The benchmark's name, and the figure that the objective is about."""
    if objective == "ttft" and speed.time_to_first_token_s:
        return "first token", Timing("time_s", speed.time_to_first_token_s)
    if objective == "latency" and speed.request_latency_s:
        return "request", Timing("request_latency_s", speed.request_latency_s)
    if objective == "throughput" and (rate := speed.total_tokens_per_s):
        return "requests", Timing("total_tokens_per_s", rate, higher_is_better=True)
    return "decode", Timing("tokens_per_s", speed.tokens_per_s, higher_is_better=True)


def _runtime_side(
    config: _RuntimeConfig, objective: ObjectiveName, *, with_kl: bool
) -> live.RunSide:
    """If either side is lossy, both are `with_kl`, so that the two KL budgets are compared."""
    budget = config.tuned.budget

    def run(_: live.Wanted, timeout_s: float) -> Run:
        speed = config.program.run(config.values, Bounds(timeout_s), confirming=True)
        budgets, failure = {}, config.quality_failure
        if config.unmeasured and not speed.figures:
            failure = f"the loss of quality from {', '.join(config.unmeasured)} is not measured"
        if with_kl and not failure:
            budgets["kl"] = BudgetUse(value=config.kl or 0, budget=kl_budget(budget.max_kl))
        if limit := budget.memory_bytes:
            budgets["peak_rss_bytes"] = BudgetUse(value=speed.peak_rss_bytes, budget=limit)
        name, timing = _timing(objective, speed)
        return {name: Measurement(timing, Facts(budgets=budgets), failure)}

    return run


def _runtime_sides(configs: Sequence[Config], reporter: Reporter) -> list[live.RunSide]:
    """Measures each side's quality, once. Both get the baseline's objective and workload."""
    runtimes = list[_RuntimeConfig]()
    search = configs[0].tuned.search
    for role, config in zip(live.ROLES, configs, strict=True):
        tuned = config.tuned
        assert isinstance(tuned, RuntimeTuned)
        with live.errors_of(role), reporter.task(f"Checking the {role}'s quality"):
            if runtimes:
                program = _open_like(tuned, runtimes[0])
            else:
                program = _open_runtime(tuned, search.objective, search.workload)
            opened = _RuntimeConfig(tuned, program, _values(tuned, program))
            runtimes.append(_checked(opened, (runtimes[0] if runtimes else opened).values))
    with_kl = any(one.kl is not None for one in runtimes)
    return [_runtime_side(one, search.objective, with_kl=with_kl) for one in runtimes]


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
    if isinstance(baseline.tuned, Tuned):
        paths = baseline.path, candidate.path
        return compare_engine_configs(paths, baseline.tuned.search.workload, settings)
    sides = _runtime_sides([baseline, candidate], settings.reporter)
    return live.compare_live(live.one_after_the_other(*sides), settings)
