"""From what the user names, a model or a tuned config, to an engine that fits its budget."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pinfer_tune.deploy.budget import Fitter, too_small
from pinfer_tune.deploy.lossy_budget import asked_loss, held_to_budget, held_without_measuring
from pinfer_tune.deploy.offloading import (
    AcceleratorPlanner,
    checked_offload,
    processor_of,
    warn_of_idle_knobs,
)
from pinfer_tune.deploy.options import Setup, check_kv_budget
from pinfer_tune.deploy.prepare import TunedWeights, check_options_apply, choose_context, pack
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.deploy.profiles import with_held_out_text, with_profile
from pinfer_tune.deploy.source import local_files, may_differ
from pinfer_tune.deploy.store_choice import repeated_reads
from pinfer_tune.deploy.texts import read_texts
from pinfer_tune.engine.assembly import EngineSpec
from pinfer_tune.engine.knobs import ACCELERATOR_KNOBS, KNOBS, LOSSY_KNOBS, Params
from pinfer_tune.engine.profile import Profile
from pinfer_tune.engine.support import lacking, lossy_selector, token_obstacle
from pinfer_tune.hooks import registry
from pinfer_tune.measure.backends import verify_backend
from pinfer_tune.measure.device import Device, same_memory, this_device
from pinfer_tune.measure.probe import process_footprint
from pinfer_tune.measure.requests import Requests
from pinfer_tune.measure.workload import Workload
from pinfer_tune.model.prompts import Prompt
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.results.tuned import Tuned, find_tuned
from pinfer_tune.store import catalog
from pinfer_tune.store.repair import open_store
from pinfer_tune.store.store import Store
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, format_size, round_up

Fixed = dict[str, Any]


@dataclass(frozen=True)
class Deployment:
    prepared: Prepared
    spec: EngineSpec
    tuned: Tuned | None

    def whole_requests(self, workload: Workload) -> Requests:
        """On the held-out text, with every token of the answers."""
        first, second = self.prepared.evaluation()
        spare_bytes = self.prepared.spare_bytes(self.spec.params)
        return Requests(workload, (*first, *second), workload.answer_tokens, spare_bytes)


def device_warning(tuned_on: Device) -> str | None:
    """None on the kind of device that a config was tuned on."""
    here = this_device()
    differences = [
        f"{name}: {getattr(tuned_on, name)} there, {getattr(here, name)} here"
        for name in ("cpu", "machine", "system", "isa", "cores")
        if getattr(tuned_on, name) != getattr(here, name)
    ]
    if not same_memory(tuned_on.memory_bytes, here.memory_bytes):
        sizes = [format_size(device.memory_bytes) for device in (tuned_on, here)]
        differences.append(f"memory: {sizes[0]} there, {sizes[1]} here")
    if not differences:
        return None
    return (
        f"this config was tuned on another kind of device ({'; '.join(differences)}), "
        "so its speed does not apply; tune again here for the best one"
    )


def _roots(tuned: Tuned, setup: Setup) -> list[Path]:
    """The folders in which the config's store may lie."""
    if setup.store_dir:
        return [setup.store_dir]
    return [Path(tuned.store.folder), catalog.root_of(None)]


def _store_folder(tuned: Tuned, setup: Setup) -> Path | None:
    folders = (root / tuned.store_name for root in _roots(tuned, setup))
    return next(filter(Path.is_dir, folders), None)


