"""Our own engine, running a whole model or a replay, as the target of a search."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pinfer_tune.deploy.lossy_budget import loss_digest
from pinfer_tune.deploy.options import DEFAULT_MAX_ERROR, Setup
from pinfer_tune.deploy.prepare import Prepared
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.profile import Profile
from pinfer_tune.hooks import registry
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.probe import process_footprint
from pinfer_tune.measure.quality import (
    QUALITY_TOKENS,
    Quality,
    SourceLoss,
    allowed_loss,
    measure_quality,
)
from pinfer_tune.measure.speed import (
    DEFAULT_TOKENS,
    LEAST_TOKENS,
    LEAST_TOKENS_FOR_P99,
    DecodeLimit,
    Measured,
    Passage,
    Speed,
    Timed,
    time_here,
)
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.results.tuned import SCHEMA_VERSION, Budget, Default, Search, StoreKey, Tuned
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.coordinates import Chooser, Coordinates, Point
from pinfer_tune.search.outcomes import Fault, Run, Traits, Trial, Verdict
from pinfer_tune.search.target import Screening, Target, device_kind
from pinfer_tune.sparsity.layers import selector_layers
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import InputError, OutOfMemoryError, RunError, WrongAnswerError
from pinfer_tune.system.memo import file_digest
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, format_size, round_up
from pinfer_tune.targets.engine import seeds
from pinfer_tune.targets.engine.variants import Variants, unused_accelerators, unused_options

_RUNS_IN_THE_TIME = 250  # a run's timed part takes about this share of --time
_TAIL_LENGTH = 3  # p99 needs so many times the tokens
_ALLOWED_LAG = 0.3  # a trial may fall behind by this share of its length before it is cut short
_RUNAWAY = 1.25  # a worker is stopped at this many budgets; its true peak is checked at its end
# Until the default has run, only a disk this slow could tell how long that may take.
_SLOWEST_BYTES_PER_S, _START_S = 30e6, 15
# Far above rounding, and above what a quality budget allows; a wrong output is about 1 off.
_LOSSLESS_DEVIATION, _LOSSY_DEVIATION = 0.15, 0.5


def _over_budget(quality: Quality, budget: Budget, *, lossy: bool) -> str | None:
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


def _store_key(prepared: Prepared) -> StoreKey:
    manifest = prepared.store.manifest
    return StoreKey(
        weights=manifest.weights,
        quant=manifest.quant,
        record=manifest.record,
        folder=str(prepared.store.folder.parent),
        order=manifest.order,
        conversion=manifest.conversion,
        layout="in_place" if manifest.in_place else "packed",
    )


class EngineTarget(Target[Params]):
    def __init__(
        self,
        variants: Variants,
        setup: Setup,
        shared_profile: Path | None,
        source_losses: Mapping[Path, SourceLoss],
        notes: list[str],
        reporter: Reporter,
    ) -> None:
        """`shared_profile` goes in the tuned folder, in place of one that holds the user's text.

        `source_losses` are by the folder of each variant's store.
        """
        self.variants, self._spaces = variants, variants.spaces()
        self.default = self._spaces.default
        self._setup, self._shared_profile = setup, shared_profile
        self._source_losses, self._notes, self._reporter = source_losses, notes, reporter
        self._budget = Budget(
            memory_bytes=variants.prepared.memory_bytes,
            max_kl=setup.max_kl or 0,
            max_error=DEFAULT_MAX_ERROR if setup.max_error is None else setup.max_error,
            context=variants.prepared.context,
        )
        least = LEAST_TOKENS_FOR_P99 if variants.objective.name == "p99" else LEAST_TOKENS
        self._set_length(least)  # until the first run has shown how many the time affords
        self._run_s = 0.0
        self._expected: Floats | None = None  # the default's outputs
        self._qualities: dict[Params, Quality] = {}
        self._speeds: dict[Params, float] = {}  # in tokens/s, of each config's last trial

    def first_run(self, clock: Clock) -> tuple[Measured, float]:
        short = self._trial_passage
        measured, elapsed_s = self._run_default()
        speed = self._speeds[self.default] = measured.tokens_per_s
        length = {"ttft": 0, "p99": _TAIL_LENGTH}.get(self.variants.objective.name, 1)
        affordable = round(length * speed * clock.time_s / _RUNS_IN_THE_TIME)
        self._set_length(min(max(affordable, short.timed), DEFAULT_TOKENS))
        self._run_s = elapsed_s + (len(self._trial_passage.tokens) - len(short.tokens)) / speed
        self._check_default()
        return measured, self._run_s

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        variants, prepared, knobs = self.variants, self.variants.prepared, self.variants.knobs
        about = {
            "model": prepared.model,
            "label": prepared.label(self._spaces.default),
            "quant": prepared.store.manifest.quant,
            "device": device_kind(prepared.store.folder),
            "budget": self._budget.model_dump(),
            "objective": asdict(variants.objective),
        }
        assert prepared.profile
        profile = Profile(prepared.profile)
        counts = hashlib.sha256(b"".join(map(bytes, profile.counts(prepared.store)))).hexdigest()
        # A budget that the user left open matters only where the model does not fit in it.
        memory = self._setup.memory_bytes or self._spaces.budgets[1] - prepared.process_bytes
        accelerators = {
            name: [offload.processor.name, offload.vram_bytes]
            for name, offload in prepared.offloads.items()
        }
        options = {option.name: option.setting.knobs for option in variants.options}
        identity = {
            "model": [prepared.store.folder.name, counts, profile.evaluation()],
            "device": [about["device"], prepared.backend, accelerators],
            "code": [registry.code_digest(name) for name in (prepared.backend, *accelerators)],
            "budget": self._budget.model_dump() | {"memory_bytes": memory},
            "space": [knobs.fixed, knobs.bounds, options],
            "objective": about["objective"],
        }
        return identity, about

    def starts(self) -> list[Coordinates]:
        return self._spaces.starts()

    def screen(self, default_rate: float, seconds: float, seed: int, timeout_s: float) -> Screening:
        job = partial(seeds.screen, self.variants, default_rate, seconds, seed)
        return call_worker(job, timeout_s)

    def suggest(self, chooser: Chooser) -> Params | None:
        return self._spaces.suggest(chooser)

    @staticmethod
    def traits(params: Params) -> Traits:
        return Traits(
            component=params.accelerator,
            risk=params.selector if params.lossy else "",
            # The cost model lacks some of what a lossy knob saves, and can misjudge threads.
            cost_class=(params.selector, params.lossy, params.threads, params.accelerator),
        )

    def trial(self, params: Params, timeout_s: float, least_tokens_per_s: float) -> Run:
        limit, passage = DecodeLimit(), self._trial_passage
        # A run that is cut short has no p99 to be ranked by.
        if least_tokens_per_s and self.variants.objective.name != "p99":
            limit = DecodeLimit(
                _ALLOWED_LAG * passage.timed / least_tokens_per_s, 1 / least_tokens_per_s
            )
        timed = self._timed(params, passage, limit, timeout_s)
        self._speeds[params] = timed.measured.tokens_per_s
        if self._expected is None:
            if params != self.default:
                return Run(timed.measured, timed.measured.tokens < passage.timed)
            self._expected = timed.answer
        deviation, budget = _deviation(self._expected, timed.answer), self._budget
        lossy = _LOSSY_DEVIATION + math.sqrt(max(budget.max_kl, budget.max_error))
        if not deviation <= (lossy if params.lossy else _LOSSLESS_DEVIATION):
            raise WrongAnswerError(
                f"its outputs{_on(params)} are {deviation:.0%} off the default's"
            )
        return Run(timed.measured, timed.measured.tokens < passage.timed, deviation)

    def predict(self, configs: Sequence[Params], timeout_s: float) -> list[float]:
        return call_worker(partial(seeds.predict, self.variants, configs), timeout_s)

    def verifying_runs(self, params: Params) -> float:
        """A lossy config decodes at its own speed, and the reference gets as long again."""
        speed = self._speeds.get(params, self._speeds[self.default])
        tokens = 2 * QUALITY_TOKENS * len(self._judged_on(params))
        return 1.5 + params.lossy * tokens / speed / self._run_s

    def verify(self, params: Params, timeout_s: float) -> Params:
        deadline = pauses.awake_s() + timeout_s
        if option := self.variants.option(params):
            found = option.verified(
                params, lambda one: self._quality(one, deadline - pauses.awake_s())
            )
            if not found:
                raise RunError(f"with {option.name}, the quality budget did not hold on other text")
            return found
        if over := _over_budget(self._quality(params, timeout_s), self._budget, lossy=params.lossy):
            raise WrongAnswerError(f"it has{_on(params)} {over}")
        return params

    def confirm(self, params: Params, timeout_s: float) -> Run:
        return Run(
            self._timed(params, self._confirmation_passage, DecodeLimit(), timeout_s).measured
        )

    def result(
        self, verdict: Verdict[Params], search: Search, trials: Sequence[Trial[Params]]
    ) -> tuple[Tuned, dict[str, Path]]:
        params, prepared = verdict.params, self._as_deployed(verdict.params)
        notes = [*self._notes, *verdict.notes]
        if verdict.confirmed and not params.lossy:
            notes += unused_options(self.variants, trials)
        notes += unused_accelerators(self.variants, trials, params)

        plan, offload = prepared.fitter().plan(params), prepared.offloads.get(params.accelerator)
        budget = self._budget.model_copy(update={"vram_bytes": offload and offload.vram_bytes})
        if search.objective == "memory":
            startup_bytes = process_footprint(prepared.store.tokenizer)[1]
            needed = max(plan.total_bytes, verdict.measured.peak_rss_bytes, startup_bytes)
            least = min(round_up(needed, MIB), budget.memory_bytes)
            budget = budget.model_copy(update={"memory_bytes": least})

        quality = self._qualities.get(params, Quality())
        measured = Measured(**self._figures(params, verdict.measured) | asdict(quality))
        verified = params.lossy and params in self._qualities
        kept = {"profile": prepared.profile, "calibration": prepared.calibration}
        names = {kind: f"{kind}-{file_digest(at)[:16]}.npz" for kind, at in kept.items() if at}
        tuned = Tuned(
            schema_version=SCHEMA_VERSION,
            model=prepared.model,
            label=prepared.label(params),
            device=this_device(),
            backend=params.accelerator or prepared.backend,
            cpu_backend=prepared.backend if offload else None,
            processor=offload.processor if offload else None,
            store=_store_key(prepared),
            profile=names["profile"],
            calibration=names.get("calibration"),
            budget=budget,
            params=params,
            memory=plan,
            measured=measured,
            default=Default(params=self.default, **self._figures(self.default, verdict.default)),
            speedup=verdict.speedup,
            search=search,
            loss_digest=loss_digest(prepared, params, measured.loss) if verified else None,
            selector_layers=selector_layers(prepared.spec(params)),
            notes=notes,
        )
        return tuned, {names[kind]: path for kind, path in kept.items() if path}

    def _figures(self, params: Params, speed: Speed) -> dict[str, Any]:
        store = self.variants.prepared_for(params).store
        return speed.model_dump() | asdict(self._source_losses[store.folder])

    def _as_deployed(self, params: Params) -> Prepared:
        """The config's variant, with the profile that the tuned folder gets."""
        prepared = self.variants.prepared_for(params)
        return replace(prepared, profile=self._shared_profile or prepared.profile)

    def _set_length(self, timed_tokens: int) -> None:
        for_confirming, for_trials = self.variants.prepared.evaluation()
        self._confirmation_passage = Passage.of(for_confirming, timed_tokens)
        self._trial_passage = Passage.of(for_trials, timed_tokens)

    def _run_default(self) -> tuple[Measured, float]:
        """Also gives the seconds taken. If it fails twice, a lossless start takes its place."""
        prepared, faults = self.variants.prepared, list[Fault]()
        passage = self._trial_passage
        starts = (self.suggest(Point(start)) for start in self.starts())
        model = prepared.store.architecture
        share = model.main_ffn.active_share  # of the store, that a token may read
        read_bytes = max(3, len(passage.tokens) * share) * sum(
            prepared.store.manifest.file_bytes.values()
        )
        limit_s = _START_S + read_bytes / _SLOWEST_BYTES_PER_S
        for params in (self.default, self.default, *(p for p in starts if p and not p.lossy)):
            started = pauses.awake_s()
            try:
                timed = pauses.unpaused(
                    partial(self._timed, params, passage, DecodeLimit(), limit_s)
                )
            except RunError as error:
                faults.append(Fault.of(error))
                self._reporter.note(f"A first run failed ({faults[-1]}).")
                continue
            if params != self.default:
                self._notes.append(f"The usual default fails ({faults[0]}), so another stands in.")
            self.default = params
            return timed.measured, pauses.awake_s() - started
        raise RunError(f"no config runs; the default's fault was {faults[0]}")

    def _timed(
        self, params: Params, passage: Passage, limit: DecodeLimit, timeout_s: float
    ) -> Timed:
        spec, budget = self.variants.prepared_for(params).spec(params), self._budget
        job = partial(time_here, spec, passage, limit, self.variants.objective.name == "ttft")
        timed = call_worker(job, timeout_s, _RUNAWAY * budget.memory_bytes)
        if (peak := timed.measured.peak_rss_bytes) > budget.memory_bytes:
            raise OutOfMemoryError(f"a run used {format_size(peak)}, more than the budget")
        return timed

    def _judged_on(self, params: Params) -> list[Prepared]:
        """A lossy config must also keep its budget on the text that its folder is deployed with."""
        tuning, deployed = self.variants.prepared_for(params), self._as_deployed(params)
        return [tuning, deployed] if params.lossy and self._shared_profile else [tuning]

    def _quality(self, params: Params, timeout_s: float = math.inf) -> Quality:
        if params not in self._qualities:
            decoded, found = len(self._confirmation_passage.tokens), list[Quality]()
            judged_on = self._judged_on(params)
            for prepared in judged_on:
                spec, reference = prepared.spec(params), prepared.reference(params)
                text, share_s = prepared.evaluation()[0], timeout_s / len(judged_on)
                found.append(measure_quality(spec, reference, text, decoded, share_s))
            self._qualities[params] = max(found, key=lambda quality: quality.loss)
        return self._qualities[params]

    def _check_default(self) -> None:
        lossy = self.default.lossy
        if over := _over_budget(self._quality(self.default), self._budget, lossy=lossy):
            if lossy:
                raise InputError(
                    f"the knobs that are set give {over}; lower them, or raise the budget "
                    "with --max-kl (--max-error for a replay)"
                )
            backend = self.default.accelerator or self.variants.prepared.backend
            raise RunError(
                f"on the backend {backend}, the default config has {over}, "
                "so nothing can be compared with it"
            )
