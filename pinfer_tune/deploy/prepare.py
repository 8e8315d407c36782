"""The one-off work before an engine can run: checking the budget, and making the store."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.options import BUILTIN_WORKLOADS, DEFAULT_CONTEXT, Setup
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.deploy.profiles import given_profile, with_profile
from pinfer_tune.deploy.source import local_files, note_match
from pinfer_tune.deploy.store_choice import choose_packing
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.engine.knobs import USUAL_CHUNK_SIZE
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.engine.profile import Profile
from pinfer_tune.engine.support import check_support, lacking
from pinfer_tune.hooks import registry
from pinfer_tune.measure.backends import fastest_backend, verify_backend
from pinfer_tune.measure.device import available_memory
from pinfer_tune.measure.probe import process_footprint
from pinfer_tune.model.checkpoint import Description, Weights, lies_in_place
from pinfer_tune.model.prompts import Prompt
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.store import catalog
from pinfer_tune.store.fetching import weights_to_pack
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.repair import call_worker, open_store, self_repairing
from pinfer_tune.store.store import Store, is_packed_store, store_name
from pinfer_tune.system.atomic import copy_file
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import remember, remembered
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, format_size, round_up

BUILTIN = "builtin"
DEFAULT_MEMORY_SHARE, _WAVERING = 0.8, 0.05
_BUILTIN_RESIDENT_SHARE = 0.2  # of its records, so that the built-in workload always streams
_SEARCH_S = 300
# For each token of a tokenizer that is not at hand: once it is loaded, and while it loads. Both are
# a little above what Llama 3's takes, which has more than two merges for each token.
_TOKEN_BYTES, _LOADING_TOKEN_BYTES = 448, 1536


def search_time_s(model: str, asked_s: float | None) -> float:
    return BUILTIN_WORKLOADS.get(model, _SEARCH_S) if asked_s is None else asked_s


def time_is_fixed(model: str, asked_s: float | None) -> bool:
    return asked_s is not None or model in BUILTIN_WORKLOADS


def check_accelerator_supports(accelerator: str, packing: Packing) -> None:
    if lacks := lacking(registry.accelerator(accelerator), packing):
        hint = "; try --quant q4_0" if packing.quant == "own" else ""
        raise InputError(f"the backend {accelerator} does not support {lacks}{hint}")


def choose_context(model: ModelSpec, asked: int | None, reporter: Reporter) -> int:
    if not model.transformer:
        return asked or DEFAULT_CONTEXT
    trained, window = model.transformer.trained_context, model.transformer.context_limit
    context = asked or max(min(DEFAULT_CONTEXT, trained, window or trained), 2)
    if window and context > window:
        raise InputError(
            f"this model limits what attention sees, so --context can be at most {window}"
        )
    if context > trained and model.transformer.learned_positions:
        raise InputError(f"this model has {trained} positions, so --context can be no more")
    if context > trained:
        reporter.note(f"Warning: the model was trained for {trained} tokens, less than --context.")
    return context


def check_options_apply(setup: Setup, model: ModelSpec, reporter: Reporter) -> None:
    if setup.text and not model.transformer:
        raise InputError("a replay has its own inputs, so --text does not apply")
    if model.transformer and setup.max_error and setup.max_kl is None:
        reporter.note("Warning: --max-error is for replays; this model's budget is --max-kl.")
    if not model.transformer and setup.max_kl and setup.max_error is None:
        reporter.note(
            "Warning: a replay has no logits, so its budget is --max-error, not --max-kl."
        )


def _default_budget() -> int:
    """Small changes in free memory leave it as it was, since another budget is another study."""
    fresh = int(DEFAULT_MEMORY_SHARE * available_memory()) // MIB * MIB
    last = int(remembered("default budget", lambda: str(fresh)))
    if abs(last - fresh) <= _WAVERING * fresh:
        return last
    return int(remember("default budget", str(fresh)))


def _choose_budget(name: str, memory: MemoryModel, asked: int | None, reporter: Reporter) -> int:
    if asked is not None:
        if asked > (available := available_memory()):
            reporter.note(
                f"Warning: --memory is more than the {format_size(available)} that is free."
            )
        return asked
    if name not in BUILTIN_WORKLOADS:
        return _default_budget()
    # With the chunk that it has when it streams.
    fixed = {"selector": memory.model.selectors[-1], "chunk_size": USUAL_CHUNK_SIZE}
    whole = Fitter(memory, 0, None).candidates(fixed)
    records = memory.packing.record_bytes
    return round_up(
        memory.plan(next(whole)).total_bytes + int(_BUILTIN_RESIDENT_SHARE * records), MIB
    )


def _footprint(description: Description) -> tuple[int, int]:
    """As `process_footprint`, with an allowance for a tokenizer that is missing."""
    held, peak = process_footprint(description.tokenizer)
    shape = description.architecture.transformer
    if description.tokenizer or not shape:
        return held, peak
    return held + shape.vocab * _TOKEN_BYTES, peak + shape.vocab * _LOADING_TOKEN_BYTES


def _least_memory(fitter: Fitter, fixed: Mapping[str, Any], startup_bytes: int) -> int:
    """The least budget that works. If the budget has that, the backend must support its default."""
    memory = fitter.memory
    if fixed.get("hot_neuron_threshold", 1) < 1:  # what it pins is known only with a profile
        fixed = {**fixed, "hot_neuron_threshold": 0}
    smallest = Fitter(memory, 0, None)
    needed = max(startup_bytes, smallest.plan(smallest.nearest(fixed)).total_bytes)
    if needed <= fitter.budget_bytes:
        check_support(memory.backend, memory.packing, fitter.default(fixed))
    return needed


def _in_frequency_order(unordered: Prepared, reporter: Reporter) -> Store:
    """The order is always that of the built-in text, so that one store serves every text."""
    from pinfer_tune.store.reorder import by_frequency  # a deployed process never packs

    profile = with_profile(unordered, builtin_texts(), None, reporter).profile
    assert profile
    store = by_frequency(unordered.store, Profile(profile).counts(unordered.store), reporter)
    copy_file(profile, store.folder / profile.name)
    return store


def plan_memory(
    name: str, description: Description, setup: Setup, reporter: Reporter
) -> tuple[Fitter, int]:
    """Also returns the least budget that works. It refuses all else that cannot work."""
    model, packing = description.architecture, choose_packing(description, setup)
    accelerator, setup = setup.accelerator, setup.on_cpu
    knobs = setup.requested
    check_options_apply(setup, model, reporter)
    if accelerator:
        check_accelerator_supports(accelerator, packing)
    if setup.profile:
        given_profile(setup.profile)
    backend = registry.backend(setup.backend or fastest_backend(packing, reporter))
    if setup.backend and not lacking(backend, packing):
        verify_backend(backend.name, packing.layouts)
    context = choose_context(model, setup.context, reporter)

    process_bytes, startup_bytes = (size + setup.reserved_bytes for size in _footprint(description))
    memory = MemoryModel(packing, backend, context, process_bytes)
    fitter = Fitter(memory, _choose_budget(name, memory, setup.memory_bytes, reporter), None)
    return fitter, _least_memory(fitter, knobs.fixed, startup_bytes)


def plan_from_headers(
    name: str, setup: Setup, reporter: Reporter, prompt: Prompt | None = None
) -> tuple[Description, Fitter]:
    """Plans from the model's headers, and refuses what cannot work. It downloads no weights."""
    description = registry.reader(name).describe(name)
    fitter, least_bytes = plan_memory(name, description, setup, reporter)
    if least_bytes > fitter.budget_bytes:
        raise fitter.too_small(least_bytes, setup.on_cpu.requested.fixed)
    model, context = description.architecture, fitter.memory.context
    if prompt and not prompt.surely_fits(context) and description.tokenizer and model.transformer:
        tokenizer = Tokenizer(description.tokenizer, description.text, model.transformer.vocab)
        tokenizer.encode_prompt(prompt, context, fitter.budget_bytes - fitter.memory.process_bytes)
    return description, fitter


