"""A whole model or a replay, on our own engine, as the target of a search."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from pinfer_tune.deploy.prepare import Prepared
from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.quality import QUALITY_TOKENS, Quality, allowed_loss, measure_quality
from pinfer_tune.measure.speed import (
    DEFAULT_TOKENS,
    LEAST_TOKENS,
    LEAST_TOKENS_FOR_P99,
    Measured,
    Passage,
    Patience,
    Timed,
    time_here,
)
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.results.tuned import Budget
from pinfer_tune.search.coordinates import Point
from pinfer_tune.search.runner import Fault
from pinfer_tune.search.target import Run
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import InputError, OutOfMemoryError, RunError, WrongAnswerError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import format_size
from pinfer_tune.targets.engine.problem import Problem
from pinfer_tune.targets.engine.seeds import predict

_RUNS_IN_THE_TIME = 250  # a run's timed part takes about this share of --time
_TAIL_LENGTH = 3  # p99 needs so many times the tokens
_DOUBT = 0.3  # a trial may fall behind by this share of its length before it is cut short
_RUNAWAY = 1.25  # a worker is stopped at this many budgets; its true peak is checked at its end
# Until the default has run, only a disk this slow could tell how long that may take.
_SLOWEST_BYTES_PER_S, _START_S = 30e6, 15
# Far above rounding, and above what a quality budget allows; a wrong output is about 1 off.
_LOSSLESS_DEVIATION, _LOSSY_DEVIATION = 0.15, 0.5


def _excess(quality: Quality, budget: Budget, *, lossy: bool) -> str | None:
    name, allowed = "a KL divergence", budget.max_kl
    if quality.kl is None:
        name, allowed = "a relative error", budget.max_error
    if quality.loss <= allowed_loss(quality, allowed, lossy=lossy):
        return None
    return f"{name} of {quality.loss:.3g}, over the budget of {allowed:g}"


def _on(params: Params) -> str:
    return f" on the backend {params.accelerator}" if params.accelerator else ""


def _deviation(expected: Floats, found: Floats) -> float:
    """Over the tokens that both have. Adding a constant to all logits changes nothing."""
    count = min(len(expected), len(found))
    expected, found = (x[:count] - x[:count].mean(axis=1, keepdims=True) for x in (expected, found))
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-30))


class EngineTarget:
    """Making one runs the default config, to learn how many tokens a run can afford."""

    def __init__(self, problem: Problem, time_s: float, reporter: Reporter) -> None:
        self.problem, self._spaces = problem, problem.spaces()
        self.default, self.suggest, self.starts = (
            self._spaces.default,
            self._spaces.suggest,
            self._spaces.starts,
        )
        self.qualities: dict[Params, Quality] = {}
        self.notes: list[str] = []
        self._expected: Floats | None = None

        confirming, choosing = problem.prepared.evaluation()
        name, share_s = problem.objective.name, time_s / _RUNS_IN_THE_TIME
        least = LEAST_TOKENS_FOR_P99 if name == "p99" else LEAST_TOKENS
        self.pilot, elapsed_s = self._first_run(Passage.of(choosing, least), reporter)
        speed, length = self.pilot.tokens_per_s, {"ttft": 0, "p99": _TAIL_LENGTH}.get(name, 1)
        tokens = min(max(round(length * speed * share_s), least), DEFAULT_TOKENS)
        self._confirmation, self._search = (
            Passage.of(confirming, tokens),
            Passage.of(choosing, tokens),
        )
        self.run_s = (
            elapsed_s + (len(self._search.tokens) - len(Passage.of(choosing, least).tokens)) / speed
        )
        self._speeds: dict[Params, float] = {}  # in tokens/s, of each config's last trial

    def _first_run(self, passage: Passage, reporter: Reporter) -> tuple[Measured, float]:
        """A default that fails twice gives way to the first sound start that runs."""
        prepared, faults = self.problem.prepared, list[Fault]()
        starts = (self.suggest(Point(start)) for start in self.starts())
        model = prepared.store.architecture
        share = (model.top_k or 1) / model.experts  # of the store, that a token may read
        read_bytes = max(3, len(passage.tokens) * share) * sum(
            prepared.store.manifest.file_bytes.values()
        )
        limit_s = _START_S + read_bytes / _SLOWEST_BYTES_PER_S
        for params in (self.default, self.default, *(p for p in starts if p and not p.lossy)):
            started = pauses.awake_s()
            try:
                timed = pauses.unpaused(partial(self._timed, params, passage, Patience(), limit_s))
            except RunError as error:
                faults.append(Fault.of(error))
                reporter.note(f"A first run failed ({faults[-1]}).")
                continue
            if params != self.default:
                self.notes.append(f"The usual default fails ({faults[0]}), so another stands in.")
            self.default = params
            return timed.measured, pauses.awake_s() - started
        raise RunError(f"no config runs; the default's fault was {faults[0]}")

    def _timed(
        self, params: Params, passage: Passage, patience: Patience, timeout_s: float
    ) -> Timed:
        spec, budget = self.problem.prepared_for(params).spec(params), self.problem.budget
        job = partial(time_here, spec, passage, patience, self.problem.objective.name == "ttft")
        timed = call_worker(job, timeout_s, _RUNAWAY * budget.memory_bytes)
        if (peak := timed.measured.peak_rss_bytes) > budget.memory_bytes:
            raise OutOfMemoryError(f"a run used {format_size(peak)}, more than the budget")
        return timed

    def trial(self, params: Params, timeout_s: float, least_tokens_per_s: float) -> Run:
        patience, passage = Patience(), self._search
        # A run that is cut short has no p99 to be ranked by.
        if least_tokens_per_s and self.problem.objective.name != "p99":
            patience = Patience(_DOUBT * passage.timed / least_tokens_per_s, 1 / least_tokens_per_s)
        timed = self._timed(params, passage, patience, timeout_s)
        self._speeds[params] = timed.measured.tokens_per_s
        if self._expected is None:
            if params != self.default:
                return Run(timed.measured, timed.measured.tokens < passage.timed)
            self._expected = timed.answer
        deviation, budget = _deviation(self._expected, timed.answer), self.problem.budget
        lossy = _LOSSY_DEVIATION + math.sqrt(max(budget.max_kl, budget.max_error))
        if not deviation <= (lossy if params.lossy else _LOSSLESS_DEVIATION):
            raise WrongAnswerError(
                f"its outputs{_on(params)} are {deviation:.0%} off the default's"
            )
        return Run(timed.measured, timed.measured.tokens < passage.timed, deviation)

    def confirm(self, params: Params, timeout_s: float) -> Run:
        return Run(self._timed(params, self._confirmation, Patience(), timeout_s).measured)

    def predict(self, configs: Sequence[Params], timeout_s: float) -> list[float]:
        return call_worker(partial(predict, self.problem, configs), timeout_s)

    def _judged_on(self, params: Params) -> list[Prepared]:
        """A lossy config must also keep its budget on the text that its folder is deployed with."""
        tuning, deployed = self.problem.prepared_for(params), self.problem.deployed_for(params)
        return [tuning, deployed] if params.lossy and self.problem.shared_profile else [tuning]

    def quality(self, params: Params, timeout_s: float = math.inf) -> Quality:
        if params not in self.qualities:
            decoded, found = len(self._confirmation.tokens), list[Quality]()
            judged_on = self._judged_on(params)
            for prepared in judged_on:
                spec, reference = prepared.spec(params), prepared.reference(params)
                text, share_s = prepared.evaluation()[0], timeout_s / len(judged_on)
                found.append(measure_quality(spec, reference, text, decoded, share_s))
            self.qualities[params] = max(found, key=lambda quality: quality.loss)
        return self.qualities[params]

    def check_default(self) -> None:
        lossy = self.default.lossy
        if over := _excess(self.quality(self.default), self.problem.budget, lossy=lossy):
            if lossy:
                raise InputError(
                    f"the knobs that are set give {over}; lower them, or raise the budget "
                    "with --max-kl (--max-error for a replay)"
                )
            backend = self.default.accelerator or self.problem.prepared.backend
            raise RunError(
                f"on the backend {backend}, the default config has {over}, "
                "so nothing can be compared with it"
            )

    def verifying_runs(self, params: Params) -> float:
        """A lossy config decodes at its own speed, and the reference gets as long again."""
        speed = self._speeds.get(params, self.pilot.tokens_per_s)
        tokens = 2 * QUALITY_TOKENS * len(self._judged_on(params))
        return 1.5 + params.lossy * tokens / speed / self.run_s

    def verify(self, params: Params, timeout_s: float) -> Params:
        deadline = pauses.awake_s() + timeout_s
        if option := self.problem.option(params):
            found = option.verified(
                params, lambda one: self.quality(one, deadline - pauses.awake_s())
            )
            if not found:
                raise RunError(f"with {option.name}, the quality budget did not hold on other text")
            return found
        if over := _excess(
            self.quality(params, timeout_s), self.problem.budget, lossy=params.lossy
        ):
            raise WrongAnswerError(f"it has{_on(params)} {over}")
        return params
