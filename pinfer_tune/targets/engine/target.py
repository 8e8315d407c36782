"""Our own engine, running a whole model or a replay, as the target of a search."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pinfer_tune.deploy.lossy_budget import loss_digest
from pinfer_tune.deploy.options import DEFAULT_MAX_ERROR, Setup
from pinfer_tune.deploy.prepared import Prepared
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
from pinfer_tune.measure.requests import Requests, time_requests_here
from pinfer_tune.measure.speed import (
    LEAST_TOKENS,
    LEAST_TOKENS_FOR_P99,
    DecodeLimit,
    Measured,
    Passage,
    Speed,
    Timed,
    time_here,
)
from pinfer_tune.measure.workload import Workload
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.results.objective import WORKLOAD_OBJECTIVES
from pinfer_tune.results.tuned import SCHEMA_VERSION, Budget, Default, Search, StoreKey, Tuned
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.coordinates import Chooser, Coordinates, Point
from pinfer_tune.search.outcomes import Fault, Run, Traits, Trial, Verdict
from pinfer_tune.search.target import Screening, Target, device_kind
from pinfer_tune.sparsity.layers import selector_layers
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import InputError, RunError, WrongAnswerError
from pinfer_tune.system.memo import file_digest
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, format_duration, round_up
from pinfer_tune.targets.engine import seeds
from pinfer_tune.targets.engine.checks import RunChecks, on_backend
from pinfer_tune.targets.engine.lengths import Lengths, needed_time_s, typical_run_s
from pinfer_tune.targets.engine.live_space import TIMED_KNOBS, LiveSpace
from pinfer_tune.targets.engine.long_prompts import LongPrompts, long_prompt_workload
from pinfer_tune.targets.engine.packing_gain import packing_gain
from pinfer_tune.targets.engine.precision_choice import ChosenPrecision
from pinfer_tune.targets.engine.short_trials import EngineShortTrials, Work
from pinfer_tune.targets.engine.variants import Variants, unused_accelerators, unused_options

_ALLOWED_LAG = 0.3  # a trial may fall behind by this share of its length before it is cut short
# Until the default has run, only a disk this slow could tell how long that may take.
_SLOWEST_BYTES_PER_S, _START_S, _PROMPT_TOKENS_PER_READ = 30e6, 15, 4
_FRESH_SHARE, _FRESH_SHARE_OF_A_WORKLOAD = (
    0.7,
    0.6,
)  # of the time for choosing, where there are trials of both kinds
_MOST_OPENING_S = 15  # more than this is a workload's shared start, which only the first run reads
_LONG_PROMPT_RUNS = 10  # it is given up after so many first runs' time
_FEW_RUNS = 60  # where the time is no more than so many fresh runs, experts stay whole


def _over_budget(quality: Quality, budget: Budget, *, lossy: bool) -> str | None:
    name, allowed = "a KL divergence", budget.max_kl
    if quality.kl is None:
        name, allowed = "a relative error", budget.max_error
    if quality.loss <= allowed_loss(quality, allowed, lossy=lossy):
        return None
    return f"{name} of {quality.loss:.3g}, over the budget of {allowed:g}"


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
        precision: ChosenPrecision | None = None,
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
        self._precision = precision
        least = LEAST_TOKENS_FOR_P99 if variants.objective.name == "p99" else LEAST_TOKENS
        self._set_length(least)  # until the first run has shown how many the time affords
        self._checks, self._run_s, self._opening_s = RunChecks(self._budget), 0.0, 0.0
        self._expected: Floats | None = None  # the default's outputs
        self._qualities: dict[Params, Quality] = {}
        self._speeds: dict[Params, float] = {}  # in tokens/s, of each config's last trial
        self._long_prompts: LongPrompts | None = None
        self._scratch = TemporaryDirectory()  # for the state after a workload's shared start

    def first_run(self, clock: Clock) -> tuple[Measured, float]:
        short, objective = self._trial_passage, self.variants.objective.name
        self._first, elapsed_s = self._run_default()
        speed = self._speeds[self.default] = self._first.tokens_per_s
        first_tokens = self._first.tokens if self.variants.workload else len(short.tokens)
        fixed_s = max(elapsed_s - first_tokens / speed, 0)  # opening, and any prompts
        prompt_s = self._first.time_to_first_token_s if self.variants.workload else 0
        self._opening_s = min(
            max(fixed_s - (prompt_s or 0), 0), _MOST_OPENING_S if prompt_s else math.inf
        )
        if not clock.is_fixed:
            tokens_per_s = speed / (
                LEAST_TOKENS_FOR_P99 / LEAST_TOKENS if objective == "p99" else 1
            )
            run_s = typical_run_s(tokens_per_s, self._opening_s + (prompt_s or 0))
            clock.time_s = needed_time_s(run_s, has_workload=bool(self.variants.workload))
            self._reporter.note(
                f"At {speed:.3g} tokens/s, the search needs {format_duration(clock.time_s)}. "
                "To choose another length, give --time."
            )
        self._lengths = Lengths(speed, clock.time_s, objective)
        self._set_length(self._lengths.timed_tokens)
        self._run_s = elapsed_s + (len(self._trial_passage.tokens) - len(short.tokens)) / speed
        self.wanted_pairs = self._lengths.wanted_pairs
        self.fresh_share = self._choose_fresh_share(clock.time_s)
        self._check_default()
        if self.variants.prepared.store.architecture.transformer and not self.variants.workload:
            workload = long_prompt_workload(speed, clock.time_s, self._budget.context)
            self._long_prompts = LongPrompts(workload, self._run_long_prompt)
            with suppress(RunError):  # it is no reason to end a search for decoding
                self._long_prompts.measure(self.default, _LONG_PROMPT_RUNS * (elapsed_s + _START_S))
        return self._first, self._run_s

    def _choose_fresh_share(self, time_s: float) -> float:
        """Fresh runs are only for the knobs that neither the trace nor a short trial can judge."""
        objective, space, knobs = (
            self.variants.objective,
            self._spaces.lossless,
            self.variants.knobs,
        )
        has_short_trials = objective.name in ("speed", *WORKLOAD_OBJECTIVES)
        if not has_short_trials or self._live_space(self.default).is_empty:
            return 1
        if self.variants.workload:
            return _FRESH_SHARE_OF_A_WORKLOAD if space.streams else 1
        routed = self.variants.prepared.store.architecture.main_ffn.top_k > 0
        needs_fresh_runs = (
            len(self._spaces) > 1
            or self.default != self._spaces.default
            or self.default.accelerator
            or knobs.bounds.keys() - {*TIMED_KNOBS, "cache_policy", "cache_window_size"}
            or not (self._changes_threads or "threads" in knobs.fixed)
            or (space.has_cluster_sizes and not (routed and time_s < _FEW_RUNS * self._run_s))
        )
        if not needs_fresh_runs:
            return 0
        return _FRESH_SHARE if space.streams else 1

    @property
    def _changes_threads(self) -> bool:
        return self.variants.prepared.backend == "native"

    def _live_space(self, base: Params) -> LiveSpace:
        return LiveSpace(self.variants.space_of(base), base, self._changes_threads)

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        variants, prepared, knobs = self.variants, self.variants.prepared, self.variants.knobs
        about = {
            "model": prepared.model,
            "label": prepared.label(self._spaces.default),
            "quant": prepared.store.manifest.quant,
            "device": device_kind(prepared.store.streamed_from),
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
        if variants.workload:
            identity["workload"] = about["workload"] = asdict(variants.workload)
        if self._setup.reserved_bytes:
            identity["reserved_bytes"] = self._setup.reserved_bytes
        return identity, about

    def starts(self) -> list[Coordinates]:
        return self._with_thread_counts(self._spaces.starts())

    def _with_thread_counts(self, seeds: list[Coordinates]) -> list[Coordinates]:
        """Each count is tried once, early on, unless short trials will try it."""
        if self.fresh_share < 1 and self._changes_threads:
            return seeds
        firsts, changes = seeds[: len(self._spaces)], self._spaces.lossless.fewer_threads()
        return [*firsts, *(firsts[-1] | change for change in changes), *seeds[len(firsts) :]]

    def screen(self, seconds: float, timeout_s: float) -> Screening | None:
        objective = self.variants.objective.name
        streams = self.default.hot_neuron_threshold < 1 or objective == "memory"
        if objective == "ttft" or not streams:
            return None
        found = call_worker(partial(seeds.screen, self.variants, seconds), timeout_s)
        later = self.fresh_share < 1 and self._changes_threads
        threads = {"threads": self.default.threads} if later else {}
        settled = self._spaces.lossless.within_bounds(found.settled | threads)
        return replace(found, seeds=self._with_thread_counts(found.seeds), settled=settled)

    def suggest(self, chooser: Chooser) -> Params | None:
        return self._spaces.suggest(chooser)

    @staticmethod
    def traits(params: Params) -> Traits:
        return Traits(
            component=params.accelerator,
            risk=params.selector if params.lossy else "",
            threads=params.threads,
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
        is_cut_short = not self.variants.workload and timed.measured.tokens < passage.timed
        if self._expected is None:
            if params != self.default:
                return Run(timed.measured, is_cut_short)
            self._expected = timed.answer
        deviation = self._checks.check_answer(params, self._expected, timed.answer)
        return Run(timed.measured, is_cut_short, deviation)

    def short_trials(
        self, around: Params, screening: Screening | None, seconds: float
    ) -> EngineShortTrials:
        base, missing = around, 1.0
        if screening and around == self._spaces.default:
            base, missing = self.suggest(Point(screening.improved)) or around, screening.missing
        prepared = self.variants.prepared_for(base)
        rounds = self._lengths.short_rounds(seconds)
        work = Work(prepared.spec, self._trial_passage.text, rounds, self._first)
        if workload := self.variants.workload:
            work = replace(work, text=self._requests(base, self._trial_passage, workload))
        if self.variants.objective.name in WORKLOAD_OBJECTIVES and self._first.request_split:
            work = replace(work, decoding_share=1 - self._first.request_split.prompts)
        return EngineShortTrials(self._live_space(base), work, self._checks, missing)

    def verifying_runs(self, params: Params) -> float:
        """A config decodes at its own speed, and the reference gets as long again."""
        speed = self._speeds.get(params, self._speeds[self.default])
        tokens = QUALITY_TOKENS if params.lossy else self._checked_tokens()
        seconds = 2 * (self._opening_s + tokens / speed) * len(self._judged_on(params))
        if self._long_prompts and (usual := self._long_prompts.found.get(self.default)):
            seconds += self._opening_s + 2 * usual.time_to_first_token_s
        return seconds / self._run_s

    def verify(self, params: Params, timeout_s: float) -> Params:
        deadline, prompts = pauses.awake_s() + timeout_s, self._long_prompts
        params = self._verify_quality(params, timeout_s)
        if prompts and self.default in prompts.found and params != self.default:
            if self.variants.objective.name == "memory":  # less of it is bound to cost some
                prompts.measure(params, deadline - pauses.awake_s())
            else:
                prompts.check(params, self.default, deadline - pauses.awake_s())
        return params

    def _verify_quality(self, params: Params, timeout_s: float) -> Params:
        deadline = pauses.awake_s() + timeout_s
        if option := self.variants.option(params):
            found = option.verified(
                params, lambda one: self._quality(one, deadline - pauses.awake_s())
            )
            if not found:
                raise RunError(f"with {option.name}, the quality budget did not hold on other text")
            return found
        if over := _over_budget(self._quality(params, timeout_s), self._budget, lossy=params.lossy):
            raise WrongAnswerError(f"it has{on_backend(params)} {over}")
        return params

    def confirm(self, params: Params, timeout_s: float, pair: int) -> Run:
        """Each pair goes on through the text, so that the result rests on more than one passage."""
        text, timed = self._confirmation_passage.text, self._confirmation_passage.timed
        start = pair * timed % len(text)
        passage = Passage.of(text[start:] + text[:start], timed)
        return Run(self._timed(params, passage, DecodeLimit(), timeout_s).measured)

    def result(
        self, verdict: Verdict[Params], search: Search, trials: Sequence[Trial[Params]]
    ) -> tuple[Tuned, dict[str, Path]]:
        params, prepared = verdict.params, self._as_deployed(verdict.params)
        notes = [*self._notes, *verdict.notes]
        if verdict.confirmed and not params.lossy:
            notes += unused_options(self.variants, trials)
        notes += unused_accelerators(self.variants, trials, params)

        plan, offload = prepared.fitter().plan(params), prepared.offloads.get(params.accelerator)
        chosen = self._precision
        limits = {"vram_bytes": offload and offload.vram_bytes}
        budget = self._budget.model_copy(
            update={**limits, "max_source_kl": chosen and chosen.max_source_kl}
        )
        if search.objective == "memory":
            startup_bytes = (
                process_footprint(prepared.store.tokenizer)[1] + self._setup.reserved_bytes
            )
            needed = max(plan.total_bytes, verdict.measured.peak_rss_bytes, startup_bytes)
            least = min(round_up(needed, MIB), budget.memory_bytes)
            budget = budget.model_copy(update={"memory_bytes": least})

        quality = self._qualities.get(params, Quality())
        measured = Measured(**self._figures(params, verdict.measured) | asdict(quality))
        if prepared.store.packing.in_place:
            notes.append(packing_gain(prepared.store.packing, params, measured))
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
            search=search.model_copy(update={"timed_tokens": verdict.runs * measured.tokens}),
            loss_digest=loss_digest(prepared, params, measured.loss) if verified else None,
            selector_layers=selector_layers(prepared.spec(params)),
            long_prompt=self._long_prompts.found.get(params) if self._long_prompts else None,
            precisions=chosen.candidates if chosen else [],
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
        starts = (self.suggest(Point(start)) for start in self._spaces.starts())
        others = (p for p in starts if p and p != self.default and not p.lossy)
        model = prepared.store.architecture
        share = model.main_ffn.active_share  # of the store, that a token may read
        read_bytes = max(3, len(passage.tokens) * share) * prepared.store.packing.weight_bytes
        if workload := self.variants.workload:  # a prompt is many times as fast as an answer
            tokens = workload.concurrency * workload.prompt_tokens / _PROMPT_TOKENS_PER_READ
            read_bytes += tokens * share * prepared.store.packing.weight_bytes
        limit_s = _START_S + read_bytes / _SLOWEST_BYTES_PER_S
        for params in (self.default, self.default, *others):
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

    def _requests(self, params: Params, passage: Passage, workload: Workload) -> Requests:
        """Every run has the same shared start, and so can take its state from the first."""
        return Requests(
            workload,
            passage.text,
            most_steps=len(passage.tokens),
            spare_bytes=self.variants.prepared_for(params).spare_bytes(params),
            shared=tuple(self.variants.prepared.evaluation()[1]),
            kept_in=Path(self._scratch.name),
        )

    def _in_worker(self, job: Callable[[], Timed], timeout_s: float) -> Timed:
        timed = call_worker(job, timeout_s, self._checks.runaway_bytes)
        self._checks.check_peak(timed.measured.peak_rss_bytes)
        return timed

    def _timed(
        self, params: Params, passage: Passage, limit: DecodeLimit, timeout_s: float
    ) -> Timed:
        spec = self.variants.prepared_for(params).spec(params)
        if workload := self.variants.workload:
            job = partial(time_requests_here, spec, self._requests(params, passage, workload))
        else:
            job = partial(time_here, spec, passage, limit, self.variants.objective.name == "ttft")
        return self._in_worker(job, timeout_s)

    def _run_long_prompt(self, params: Params, workload: Workload, timeout_s: float) -> Measured:
        spec = self.variants.prepared_for(params).spec(params)
        job = partial(
            time_requests_here, spec, self._requests(params, self._trial_passage, workload)
        )
        return pauses.unpaused(partial(self._in_worker, job, timeout_s)).measured

    def _checked_tokens(self) -> int:
        return min(len(self._confirmation_passage.tokens), self._lengths.checked_tokens)

    def _judged_on(self, params: Params) -> list[Prepared]:
        """A lossy config must also keep its budget on the text that its folder is deployed with."""
        tuning, deployed = self.variants.prepared_for(params), self._as_deployed(params)
        return [tuning, deployed] if params.lossy and self._shared_profile else [tuning]

    def _quality(self, params: Params, timeout_s: float = math.inf) -> Quality:
        if params not in self._qualities:
            decoded, found = self._checked_tokens(), list[Quality]()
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