@dataclass(frozen=True)
class TunedWeights:
    """What a tuned config knows of the model that it was made for."""

    identity: str
    in_place: bool
    read_as: ModelSpec | None = None  # by a release that may have misread it


def _check_same_weights(tuned: TunedWeights, description: Description, weights: Weights) -> None:
    """An identity covers the architecture too, which an earlier release may have misread."""
    if tuned.in_place and lies_in_place(weights):
        identity = weights.fingerprint()
    else:
        identity = weights.identity
    if identity == tuned.identity:
        return
    if tuned.read_as and tuned.read_as != description.architecture:
        with suppress(InputError):
            as_then = replace(description, architecture=tuned.read_as)
            if registry.reader(description.name).weights(as_then).identity == tuned.identity:
                return
    raise InputError(
        f"{description.name} now has other weights than it was tuned with, or other settings; "
        "tune it again"
    )


def _pack(
    name: str, setup: Setup, reporter: Reporter, tuned: TunedWeights | None, prompt: Prompt | None
) -> Prepared:
    # A deployed process never packs.
    from pinfer_tune.store.in_place import ensure_in_place
    from pinfer_tune.store.packer import (
        ensure_store,
        updated_store,
    )

    if not (tuned and local_files(name)):  # a config's model that is here needs no network
        name = registry.resolve(name, reporter)
    reader, was_local = registry.reader(name), bool(local_files(name))
    description, fitter = plan_from_headers(name, setup, reporter, prompt)
    root = catalog.root_of(setup.store_dir)
    weights = weights_to_pack(reader, description, fitter.memory.packing, root, reporter)
    if not was_local and reader.describe(name) != description:  # the weights tell more
        description, fitter = plan_from_headers(name, setup, reporter, prompt)
        weights = weights_to_pack(reader, description, fitter.memory.packing, root, reporter)
    memory, packing = fitter.memory, fitter.memory.packing
    if tuned:
        _check_same_weights(tuned, description, weights)

    def prepared(store: Store) -> Prepared:
        sizes = (memory.context, fitter.budget_bytes, memory.process_bytes)
        return Prepared(description.name, store, memory.backend.name, *sizes)

    if is_packed_store(Path(description.name)):
        return prepared(open_store(Path(description.name)))
    if packing.in_place:
        assert lies_in_place(weights)
        return prepared(self_repairing(ensure_in_place(root, description, weights, packing)))
    if existing := updated_store(root, description, weights, packing, reporter):
        return prepared(existing)
    had_unordered = (root / store_name(weights.identity, packing.quant, packing.record)).exists()
    unordered = replace(packing, order="original")
    store = ensure_store(root, description, weights, unordered, reporter, fitter.budget_bytes)
    if packing.order == "original":
        return prepared(store)
    ordered = _in_frequency_order(prepared(store), reporter)
    if not had_unordered:
        catalog.delete(root, store.folder.name)
    return prepared(ordered)


def pack(
    name: str,
    setup: Setup,
    reporter: Reporter,
    *,
    tuned: TunedWeights | None = None,
    prompt: Prompt | None = None,
) -> Prepared:
    """Refuses what cannot work before any large download, then packs the store if it is missing.

    It works in another process, so that the readers' libraries stay out of this one.
    """
    prepared = call_worker(partial(_pack, name, setup, reporter, tuned, prompt))
    prepared.check_activation()
    note_match(prepared.model, prepared.store.folder)
    return prepared
