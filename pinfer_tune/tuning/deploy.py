"""From what the user names, a model or a tuned config, to an engine that fits its budget."""

from dataclasses import dataclass, replace
from pathlib import Path

from pinfer_tune.cores import usable_cores
from pinfer_tune.engine.assembly import EngineSpec
from pinfer_tune.engine.params import Params
from pinfer_tune.errors import InputError
from pinfer_tune.measure.probe import process_footprint
from pinfer_tune.model import catalog
from pinfer_tune.model.store import Store, store_name
from pinfer_tune.model.tokenizer import Prompt
from pinfer_tune.progress import Reporter
from pinfer_tune.tuning.fitting import too_small
from pinfer_tune.tuning.prepare import Prepared, choose_context, pack, with_profile
from pinfer_tune.tuning.setup import Knobs, Setup
from pinfer_tune.tuning.texts import read_texts
from pinfer_tune.tuning.tuned import Tuned, find_tuned
from pinfer_tune.units import MIB, format_size


@dataclass(frozen=True)
class Deployment:
    prepared: Prepared
    spec: EngineSpec
    tuned: Tuned | None


def _reopen(tuned: Tuned, setup: Setup, knobs: Knobs, reporter: Reporter) -> Prepared:
    """Finds the tuned config's store, or packs it again."""
    key = tuned.store
    for asked, stored in ((setup.quant, key.quant), (knobs.record, key.record)):
        if asked not in (None, stored):
            raise InputError(
                f"this config was tuned for {stored}; to use {asked}, tune the model again"
            )
    backend = setup.backend or tuned.backend
    context = setup.context or tuned.budget.context
    budget = tuned.budget.memory_bytes if setup.memory_bytes is None else setup.memory_bytes

    roots = [setup.store_dir] if setup.store_dir else [Path(key.folder), catalog.root_of(None)]
    for folder in (root / store_name(key.weights, key.quant, key.record) for root in roots):
        if folder.is_dir():
            store = Store.open(folder)
            context = choose_context(store.architecture, context, reporter)
            process_bytes, startup_bytes = process_footprint(store.tokenizer)
            if startup_bytes > budget:
                raise too_small(budget, startup_bytes, None)
            return Prepared(tuned.model, store, backend, context, budget, process_bytes)
    again = Setup(
        memory_bytes=budget,
        context=context,
        quant=key.quant,
        backend=backend,
        knobs={"record": key.record},
        store_dir=next((root for root in roots if root.is_dir()), roots[-1]),
    )
    try:
        return pack(tuned.model, again, reporter, weights=key.weights)
    except InputError as error:
        raise InputError(f"the store is missing, and cannot be packed again: {error}") from error


def _tuned_params(tuned: Tuned, prepared: Prepared, knobs: Knobs, reporter: Reporter) -> Params:
    if abs(prepared.process_bytes - tuned.memory.process_bytes) <= MIB:  # the probe's own noise
        prepared = replace(prepared, process_bytes=tuned.memory.process_bytes)
    cores = {"threads": min(tuned.params.threads, usable_cores())}
    params, fitter = tuned.params.model_copy(update=cores | knobs.fixed), prepared.fitter()
    prepared.spec(params)
    same_budget = (prepared.memory_bytes, prepared.context) == (
        tuned.budget.memory_bytes,
        tuned.budget.context,
    )
    if same_budget and fitter.fits(params):
        return params
    kept = params.model_dump(exclude={"cache_size", "hot_neuron_threshold"})
    params = fitter.default(kept | knobs.fixed, tuned.params.hot_neuron_threshold)
    reporter.note(
        f"The setup is not the tuned one, so the cache is now {format_size(params.cache_size)} "
        f"and the threshold {params.hot_neuron_threshold:g}."
    )
    return params


def deployment(
    target: str,
    setup: Setup,
    reporter: Reporter,
    *,
    measured: bool = False,
    prompt: Prompt | None = None,
) -> Deployment:
    """With `measured`, there is always a profile, for its evaluation text.

    A `prompt` that cannot run is refused before the model is downloaded and packed.
    """
    knobs, texts = Knobs.parse(setup.knobs), read_texts(setup.text)
    if knobs.bounds:
        raise InputError(f"only `run` searches a range; give {min(knobs.bounds)} one value")
    own_profile = setup.text or setup.profile

    if found := find_tuned(target):
        tuned, profile = found
        prepared = _reopen(tuned, setup, knobs, reporter)
        if own_profile:
            prepared = with_profile(prepared, texts, setup.profile, reporter)
        else:
            prepared = replace(prepared, profile=profile)
        return Deployment(
            prepared, prepared.spec(_tuned_params(tuned, prepared, knobs, reporter)), tuned
        )

    prepared = pack(target, setup, reporter, prompt=prompt)
    threshold = (
        knobs.fixed.get("hot_neuron_threshold")
        or prepared.fitter().default(knobs.fixed).hot_neuron_threshold
    )
    if measured or setup.profile or 0 < threshold < 1:
        prepared = with_profile(prepared, texts, setup.profile, reporter)
    return Deployment(prepared, prepared.spec(prepared.fitter().default(knobs.fixed)), None)
