"""From a search's verdict to the files in the output folder."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from pinfer_tune.deploy.lossy_budget import loss_digest
from pinfer_tune.deploy.prepare import Prepared
from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.probe import process_footprint
from pinfer_tune.measure.quality import Quality
from pinfer_tune.measure.speed import Measured
from pinfer_tune.results.tuned import SCHEMA_VERSION, Default, Search, StoreKey, Tuned
from pinfer_tune.search.study import Trial
from pinfer_tune.search.verdict import Verdict
from pinfer_tune.sparsity.layers import selector_layers
from pinfer_tune.system.memo import file_digest
from pinfer_tune.system.units import MIB, round_up
from pinfer_tune.targets.engine.problem import Problem


def unpaid(problem: Problem, trials: Sequence[Trial[Params]]) -> Iterator[str]:
    """Why a lossless config was chosen over each lossy option that ran."""
    best: dict[str | None, float] = {}
    for trial in trials:
        name = option.name if (option := problem.option(trial.params)) else None
        best[name] = max(best.get(name, 0), trial.measured.tokens_per_s if trial.measured else 0)
    lossless = best.pop(None, 0)
    for name, speed in best.items():
        against = f", against {lossless:.1f} without it" if lossless else ""
        yield (
            f"Nothing is skipped, since {name} gave no proven gain: "
            f"its best single run made {speed:.1f} tokens/s{against}."
        )


def unused(problem: Problem, trials: Sequence[Trial[Params]], chosen: Params) -> Iterator[str]:
    """What became of each accelerator that was found, and is not in the chosen config."""

    def best(name: str) -> float:
        ran = (trial.measured for trial in trials if trial.params.accelerator == name)
        return max((measured.tokens_per_s for measured in ran if measured), default=0)

    for name in sorted(problem.prepared.offloads.keys() - {chosen.accelerator}):
        own = [trial for trial in trials if trial.params.accelerator == name]
        faults = [trial.detail for trial in own if trial.failed]
        wrong = [trial.detail for trial in own if trial.outcome == "wrong_answer"]
        why = f"its trials failed ({faults[-1]})" if faults else "the search ended before its turn"
        if wrong:
            why = f"it gave a wrong answer ({wrong[0]})"
        elif best(name):
            why = f"it gave no proven gain: its best single run made {best(name):.1f} tokens/s"
            why += f", against {rival:.1f}" if (rival := best(chosen.accelerator)) else ""
        yield f"The backend {name} is not used, since {why}."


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


def tuned_config(
    problem: Problem,
    default: Params,
    verdict: Verdict[Params],
    quality: Quality,
    search: Search,
    notes: Sequence[str],
) -> tuple[Tuned, dict[str, Path]]:
    """With the files that must lie beside it, by their names there."""
    params, budget = verdict.params, problem.budget
    prepared = problem.deployed_for(params)
    plan = prepared.fitter().plan(params)
    if problem.objective.name == "memory":
        startup_bytes = process_footprint(prepared.store.tokenizer)[1]
        needed = max(plan.total_bytes, verdict.measured.peak_rss_bytes, startup_bytes)
        found = min(round_up(needed, MIB), budget.memory_bytes)
        budget = budget.model_copy(update={"memory_bytes": found})
    if offload := prepared.offloads.get(params.accelerator):
        budget = budget.model_copy(update={"vram_bytes": offload.vram_bytes})
    kept = {"profile": prepared.profile, "calibration": prepared.calibration}
    names = {kind: f"{kind}-{file_digest(path)[:16]}.npz" for kind, path in kept.items() if path}
    source, default_source = (asdict(problem.source_loss(one)) for one in (params, default))
    measured = Measured(**verdict.measured.model_dump() | asdict(quality) | source)
    verified = params.lossy and quality != Quality()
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
        default=Default(params=default, **verdict.default.model_dump() | default_source),
        speedup=verdict.speedup,
        search=search,
        loss_digest=loss_digest(prepared, params, measured.loss) if verified else None,
        selector_layers=selector_layers(prepared.spec(params)),
        notes=list(notes),
    )
    return tuned, {names[kind]: path for kind, path in kept.items() if path}