def _reopen(tuned: Tuned, setup: Setup, reporter: Reporter) -> Prepared:
    """Finds the tuned config's store, or packs it again."""
    key, knobs = tuned.store, setup.requested
    for asked, stored in (
        (setup.quant, key.quant),
        (knobs.record, key.record),
        (knobs.order, key.order),
        (knobs.layout, key.layout),
    ):
        if asked not in (None, stored):
            raise InputError(
                f"this config was tuned for {stored}; to use {asked}, tune the model again"
            )
    backend = setup.backend or tuned.cpu_backend or tuned.backend
    context = setup.context or tuned.budget.context
    budget = tuned.budget.memory_bytes if setup.memory_bytes is None else setup.memory_bytes

    roots, folder = _roots(tuned, setup), _store_folder(tuned, setup)
    store = open_store(folder, tuned.model) if folder else None
    if store and store.manifest.weights != key.weights:
        raise InputError(f"the store {store.folder} holds other weights than the tuned ones")
    if store and store.is_current() and not may_differ(tuned.model, store.folder):
        check_options_apply(setup, store.architecture, reporter)
        context = choose_context(store.architecture, context, reporter)
        if not lacking(registry.backend(backend), store.packing):
            verify_backend(backend, store.packing.layouts)
        process_bytes, _ = process_footprint(store.tokenizer)
        prepared = Prepared(tuned.model, store, backend, context, budget, process_bytes)
        prepared.check_activation()
        return prepared

    root = store.folder.parent if store else next(filter(Path.is_dir, roots), roots[-1])
    named = tuned.params.accelerator  # it may need the file's types widened again
    accelerator = {"accelerator": named} if named in registry.accelerators() else {}
    again = Setup(
        # Only the caller knows the least that the tuned knobs need, so it refuses a lower budget.
        memory_bytes=max(budget, tuned.budget.memory_bytes),
        context=context,
        quant=None if key.quant == "own" else key.quant,
        backend=backend,
        knobs={"record": key.record, "order": key.order, "layout": key.layout} | accelerator,
        store_dir=root,
    )
    read_as = store.architecture if store and tuned.schema_version == 1 else None
    wanted = TunedWeights(key.weights, key.layout == "in_place", read_as)
    try:
        prepared = pack(tuned.model, again, reporter, tuned=wanted)
    except InputError as error:
        if store or key.layout == "in_place":
            raise
        raise InputError(f"the store is missing, and cannot be packed again: {error}") from error
    if prepared.store.manifest.weights != key.weights:
        reporter.note(
            f"Warning: {tuned.model} is read with other settings than when it was tuned, "
            "so the measured figures do not apply; tune it again for the best speed."
        )
    check_options_apply(setup, prepared.store.architecture, reporter)
    return replace(prepared, memory_bytes=budget)


def _with_tuned_profile(
    tuned: Tuned, folder: Path, prepared: Prepared, setup: Setup, reporter: Reporter
) -> Prepared:
    """Uses the folder's profile, unless the user gives another or it is of a misread model."""
    own, texts = folder / tuned.profile, read_texts(setup.text)
    applies = not (setup.text or setup.profile)
    applies &= prepared.store.manifest.weights == tuned.store.weights
    wants_counts = 0 < setup.requested.fixed.get("hot_neuron_threshold", 0) < 1
    if applies and (not wants_counts or Profile(own).has_counts()):
        return replace(prepared, profile=own)
    if wants_counts or setup.profile or (own.is_file() and Profile(own).has_counts()):
        return with_profile(prepared, texts, setup.profile, reporter)
    return with_held_out_text(prepared, texts)


def reopened_store(tuned: Tuned, setup: Setup, reporter: Reporter) -> Store:
    """The config's store as it is, which is packed again only if it is missing."""
    if folder := _store_folder(tuned, setup):
        return open_store(folder, tuned.model)
    return _reopen(tuned, setup.on_cpu, reporter).store


def tuned_store(tuned: Tuned, store_dir: Path | None, reporter: Reporter) -> Store:
    """For an export, which needs the folder's own profile to describe that store."""
    store = _reopen(tuned, Setup(store_dir=store_dir), reporter).store
    if store.manifest.weights != tuned.store.weights:
        raise InputError(
            f"the release that tuned this config misread {tuned.model}, so its hot set is wrong; "
            "tune it again"
        )
    return store


