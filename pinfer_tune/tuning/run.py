"""A whole tuning run: prepare, search, confirm, and write the result."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

from pinfer_tune.errors import InputError, RunError
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.speed import Measured
from pinfer_tune.memo import file_digest
from pinfer_tune.progress import Reporter
from pinfer_tune.tuning.confirm import choose_rival, confirm
from pinfer_tune.tuning.prepare import BUILTIN, Prepared, pack, with_profile
from pinfer_tune.tuning.setup import Knobs, Setup
from pinfer_tune.tuning.space import Space
from pinfer_tune.tuning.study import search
from pinfer_tune.tuning.target import EngineTarget
from pinfer_tune.tuning.texts import read_texts
from pinfer_tune.tuning.tuned import (
    SCHEMA_VERSION,
    Budget,
    Default,
    Search,
    StoreKey,
    Tuned,
    check_writable,
    save_tuned,
)
from pinfer_tune.units import format_size

_DEFAULT_TIME_S, _BUILTIN_TIME_S = 300, 60
_DEFAULT_MAX_KL, _DEFAULT_MAX_ERROR = 0.01, 0.05
# Where each stage ends, as a share of the time. The rest is for measuring quality.
_SEARCH_ENDS, _FINAL_ENDS, _CONFIRMATION_ENDS = 0.55, 0.7, 0.95
# Summing in another order can move a quantised activation by one step. That is not a loss.
_ROUNDING_KL, _ROUNDING_ERROR = 5e-3, 2e-2


@dataclass(frozen=True)
class Effort:
    time_s: float | None
    trials: int | None
    seed: int

    def __post_init__(self) -> None:
        if self.time_s is not None and not 0 < self.time_s < math.inf:
            raise InputError(f"the time must be more than 0 s, not {self.time_s:g} s")
        if self.trials is not None and self.trials < 1:
            raise InputError(f"there must be at least 1 trial, not {self.trials}")
        if not 0 <= self.seed < 1 << 32:
            raise InputError(f"the seed must be from 0 to {(1 << 32) - 1}, not {self.seed}")


def _budget(prepared: Prepared, setup: Setup) -> Budget:
    return Budget(
        memory_bytes=prepared.memory_bytes,
        max_kl=_DEFAULT_MAX_KL if setup.max_kl is None else setup.max_kl,
        max_error=_DEFAULT_MAX_ERROR if setup.max_error is None else setup.max_error,
        context=prepared.context,
    )


def _check_quality(measured: Measured, budget: Budget) -> None:
    for name, found, allowed in (
        ("KL divergence", measured.kl, max(budget.max_kl, _ROUNDING_KL)),
        ("relative error", measured.error, max(budget.max_error, _ROUNDING_ERROR)),
    ):
        if found is not None and not found <= allowed:
            raise RunError(f"the fastest config has a {name} of {found:.3g}, so it was not saved")


def _announce(prepared: Prepared, space: Space, reporter: Reporter) -> None:
    manifest = prepared.store.manifest
    label = f" ({manifest.architecture.label})" if manifest.architecture.label else ""
    reporter.note(
        f"Tuning {prepared.model}{label}: {format_size(sum(manifest.file_bytes.values()))} at "
        f"{manifest.quant}, in {format_size(prepared.memory_bytes)}, on {prepared.backend}."
    )
    if not space.streams:
        reporter.note("All of it can be pinned, so the cache and prefetch knobs are left out.")


def run(model: str | None, setup: Setup, effort: Effort, out: Path, reporter: Reporter) -> Tuned:
    texts = read_texts(setup.text)
    check_writable(out)
    prepared = pack(BUILTIN if model is None else model, setup, reporter)
    prepared = with_profile(prepared, texts, setup.profile, reporter)
    fitter, budget, manifest = prepared.fitter(), _budget(prepared, setup), prepared.store.manifest
    space = Space(fitter, Knobs.parse(setup.knobs))
    _announce(prepared, space, reporter)

    time_s = effort.time_s or (_BUILTIN_TIME_S if prepared.model == BUILTIN else _DEFAULT_TIME_S)
    started = time.monotonic()
    target = EngineTarget(prepared, space, time_s)
    trials = search(target, started + _SEARCH_ENDS * time_s, effort.trials, effort.seed, reporter)
    rival = choose_rival(target, trials, started + _FINAL_ENDS * time_s, reporter)
    verdict = confirm(target, rival, started + _CONFIRMATION_ENDS * time_s, reporter)
    quality = target.quality(verdict.params)
    _check_quality(quality, budget)

    assert prepared.profile
    tuned = Tuned(
        schema_version=SCHEMA_VERSION,
        model=prepared.model,
        label=manifest.architecture.label,
        device=this_device(),
        backend=prepared.backend,
        store=StoreKey(
            weights=manifest.weights,
            quant=manifest.quant,
            record=manifest.record,
            folder=str(prepared.store.folder.parent),
        ),
        profile=f"profile-{file_digest(prepared.profile)[:16]}.npz",
        budget=budget,
        params=verdict.params,
        memory=fitter.plan(verdict.params),
        measured=verdict.measured.model_copy(update={"kl": quality.kl, "error": quality.error}),
        default=Default(params=space.default, **verdict.default.model_dump()),
        speedup=verdict.speedup,
        search=Search(
            trials=len(trials),
            failed_trials=sum(trial.tokens_per_s is None for trial in trials),
            elapsed_s=round(time.monotonic() - started, 1),
            seed=effort.seed,
            unproven=verdict.unproven,
        ),
    )
    save_tuned(tuned, prepared.profile, out)
    return tuned
