"""A whole tuning run: prepare, search, confirm, and write the result."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pinfer_tune.engine.params import Params
from pinfer_tune.errors import InputError, RunError
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.quality import Quality
from pinfer_tune.memo import file_digest
from pinfer_tune.progress import Reporter
from pinfer_tune.sparsity.layers import selector_layers
from pinfer_tune.tuning.confirm import choose_rival, confirm
from pinfer_tune.tuning.lossy import Offers, with_selector
from pinfer_tune.tuning.prepare import BUILTIN, Prepared, pack, with_profile
from pinfer_tune.tuning.setup import DEFAULT_MAX_ERROR, DEFAULT_MAX_KL, Knobs, Setup
from pinfer_tune.tuning.space import Space
from pinfer_tune.tuning.study import Trial, search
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
        max_kl=DEFAULT_MAX_KL if setup.max_kl is None else setup.max_kl,
        max_error=DEFAULT_MAX_ERROR if setup.max_error is None else setup.max_error,
        context=prepared.context,
    )


def _excess(quality: Quality, budget: Budget, *, lossy: bool) -> str | None:
    name, allowed, rounding = "a KL divergence", budget.max_kl, _ROUNDING_KL
    if quality.kl is None:
        name, allowed, rounding = "a relative error", budget.max_error, _ROUNDING_ERROR
    if quality.loss <= (allowed if lossy else max(allowed, rounding)):
        return None
    return f"{name} of {quality.loss:.3g}, over the budget of {allowed:g}"


def _announce(prepared: Prepared, space: Space, reporter: Reporter) -> None:
    manifest = prepared.store.manifest
    label = f" ({manifest.architecture.label})" if manifest.architecture.label else ""
    precision = "its own types" if manifest.quant == "own" else manifest.quant
    reporter.note(
        f"Tuning {prepared.model}{label}: {format_size(sum(manifest.file_bytes.values()))} at "
        f"{precision}, in {format_size(prepared.memory_bytes)}, on {prepared.backend}."
    )
    if not space.streams:
        reporter.note("All of it can be pinned, so the cache and prefetch knobs are left out.")


def _rival(
    target: EngineTarget,
    trials: Sequence[Trial],
    deadline: float,
    notes: list[str],
    reporter: Reporter,
) -> tuple[Params | None, Quality | None]:
    """The best config that keeps the quality budget while decoding, with any quality measured."""
    while rival := choose_rival(target, trials, deadline, reporter):
        if not (option := target.option(rival)):
            return rival, None
        with reporter.task("Verifying quality"):
            if verified := option.verified(rival):
                return verified
        notes.append(f"With {option.name}, the quality budget did not hold on other text.")
        trials = [trial for trial in trials if target.option(trial.params) is not option]
    return None, None


def _unpaid(target: EngineTarget, trials: Sequence[Trial]) -> Iterator[str]:
    """Why a lossless config was chosen over each lossy option that ran."""
    best: dict[str | None, float] = {}
    for trial in trials:
        name = option.name if (option := target.option(trial.params)) else None
        best[name] = max(best.get(name, 0), trial.tokens_per_s or 0)
    lossless = best.pop(None, 0)
    for name, speed in best.items():
        against = f", against {lossless:.1f} without it" if lossless else ""
        yield (
            f"Nothing is skipped, since {name} gave no proven gain: "
            f"its best single run made {speed:.1f} tokens/s{against}."
        )


def _store_key(prepared: Prepared) -> StoreKey:
    manifest = prepared.store.manifest
    return StoreKey(
        weights=manifest.weights,
        quant=manifest.quant,
        record=manifest.record,
        folder=str(prepared.store.folder.parent),
        order=manifest.order,
        conversion=manifest.conversion,
    )


def run(model: str | None, setup: Setup, effort: Effort, out: Path, reporter: Reporter) -> Tuned:
    texts, knobs = read_texts(setup.text), Knobs.parse(setup.knobs)
    check_writable(out)
    prepared = pack(BUILTIN if model is None else model, setup, reporter)
    prepared = with_profile(prepared, texts, setup.profile, reporter)
    prepared, fixed = with_selector(prepared, knobs.fixed, setup, texts, reporter)
    knobs, budget = replace(knobs, fixed=fixed), _budget(prepared, setup)
    space = Space(prepared.fitter(), knobs)
    _announce(prepared, space, reporter)
    offers = Offers(prepared, setup, texts, reporter)
    offers.collect(space.default)

    time_s = effort.time_s or (_BUILTIN_TIME_S if prepared.model == BUILTIN else _DEFAULT_TIME_S)
    started = time.monotonic()
    target = EngineTarget(prepared, knobs, offers.options, time_s)
    if space.default.lossy and (
        excess := _excess(target.quality(space.default), budget, lossy=True)
    ):
        raise InputError(f"the knobs that are set give {excess}; lower them, or raise the budget")
    trials = search(target, started + _SEARCH_ENDS * time_s, effort.trials, effort.seed, reporter)
    rival, quality = _rival(target, trials, started + _FINAL_ENDS * time_s, offers.notes, reporter)
    verdict = confirm(target, rival, started + _CONFIRMATION_ENDS * time_s, reporter)
    params, prepared = verdict.params, target.prepared(verdict.params)
    if not quality or params != rival:
        quality = target.quality(params)
    if excess := _excess(quality, budget, lossy=params.lossy):
        raise RunError(f"the fastest config has {excess}, so it was not saved")

    assert prepared.profile
    kept = {"profile": prepared.profile, "calibration": prepared.calibration}
    names = {kind: f"{kind}-{file_digest(path)[:16]}.npz" for kind, path in kept.items() if path}
    tuned = Tuned(
        schema_version=SCHEMA_VERSION,
        model=prepared.model,
        label=prepared.store.architecture.label,
        device=this_device(),
        backend=prepared.backend,
        store=_store_key(prepared),
        profile=names["profile"],
        calibration=names.get("calibration"),
        budget=budget,
        params=params,
        memory=prepared.fitter().plan(params),
        measured=verdict.measured.model_copy(update=asdict(quality)),
        default=Default(params=space.default, **verdict.default.model_dump()),
        speedup=verdict.speedup,
        search=Search(
            trials=len(trials),
            failed_trials=sum(trial.tokens_per_s is None for trial in trials),
            elapsed_s=round(time.monotonic() - started, 1),
            seed=effort.seed,
            unproven=verdict.unproven,
        ),
        selector_layers=selector_layers(prepared.spec(params)),
        notes=[*offers.notes, *(() if params.lossy else _unpaid(target, trials))],
    )
    save_tuned(tuned, {names[kind]: path for kind, path in kept.items() if path}, out)
    return tuned