def _with_accelerator(
    tuned: Tuned, prepared: Prepared, setup: Setup, fixed: Fixed, reporter: Reporter
) -> tuple[Prepared, Fixed]:
    """The CPU stands in for a tuned accelerator that is missing, unless the user named it."""
    name = tuned.params.accelerator if setup.leaves_backend_open else setup.accelerator
    if name and name != tuned.params.accelerator:
        kept = tuned.params.model_dump(include={"selector", "sparsity", "cluster_size"})
        planner = AcceleratorPlanner.find(setup, reporter, search=False)
        return planner.add_to(prepared, kept | fixed), fixed
    try:
        if name:
            processor, was = processor_of(name), tuned.processor
            if setup.leaves_backend_open and processor.kind == "cpu" and was and was.kind != "cpu":
                raise InputError(f"it was tuned on a {was}, and finds only a {processor}")
            asked, limit = setup.vram_bytes, tuned.budget.vram_bytes
            vram_bytes = limit if asked is None and processor == was else asked
            offload = checked_offload(name, processor, prepared.store.packing, vram_bytes, reporter)
            if asked is None and limit is not None:  # another device may lower it, but not lift it
                offload = replace(offload, vram_bytes=min(offload.vram_bytes, limit))
            return replace(prepared, offloads={name: offload}), fixed
    except (InputError, RunError) as error:
        if setup.accelerator:
            raise
        reporter.note(f"Warning: running without {name}, so not at the tuned speed: {error}.")
    warn_of_idle_knobs(setup, reporter)
    return prepared, fixed | {"accelerator": ""}


def _overrides(tuned: Tuned, setup: Setup, fixed: Fixed, model: ModelSpec) -> Fixed:
    """The user's knobs, with what they imply for the tuned lossy ones."""
    if asked_loss(setup, model) == 0 and tuned.params.lossy:
        lossless = model.selectors[0 if tuned.params.hot_neuron_threshold == 1 else -1]
        return {"selector": lossless, "sparsity": (), "routing_slack": (), "kv_type": "f16"} | fixed
    if "selector" in fixed and not lossy_selector(fixed["selector"]):
        return {"sparsity": (), **fixed}
    return fixed


def _with_selector(
    prepared: Prepared, fixed: Fixed, setup: Setup, reporter: Reporter
) -> tuple[Prepared, Fixed]:
    if not lossy_selector(fixed.get("selector", "dense")):
        return prepared, fixed
    from pinfer_tune.deploy.lossy import with_selector  # a tuned config runs without it

    return with_selector(prepared, fixed, setup, read_texts(setup.text), reporter)


def _shrunk(params: Params, fitter: Fitter) -> Params:
    """The hot set and the cache give way in proportion, so that the tuned balance stays."""
    plan = fitter.plan(params)
    share = plan.cache_bytes / max(plan.cache_bytes + plan.hot_bytes, 1)
    cache_size = int(share * max(fitter.free_bytes(params), 0))
    highest = fitter.highest_threshold(params.model_copy(update={"cache_size": cache_size}))
    threshold = min(highest, params.hot_neuron_threshold)
    params = params.model_copy(update={"hot_neuron_threshold": threshold})
    return params.model_copy(update={"cache_size": fitter.largest_cache(params)})


def _with_tuned_cache_share(
    tuned: Params, fixed: Fixed, fitter: Fitter, threshold: float
) -> Params:
    """For a config that streamed, whose search also divided the device's memory."""
    params = fitter.nearest(fixed, threshold)
    if not (params.whole_token and tuned.whole_token and params.hot_neuron_threshold < 1):
        return params
    kept = params.model_dump(include={"vram_size", "chunk_size", "cpu_layers"})
    kept["vram_cache_size"] = params.vram_size * tuned.vram_cache_size // max(tuned.vram_size, 1)
    return fitter.nearest(kept | fixed, threshold)


def _refitted(tuned: Tuned, params: Params, fixed: Fixed, fitter: Fitter) -> Params:
    """The tuned knobs, resized for this setup. If none fit, those that come nearest."""
    sizes = {"cache_size", "hot_neuron_threshold"}
    swapped = params.accelerator != tuned.params.accelerator
    balanced = params.hot_neuron_threshold < 1 and not (swapped or sizes & set(fixed))
    if balanced and not (params.accelerator or fitter.fits(params)):
        return _shrunk(params, fitter)
    refitted = ACCELERATOR_KNOBS if swapped else {"vram_size", "vram_cache_size", "shared_size"}
    offload, budget = fitter.memory.offloads.get(params.accelerator), tuned.budget
    room = offload and offload.vram_bytes, fitter.memory.context
    is_same = room == (budget.vram_bytes, budget.context) and params.offload == tuned.params.offload
    if (params.whole_token or tuned.params.whole_token) and not (is_same and fitter.fits(params)):
        refitted = refitted | {"cpu_layers", "chunk_size", "offload"}
    kept = params.model_dump(exclude={*sizes, *refitted})
    if (threshold := tuned.params.hot_neuron_threshold) < 1:
        return _with_tuned_cache_share(tuned.params, kept | fixed, fitter, threshold)
    # Nothing streamed when it was tuned, so those knobs are better left to their defaults.
    kept = {name: value for name, value in kept.items() if KNOBS[name].group != "streaming"}
    if not fitter.fits(params):
        kept.pop("chunk_size", None)  # a shorter one may spare it from streaming
    return fitter.nearest(kept | fixed)


