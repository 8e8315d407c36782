"""Finds or makes a model's profile, and keeps those that hold the user's text private."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.deploy.profiler import (
    PROFILING_CHUNK,
    counts_routes,
    evaluates_on,
    make_profile,
    reevaluate,
    retrace,
    save_held_out,
)
from pinfer_tune.deploy.source import has_weights
from pinfer_tune.deploy.texts import Texts, builtin_texts
from pinfer_tune.engine.assembly import EngineSpec
from pinfer_tune.engine.knobs import USUAL_CHUNK_SIZE, Params
from pinfer_tune.engine.profile import SCHEMA_VERSION, TRACE_TOKENS, Profile
from pinfer_tune.engine.support import lossy_selector
from pinfer_tune.hooks.selector import stage_shapes
from pinfer_tune.store.repair import call_worker
from pinfer_tune.store.store import Store, is_writable, store_name
from pinfer_tune.system.archive import is_sound
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import cache_folder, digest, file_digest
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB


def profiling_spec(prepared: Prepared) -> EngineSpec:
    """Inside the budget if it can be, with the profiler's own arrays counted.

    A chunk reads each expert once for all of its tokens, so it is as large as will fit.
    """
    model, layout = prepared.store.architecture, prepared.store.layout
    fitter, by_routes = prepared.fitter(), counts_routes(prepared.store)
    if not fitter.fits(fitter.nearest({})):  # only a q8_0 KV cache fits, and this one is f16
        prepared = replace(prepared, context=math.ceil(prepared.context / 2))
        fitter = prepared.fitter()
    for chunk in (PROFILING_CHUNK, USUAL_CHUNK_SIZE):
        rows = len(model.layers) + (0 if by_routes else chunk)  # of counts, and of activations
        smaller = fitter.within(fitter.budget_bytes - 16 * MIB - 4 * layout.neurons * rows)
        params = smaller.nearest(
            {"selector": model.selectors[-1], "prefetch_depth": 0, "chunk_size": chunk}
        )
        if smaller.fits(params):
            break
    return prepared.spec(params)


def given_profile(folder: Path) -> Path:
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
        if Profile(path := given_profile(given)).has_counts():
            return replace(prepared, profile=_in_own_name(prepared, path))
        reporter.note(f"{given} was tuned without profiling, so it has no counts to reuse.")
    path = _profile_path(prepared.store, texts, "profile")
    if not is_sound(path):
        call_worker(partial(make_profile, profiling_spec(prepared), texts, path, reporter))
    return replace(prepared, profile=path)


def with_held_out_text(prepared: Prepared, texts: Texts, given: Path | None = None) -> Prepared:
    """Gives it the tokens that measurements decode, in a profile without counts."""
    if given:
        return replace(prepared, profile=_in_own_name(prepared, given_profile(given)))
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
