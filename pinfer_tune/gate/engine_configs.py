"""Compares two tuned configs of our own engine: in turns if both can be open, or else in runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from pinfer_tune.deploy.load import Deployment, deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.engine.residency import Counters
from pinfer_tune.gate import live
from pinfer_tune.gate.bench_case import BenchCase
from pinfer_tune.gate.engine_pair import open_pair
from pinfer_tune.gate.measurements import Facts, Measurement, Run, Timing
from pinfer_tune.gate.result import Findings
from pinfer_tune.gate.turn_taking import (
    DECODE,
    METRICS,
    PROMPT,
    NeverIdleError,
    Sides,
    compare_in_turns,
)
from pinfer_tune.measure.device import available_memory
from pinfer_tune.measure.quality import Quality
from pinfer_tune.measure.requests import most_clients, time_requests
from pinfer_tune.measure.speed import LEAST_TOKENS, DecodeLimit, Passage, time_here
from pinfer_tune.measure.workload import Workload
from pinfer_tune.store.repair import call_worker, with_repairs
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import format_size

_REQUESTS, _THROUGHPUT = "requests", "total_tokens_per_s"
_PLAN_MARGIN = 1.25  # a budget may be far more than a small model has any use for


@dataclass(frozen=True)
class _Side:
    case: BenchCase
    quality: Quality
    requests: Workload | None = None  # where its clients are timed together

    def facts(self, counters: Counters | None, peak_rss_bytes: int) -> Facts:
        facts, timed = Facts(), self.case.passage.timed
        if counters is not None:
            facts = self.case.counter_facts(counters.read_bytes / timed, counters.hit_rate)
        return facts.model_copy(update={"budgets": self.case.budgets(peak_rss_bytes, self.quality)})

    def run(self, wanted: live.Wanted, timeout_s: float) -> Run:
        """The whole passage, in a fresh process."""
        job = partial(time_here, self.case.deployed.spec, self.case.passage, DecodeLimit())
        measured = call_worker(job, timeout_s).measured
        timing = Timing(METRICS[DECODE], measured.tokens_per_s, higher_is_better=True)
        run = {DECODE: Measurement(timing, self.case.facts(measured, self.quality))}
        if first_token_s := measured.time_to_first_token_s:
            run[PROMPT] = Measurement(Timing(METRICS[PROMPT], first_token_s))
        if self.requests and (wanted is None or _REQUESTS in wanted):
            deployed = self.case.deployed
            timed = time_requests(deployed.spec, deployed.whole_requests(self.requests), timeout_s)
            assert timed.measured.total_tokens_per_s
            timing = Timing(_THROUGHPUT, timed.measured.total_tokens_per_s, higher_is_better=True)
            run[_REQUESTS] = Measurement(timing)
        return run


def _at_depth(passage: Passage, workload: Workload, context: int) -> Passage:
    """After the workload's prompt. A short answer still leaves room for enough timed tokens."""
    room = max(workload.answer_tokens, min(2 * LEAST_TOKENS, context // 2), 2)
    timed = min(passage.timed, room * 3 // 4)  # the other quarter warms the cache
    length = len(Passage.of(passage.text, timed).tokens)
    return Passage.of(passage.text, timed, min(workload.prompt_tokens, context - length))


def _quality(case: BenchCase, settings: live.RunSettings) -> Quality:
    """It is not measured if its check is turned off."""
    is_replay = not case.deployed.prepared.store.architecture.transformer
    if settings.thresholds.for_exact(DECODE, "error" if is_replay else "kl") is None:
        return Quality(error=math.nan) if is_replay else Quality(kl=math.nan)
    return case.quality()


def _prepare(
    paths: Sequence[str], workload: Workload | None, settings: live.RunSettings
) -> list[_Side]:
    """Measures each side's quality, once. Both get the baseline's tokens."""
    cases, qualities = list[BenchCase](), list[Quality]()
    for role, path in zip(live.ROLES, paths, strict=True):
        with live.errors_of(role), settings.reporter.task(f"Checking the {role}'s quality"):
            deployed = deployment(path, Setup(), settings.reporter, measured=True)
            if workload and workload.total_tokens > deployed.spec.context:
                raise InputError(
                    f"its context of {deployed.spec.context} is too short for the baseline's "
                    f"workload, which has {workload}"
                )
            first = cases[0] if cases else BenchCase.of(deployed, Setup())
            cases.append(replace(first, deployed=deployed))
            qualities.append(_quality(cases[-1], settings))
    passage = cases[0].passage
    if workload:
        passage = _at_depth(passage, workload, min(case.deployed.spec.context for case in cases))
    return [
        _Side(replace(case, passage=passage), quality)
        for case, quality in zip(cases, qualities, strict=True)
    ]


def _needed_bytes(deployed: Deployment) -> int:
    planned = deployed.prepared.fitter().plan(deployed.spec.params).total_bytes
    return min(deployed.prepared.memory_bytes, int(_PLAN_MARGIN * planned))


def _differ_in_clients(sides: Sequence[_Side], workload: Workload) -> bool:
    """One client would show nothing of that."""
    return len({most_clients(side.case.deployed.spec.params, workload) for side in sides}) > 1


def _why_not_together(sides: Sequence[_Side]) -> str | None:
    deployments = [side.case.deployed for side in sides]
    if sides[0].requests:
        return "the two differ in how many clients they run together"
    if any(one.spec.params.accelerator for one in deployments):
        return "an accelerator's memory may not hold both engines"
    needed, available = sum(map(_needed_bytes, deployments)), available_memory()
    if needed > available:
        return f"both engines need {format_size(needed)}, and {format_size(available)} is available"
    return None


def _in_turns(
    sides: Sequence[_Side], workload: Workload | None, settings: live.RunSettings
) -> Findings:
    passage, specs = sides[0].case.passage, [side.case.deployed.spec for side in sides]
    new_tokens = min(workload.new_tokens, len(passage.prompt)) if workload else 0
    both = Sides(passage, new_tokens, partial(open_pair, specs, passage), [s.facts for s in sides])
    return with_repairs(partial(compare_in_turns, both, settings))


def compare_engine_configs(
    paths: Sequence[str], workload: Workload | None, settings: live.RunSettings
) -> Findings:
    """`workload` is the baseline's."""
    sides, found = _prepare(paths, workload, settings), None
    notes = []
    if workload:
        times_requests = settings.thresholds.for_timing(_REQUESTS, _THROUGHPUT) is not None
        if times_requests and _differ_in_clients(sides, workload):
            sides = [replace(side, requests=workload) for side in sides]
        alone = f"one client of the baseline's workload: {replace(workload, concurrency=1)}"
        notes.append(f"Both sides decoded for {alone}.")
    if settings.thresholds.for_timing(DECODE, METRICS[DECODE]) is not None:
        if not (obstacle := _why_not_together(sides)):
            try:
                found = _in_turns(sides, workload, settings)
            except NeverIdleError:
                obstacle = "an engine's threads keep working while it waits"
        if obstacle:
            notes.append(f"Each run had a fresh process, which needs far more --time: {obstacle}.")
    found = found or live.compare_live(live.one_after_the_other(*(s.run for s in sides)), settings)
    found.notes += notes
    return found
