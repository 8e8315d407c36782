"""Holds a deployed config to its quality budget, whatever was refitted or edited since tuning."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pinfer_tune.deploy.options import Setup, check_kv_budget
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.engine.knobs import KNOBS, LOSS_LEVELS, LOSSY_KNOBS, Params
from pinfer_tune.measure.quality import measure_quality
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.results.tuned import Tuned
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import digest, file_digest, remembered
from pinfer_tune.system.progress import Reporter

_MOST_BACK_OFFS = 5
_NEAR_ENOUGH = 0.6  # of the budget; each further try costs a measurement


def asked_loss(setup: Setup, model: ModelSpec) -> float | None:
    """The quality budget that the user gave for this kind of model, if any."""
    return setup.max_kl if model.transformer else setup.max_error


def _terms(store: str, files: Sequence[Path | None], context: int, params: Params) -> list[Any]:
    """All that the loss depends on. Cache-aware routing follows the whole state of the cache."""
    if any(params.routing_slack):
        knobs = params.model_dump(exclude={"threads", "io_depth", "merge_size", "chunk_size"})
    else:
        lossy = {name for name, knob in KNOBS.items() if knob.group == "lossy"}
        knobs = params.model_dump(include=lossy - {"routing_slack"})
    if params.kv_type == "f16":  # configs from before this knob hold a digest without it
        del knobs["kv_type"]
    digests = [file_digest(path) if path and path.is_file() else None for path in files]
    return [store, digests, context, knobs]


def _loss_terms(prepared: Prepared, params: Params) -> list[Any]:
    files = [prepared.profile, prepared.calibration]
    return _terms(prepared.store.folder.name, files, prepared.context, params)


def loss_digest(prepared: Prepared, params: Params, loss: float) -> str:
    """Ties a measured loss to what it was measured on, so that any edit shows."""
    return digest(_loss_terms(prepared, params), float(loss))


def _loss(prepared: Prepared, params: Params, tuned: Tuned | None, reporter: Reporter) -> float:
    if tuned and tuned.loss_digest == loss_digest(prepared, params, tuned.measured.loss):
        return tuned.measured.loss

    def measure() -> str:
        spec, reference = prepared.spec(params), prepared.reference(params)
        with reporter.task("Verifying quality"):
            return str(measure_quality(spec, reference, prepared.evaluation()[0], 0).loss)

    return float(remembered(("loss", prepared.backend, _loss_terms(prepared, params)), measure))


def _scaled(params: Params, kept: float) -> Params:
    lower = {
        knob: tuple(round(kept * value, 4) for value in getattr(params, knob))
        for knob in LOSS_LEVELS
    }
    return params.model_copy(update=lower if kept else lower | {"kv_type": "f16"})


def _backed_off(
    prepared: Prepared, params: Params, budget: float, reporter: Reporter
) -> tuple[Params, float]:
    """The highest level that a bisection measures inside the budget, with its loss."""
    within, over, loss = 0.0, 1.0, 0.0
    for _ in range(_MOST_BACK_OFFS):
        kept = (within + over) / 2
        if (found := _loss(prepared, _scaled(params, kept), None, reporter)) <= budget:
            within, loss = kept, found
        else:
            over = kept
        if loss >= _NEAR_ENOUGH * budget:
            break
    return _scaled(params, within), loss


def _with_room_for_f16(prepared: Prepared, params: Params, setup: Setup) -> Params:
    """The clusters give way to the larger KV cache."""
    if (fitter := prepared.fitter()).fits(params):
        return params
    kept = params.model_dump(exclude={"cache_size", "hot_neuron_threshold"})
    sizes = {name: value for name, value in setup.requested.fixed.items() if name not in kept}
    return fitter.default(kept | sizes)


def held_to_budget(
    prepared: Prepared, params: Params, tuned: Tuned | None, setup: Setup, reporter: Reporter
) -> Params:
    """Turns the lossy knobs back until they keep the user's budget, or else the tuned one.

    It refuses where the user names both a budget, and knobs or a config that are over it.
    """
    held = _turned_back(prepared, params, tuned, setup, reporter)
    return held if held.kv_type == params.kv_type else _with_room_for_f16(prepared, held, setup)


def _turned_back(
    prepared: Prepared, params: Params, tuned: Tuned | None, setup: Setup, reporter: Reporter
) -> Params:
    model = prepared.store.architecture
    budget = asked = asked_loss(setup, model)
    if asked is None and tuned:
        budget = tuned.budget.max_kl if model.transformer else tuned.budget.max_error
    check_kv_budget(setup, budget)
    if budget is None or not params.lossy:
        return params
    option = "--max-kl" if model.transformer else "--max-error"
    if asked == 0:
        raise InputError("a quality budget of 0 allows no sparsity and no routing_slack")
    if budget == 0:
        reporter.note(f"This config's quality budget is 0, so nothing is skipped; see {option}.")
        return _scaled(params, 0)
    if (loss := _loss(prepared, params, tuned, reporter)) <= budget:
        return params

    typed_knobs = setup.requested.fixed.keys() & LOSSY_KNOBS
    if asked is not None and (typed_knobs or (tuned and tuned.measured.loss > asked)):
        raise InputError(
            f"this config's loss is {loss:.3g}, over the budget of {asked:g}; "
            "lower the lossy knobs, tune the model again, or give 0 to run it lossless"
        )
    params, lower = _backed_off(prepared, params, budget, reporter)
    reporter.note(
        f"The lossy knobs would lose {loss:.3g} here, over the {option} of {budget:g}, "
        f"so they are turned back to lose {lower:.3g}."
    )
    return params


def held_without_measuring(tuned: Tuned, folder: Path, reporter: Reporter) -> Params:
    """Where no engine can run: the tuned knobs if their recorded loss holds, or else lossless."""
    store, loss = tuned.store_name, tuned.measured.loss
    files = [folder / name if name else None for name in (tuned.profile, tuned.calibration)]
    terms = _terms(store, files, tuned.budget.context, tuned.params)
    budget = tuned.budget.max_error if tuned.measured.kl is None else tuned.budget.max_kl
    if tuned.loss_digest == digest(terms, float(loss)) and budget and loss <= budget:
        return tuned.params
    reporter.note(
        "Warning: the lossy knobs are not known to keep the quality budget, and neither the store "
        "nor the model is here to measure them, so they are turned off."
    )
    return _scaled(tuned.params, 0)
