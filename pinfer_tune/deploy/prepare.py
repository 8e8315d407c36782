"""The one-off work before an engine can run: checking the budget, packing and profiling."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pinfer_tune.cost.typical import dense_trace, typical
from pinfer_tune.deploy.activation import check_activation
from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.options import BUILTIN_WORKLOADS, DEFAULT_CONTEXT, Setup
from pinfer_tune.deploy.profiler import (
    counts_routes,
    evaluates_on,
    make_profile,
    reevaluate,
    retrace,
    save_held_out,
)
from pinfer_tune.deploy.source import has_weights, local_files, note_match
from pinfer_tune.deploy.store_choice import choose_packing
from pinfer_tune.deploy.texts import Texts, builtin_texts
from pinfer_tune.engine.accelerator.placement import Offload
from pinfer_tune.engine.assembly import EngineSpec
from pinfer_tune.engine.knobs import MAX_CHUNK_SIZE, Params
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.engine.profile import SCHEMA_VERSION, TRACE_TOKENS, Profile, halves
from pinfer_tune.engine.support import check_support, lacking, lossy_selector
from pinfer_tune.engine.trace import Trace
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.selector import stage_shapes
from pinfer_tune.measure.backends import TRUSTED, fastest_backend, verify_backend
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
from pinfer_tune.store.store import Store, is_packed_store, is_writable, store_name
from pinfer_tune.system.archive import is_sound
from pinfer_tune.system.atomic import copy_file
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import cache_folder, digest, file_digest, remember, remembered
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, format_size, round_up

BUILTIN = "builtin"
_DEFAULT_MEMORY_SHARE, _WAVERING = 0.8, 0.05
_BUILTIN_RESIDENT_SHARE = 0.2  # of its records, so that the built-in workload always streams
_SEARCH_S = 300
# For each token of a tokenizer that is not at hand: once it is loaded, and while it loads. Both are
# a little above what Llama 3's takes, which has more than two merges for each token.
_TOKEN_BYTES, _LOADING_TOKEN_BYTES = 448, 1536


def search_time_s(model: str, asked_s: float | None) -> float:
    return BUILTIN_WORKLOADS.get(model, _SEARCH_S) if asked_s is None else asked_s


def time_is_fixed(model: str, asked_s: float | None) -> bool:
    return asked_s is not None or model in BUILTIN_WORKLOADS


def speed_label(model: ModelSpec, params: Params, offloads: Mapping[str, Offload]) -> str | None:
    """What a reader must know about a speed, such as that it is synthetic or emulated."""
    offload = offloads.get(params.accelerator)
    if offload and offload.processor.kind == "cpu":
        return ", ".join(filter(None, [model.label, f"{params.accelerator} emulated on the CPU"]))
    return model.label or None


@dataclass(frozen=True)
class Prepared:
    """A packed model, with the backend, the context and the budget that it runs with."""

    model: str
    store: Store
    backend: str  # the CPU's
    context: int
    memory_bytes: int
    process_bytes: int
    profile: Path | None = None
    calibration: Path | None = None
    trace: Path | None = None  # a predictor's, in place of the profile's
    offloads: Mapping[str, Offload] = field(default_factory=dict)

    def fitter(self) -> Fitter:
        backend = registry.backend(self.backend)
        memory = MemoryModel(
            self.store.packing, backend, self.context, self.process_bytes, self.offloads
        )
        counts = Profile(self.profile).counts(self.store) if self.profile else None
        return Fitter(memory, self.memory_bytes, counts)

    def spec(self, params: Params) -> EngineSpec:
        check_support(registry.backend(self.backend), self.store.packing, params)
        return EngineSpec(
            self.store.folder, self.profile, self.backend, self.context, params, self.calibration
        )

    def label(self, params: Params) -> str | None:
        return speed_label(self.store.architecture, params, self.offloads)

    def trace_for(self, selector: str) -> Trace:
        """What a threshold or routing slack skips is in no trace: it is modelled as computed."""
        if self.trace:
            return Profile(self.trace).trace(self.store)
        if not (self.store.architecture.main_ffn.top_k or selector == "gate_first"):
            return dense_trace(self.store.packing)
        if self.profile and Profile(self.profile).has_counts():
            return Profile(self.profile).trace(self.store)
        return typical(self.store.packing)[1]

    def evaluation(self) -> tuple[list[int], list[int]]:
        assert self.profile
        return halves(Profile(self.profile).evaluation())

    def reference(self, params: Params) -> EngineSpec:
        """The same model at the same precision, with nothing skipped, on a backend of our own."""
        kept = params.model_dump(include={"threads", "chunk_size", "io_depth"})
        ours = self if self.backend in TRUSTED else replace(self, backend=TRUSTED[0])
        return ours.spec(
            ours.fitter().nearest(kept | {"selector": self.store.architecture.selectors[0]})
        )

    def check_activation(self) -> None:
        def reference(context: int) -> EngineSpec:
            short = replace(self, context=context, profile=None, offloads={})
            return short.reference(short.fitter().nearest({}))

        check_activation(self.model, self.store, self.context, reference)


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
    fresh = int(_DEFAULT_MEMORY_SHARE * available_memory()) // MIB * MIB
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
    whole = Fitter(memory, 0, None).candidates({"selector": memory.model.selectors[-1]})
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
        _given_profile(setup.profile)
    backend = registry.backend(setup.backend or fastest_backend(packing, reporter))
    if setup.backend and not lacking(backend, packing):
        verify_backend(backend.name, packing.layouts)
    context = choose_context(model, setup.context, reporter)

    process_bytes, startup_bytes = _footprint(description)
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
        raise fitter.too_small(least_bytes)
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


def profiling_spec(prepared: Prepared) -> EngineSpec:
    """Inside the budget if it can be, with the profiler's own arrays counted.

    A chunk reads each expert once for all of its tokens, so it is as large as will fit.
    """
    model, layout = prepared.store.architecture, prepared.store.layout
    fitter, by_routes = prepared.fitter(), counts_routes(prepared.store)
    for chunk in (MAX_CHUNK_SIZE, Params.model_fields["chunk_size"].default):
        rows = len(model.layers) + (0 if by_routes else chunk)  # of counts, and of activations
        smaller = fitter.within(fitter.budget_bytes - 16 * MIB - 4 * layout.neurons * rows)
        params = smaller.nearest(
            {"selector": model.selectors[-1], "prefetch_depth": 0, "chunk_size": chunk}
        )
        if smaller.fits(params):
            break
    return prepared.spec(params)


def _given_profile(folder: Path) -> Path:
    found = [folder] if folder.is_file() else sorted(folder.glob("profile-*.npz"))
    if len(found) != 1:
        raise InputError(
            f"--profile needs a folder with one profile-*.npz, and {folder} has {len(found)}"
        )
    return found[0]


def _private_folder(store: Store) -> Path:
    """For files that could reveal the user's text. A store may be shared, and this is not."""
    root = cache_folder() / "private"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (root / store.folder.name).mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write in {root}: {error.strerror}") from error
    return root / store.folder.name