def _check_fit(params: Params, fitter: Fitter, startup_bytes: int) -> None:
    """Loading the tokenizer can take more than running does, so that sets a minimum too."""
    if startup_bytes > fitter.budget_bytes:
        needed = max(startup_bytes, fitter.plan(params).total_bytes)
        raise too_small(fitter.budget_bytes, needed)
    fitter.default(params.model_dump())  # with every knob fixed, it can only refuse


def _with_reserve(tuned: Tuned, prepared: Prepared, reserved_bytes: int) -> Prepared:
    """A config may have been tuned with that memory set aside, or without."""
    planned = tuned.memory.process_bytes
    sizes = (prepared.process_bytes + reserved_bytes, planned, planned + reserved_bytes)
    near = [size for size in sizes[1:] if abs(size - sizes[0]) <= MIB]  # the probe's own noise
    return replace(prepared, process_bytes=near[0] if near else sizes[0])


def _tuned_params(
    tuned: Tuned, prepared: Prepared, fixed: Fixed, reserved_bytes: int, reporter: Reporter
) -> Params:
    startup_bytes = process_footprint(prepared.store.tokenizer)[1] + reserved_bytes
    cores = {
        "threads": min(tuned.params.threads, usable_cores()),
        # Whoever limits the threads means all of them.
        "prefill_threads": min(tuned.params.prefill_threads, usable_cores())
        * ("threads" not in fixed),
    }
    # A store that was packed again may have wider tiles, now that it keeps its file's types.
    whole = {
        "cluster_size": round_up(tuned.params.cluster_size, prepared.store.layout.record_neurons)
    }
    params, fitter = tuned.params.model_copy(update=cores | whole | fixed), prepared.fitter()
    if swapped := params.accelerator != tuned.params.accelerator:
        others = params.model_dump(exclude=ACCELERATOR_KNOBS)
        params = Params(**others | fixed)
    elif params.whole_token and "offload" not in fixed:
        obstacle = token_obstacle(fitter.memory.backend, prepared.store.packing, params)
        if swapped := bool(obstacle or "shared_size" in fixed):
            params, fixed = params.model_copy(update={"offload": "ffn"}), fixed | {"offload": "ffn"}
    if params.whole_token and params.vram_cache_size > params.vram_size:  # the user set one of them
        size = fixed.get("vram_size", params.vram_cache_size)
        params = params.model_copy(update={"vram_size": size, "vram_cache_size": size} | fixed)
    prepared.spec(params)
    offload = prepared.offloads.get(params.accelerator)
    same_budget = (prepared.memory_bytes, prepared.context, offload and offload.vram_bytes) == (
        tuned.budget.memory_bytes,
        tuned.budget.context,
        tuned.budget.vram_bytes,
    )
    as_tuned = same_budget and not swapped and fitter.fits(params)
    params = params if as_tuned else _refitted(tuned, params, fixed, fitter)
    _check_fit(params, fitter, startup_bytes)
    if not as_tuned:
        causes = [] if same_budget and reserved_bytes else ["the setup is not the tuned one"]
        if reserved_bytes:
            causes.append(f"conversations take {format_size(reserved_bytes)} of the budget")
        cause = " and ".join(causes)
        reporter.note(
            f"{cause[0].upper()}{cause[1:]}, so the cache is now {format_size(params.cache_size)} "
            f"and the threshold {params.hot_neuron_threshold:g}."
        )
    return params


