"""Tuned configs as operands: each is run as it would be deployed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.gate.judging import Judged
from pinfer_tune.gate.live import ROLES, Side, Terms, blaming, in_sequence, race
from pinfer_tune.gate.observed import Budgeted, Facts, Observed, Run, Timing
from pinfer_tune.gate.workload import Workload
from pinfer_tune.hooks import registry
from pinfer_tune.measure.speed import Patience, time_here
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

    @property
    def runner(self) -> str:
        return "pinfer-tune" if isinstance(self.tuned, Tuned) else self.tuned.backend


def _engine_side(workload: Workload) -> Side:
    quality = workload.quality()

    def run(_: Collection[str] | None, timeout_s: float) -> Run:
        job = partial(time_here, workload.deployed.spec, workload.passage, Patience())
        measured = call_worker(job, timeout_s).measured
        timing = Timing("tokens_per_s", measured.tokens_per_s, higher_is_better=True)
        return {"decode": Observed(timing, workload.facts(measured, quality))}

    return run


@dataclass(frozen=True)
class _Checked:
    """A runtime's config, with its quality measured."""

    tuned: RuntimeTuned
    program: Program
    kl: float | None = None  # None for a lossless one
    breach: str | None = None


def _checked(tuned: RuntimeTuned) -> _Checked:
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
        raise InputError(f"it does not fit this {program.name}, as to {min(unknown)}; tune again")
    try:
        return _Checked(tuned, program, kl=program.check(values, Bounds(program.first_run_s)).kl)
    except WrongAnswerError as error:
        return _Checked(tuned, program, breach=str(error))


def _runtime_side(checked: _Checked, *, with_kl: bool) -> Side:
    """`with_kl` is for both sides or neither, since a lossless side's budget counts too."""
    program, breach, budgets = checked.program, checked.breach, {}
    budget, values = checked.tuned.budget, checked.tuned.params.root
    objective = checked.tuned.search.objective
    if with_kl and not breach:
        budgets["kl"] = Budgeted(value=checked.kl or 0, budget=kl_budget(budget.max_kl))

    def run(_: Collection[str] | None, timeout_s: float) -> Run:
        speed, held = program.run(values, Bounds(timeout_s), confirming=True), dict(budgets)
        if budget.memory_bytes:
            held["peak_rss_bytes"] = Budgeted(
                value=speed.peak_rss_bytes, budget=budget.memory_bytes
            )
        facts = Facts(budgets=held)
        if objective == "ttft" and speed.time_to_first_token_s:
            timing = Timing("time_s", speed.time_to_first_token_s)
            return {"first token": Observed(timing, facts, breach)}
        return {"decode": Observed(Timing("tokens_per_s", speed.tokens_per_s, True), facts, breach)}

    return run


def _sides(configs: Sequence[Config], reporter: Reporter) -> list[Side]:
    """Both decode the baseline's tokens."""
    sides: list[Side] = []
    runtimes: list[_Checked] = []
    workload = None
    for role, config in zip(ROLES, configs, strict=True):
        with blaming(role), reporter.task(f"Checking the {role}'s quality"):
            if isinstance(config.tuned, RuntimeTuned):
                runtimes.append(_checked(config.tuned))
                continue
            deployed = deployment(config.path, Setup(), reporter, measured=True)
            workload = (
                replace(workload, deployed=deployed) if workload else Workload.of(deployed, Setup())
            )
            sides.append(_engine_side(workload))
    with_kl = any(one.kl is not None for one in runtimes)
    return sides or [_runtime_side(one, with_kl=with_kl) for one in runtimes]


def compare_configs(baseline: Config, candidate: Config, terms: Terms) -> Judged:
    if baseline.runner != candidate.runner:
        raise InputError(
            f"the baseline was tuned for {baseline.runner} and the candidate for "
            f"{candidate.runner}, which are not timed alike"
        )
    if baseline.weights != candidate.weights:
        raise InputError(
            "the two were tuned for other weights "
            f"({baseline.tuned.model} and {candidate.tuned.model}), so they do other work"
        )
    return race(in_sequence(*_sides([baseline, candidate], terms.reporter)), terms)