def _in_own_name(prepared: Prepared, profile: Path) -> Path:
    """A GGUF's weights have one name in place and another when packed, and a profile suits both."""
    own, named = prepared.store.manifest.weights, Profile(profile).weights()
    if named == own or not has_weights(prepared.model, named):
        return profile
    path = _private_folder(prepared.store) / f"given-{file_digest(profile)[:16]}.npz"
    if not is_sound(path):
        Profile(profile).copy_with_text_of(Profile(profile), path, weights=own)
    return path


def _profile_path(store: Store, texts: Texts, stem: str) -> Path:
    manifest = store.manifest
    any_order = store_name(manifest.weights, manifest.quant, manifest.record)
    name = digest(SCHEMA_VERSION, TRACE_TOKENS, any_order, texts.calibration, texts.evaluation)
    shared = store.folder / f"{stem}-{name}.npz"
    if texts == builtin_texts() and (shared.exists() or is_writable(store.folder)):
        return shared
    return _private_folder(store) / shared.name


def with_profile(
    prepared: Prepared, texts: Texts, given: Path | None, reporter: Reporter
) -> Prepared:
    """Takes the given profile, or the store's own for these texts, which is made if need be."""
    if given:
        if Profile(path := _given_profile(given)).has_counts():
            return replace(prepared, profile=_in_own_name(prepared, path))
        reporter.note(f"{given} was tuned without profiling, so it has no counts to reuse.")
    path = _profile_path(prepared.store, texts, "profile")
    if not is_sound(path):
        call_worker(partial(make_profile, profiling_spec(prepared), texts, path, reporter))
    return replace(prepared, profile=path)


def with_held_out_text(prepared: Prepared, texts: Texts, given: Path | None = None) -> Prepared:
    """Gives it the tokens that measurements decode, in a profile without counts."""
    if given:
        return replace(prepared, profile=_in_own_name(prepared, _given_profile(given)))
    path = _profile_path(prepared.store, texts, "held-out")
    if not is_sound(path):
        call_worker(partial(save_held_out, profiling_spec(prepared), texts, path))
    return replace(prepared, profile=path)


def with_trace(prepared: Prepared, params: Params) -> Prepared:
    """A predictor asks for other neurons than the profile's selector, so it has its own trace."""
    selector = lossy_selector(params.selector)
    if not (selector and stage_shapes(selector, prepared.store.layout) and prepared.calibration):
        return prepared
    sparsity = params.by_layer("sparsity", len(prepared.store.architecture.layers))
    name = digest(SCHEMA_VERSION, prepared.calibration.name, sparsity, prepared.evaluation())
    public = prepared.profile and prepared.profile.parent == prepared.store.folder
    path = (
        prepared.store.folder if public else _private_folder(prepared.store)
    ) / f"trace-{name}.npz"
    if not is_sound(path):
        call_worker(partial(retrace, prepared.spec(params), path))
    return replace(prepared, trace=path)


def profile_to_share(prepared: Prepared, setup: Setup, reporter: Reporter) -> Path | None:
    """A profile for the tuned folder, which people copy and commit. None if the usual one will do.

    A profile's held-out tokens and its trace would give the user's text away, so this one has those
    of the built-in text. Its counts stay the user's: they are sums, and they choose the hot set.
    """
    profile, store, texts = prepared.profile, prepared.store, builtin_texts()
    assert profile
    if not (store.architecture.transformer and (setup.text or setup.profile)):
        return None
    if call_worker(partial(evaluates_on, profile, store, texts)):
        return None
    if not Profile(profile).has_counts():
        return with_held_out_text(prepared, texts).profile
    path = _private_folder(store) / f"shared-{file_digest(profile)[:16]}.npz"
    if not is_sound(path):
        call_worker(partial(reevaluate, profiling_spec(prepared), texts, path, reporter))
    return path