def _with_calibration(
    tuned: Tuned, folder: Path, prepared: Prepared, setup: Setup, reporter: Reporter
) -> tuple[Prepared, Fixed]:
    """Adds any calibration that the selector needs. Also returns the knobs that are fixed."""
    fixed = _overrides(tuned, setup, setup.requested.fixed, prepared.store.architecture)
    selector = fixed.get("selector", tuned.params.selector)
    same_model = prepared.store.manifest.weights == tuned.store.weights
    if tuned.calibration and selector == tuned.params.selector and same_model:
        return replace(prepared, calibration=folder / tuned.calibration), fixed
    budget: Fixed = {"max_kl": tuned.budget.max_kl, "max_error": tuned.budget.max_error}
    unset = {name: value for name, value in budget.items() if getattr(setup, name) is None}
    kept = {} if selector != tuned.params.selector else {"sparsity": tuned.params.sparsity}
    fixed = {"selector": selector, **kept, **fixed}
    return _with_selector(prepared, fixed, replace(setup, **unset), reporter)


def held_params(tuned: Tuned, folder: Path, store_dir: Path | None, reporter: Reporter) -> Params:
    """The config's knobs in the setup that it was tuned for, held to its quality budget."""
    setup = Setup(store_dir=store_dir)
    if not (_store_folder(tuned, setup) or local_files(tuned.model)):  # an export may need neither
        return held_without_measuring(tuned, folder, reporter)
    prepared = _reopen(tuned, setup, reporter)
    prepared = _with_tuned_profile(tuned, folder, prepared, setup, reporter)
    prepared, _ = _with_calibration(tuned, folder, prepared, setup, reporter)
    prepared, fixed = _with_accelerator(tuned, prepared, setup, {}, reporter)
    here = held_to_budget(prepared, tuned.params.model_copy(update=fixed), tuned, setup, reporter)
    return tuned.params.model_copy(update=here.model_dump(include=LOSSY_KNOBS))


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
    knobs, on_cpu, texts = setup.requested, setup.on_cpu, read_texts(setup.text)
    if knobs.bounds:
        raise InputError(f"only `run` searches a range; give {min(knobs.bounds)} one value")

    if found := find_tuned(target):
        tuned, folder = found
        prepared = _reopen(tuned, on_cpu, reporter)
        prepared = _with_tuned_profile(tuned, folder, prepared, setup, reporter)
        prepared, fixed = _with_calibration(tuned, folder, prepared, on_cpu, reporter)
        prepared, fixed = _with_accelerator(tuned, prepared, setup, knobs.fixed | fixed, reporter)
        prepared = _with_reserve(tuned, prepared, setup.reserved_bytes)
        params = _tuned_params(tuned, prepared, fixed, setup.reserved_bytes, reporter)
        params = held_to_budget(prepared, params, tuned, setup, reporter)
        if warning := device_warning(tuned.device):
            reporter.note(f"Warning: {warning}.")
        return Deployment(prepared, prepared.spec(params), tuned)

    check_kv_budget(setup, setup.max_kl)
    accelerators = AcceleratorPlanner.find(setup, reporter, search=False)
    prepared, fixed = pack(target, setup, reporter, prompt=prompt), on_cpu.requested.fixed
    usual = prepared.fitter().nearest(fixed)
    # Where each token needs every neuron, any of them are as good to pin as any others.
    needs_counts = usual.selector != "dense" or "hot_neuron_threshold" in fixed
    pins_some = 0 < usual.hot_neuron_threshold < 1
    lossy = lossy_selector(fixed.get("selector", "dense")) or fixed.get("routing_slack")
    if setup.profile or lossy or setup.accelerator or (needs_counts and pins_some):
        prepared = with_profile(prepared, texts, setup.profile, reporter)
    elif measured or usual.lossy:
        prepared = with_held_out_text(prepared, texts)
    prepared, fixed = _with_selector(prepared, fixed, on_cpu, reporter)
    prepared = accelerators.add_to(prepared, fixed := knobs.fixed | fixed)
    params = prepared.spec(prepared.fitter().default(fixed)).params
    params = held_to_budget(prepared, params, None, setup, reporter)
    if sentence := repeated_reads(prepared.store.packing, params):
        reporter.note(sentence)
    return Deployment(prepared, prepared.spec(params), None)
