"""Keeps the user's text out of the tuned folder, which people copy and commit.

A profile has its held-out tokens, and a trace whose routes would identify each of them. So the
folder gets a profile with those two from the built-in text. Its counts stay the user's: they are
sums over the whole text, and they choose the hot set.
"""

from functools import partial
from pathlib import Path

from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.prepare import Prepared, private_folder, profiling_spec
from pinfer_tune.deploy.profiler import evaluates_on, reevaluate
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system.archive import is_sound
from pinfer_tune.system.memo import file_digest
from pinfer_tune.system.progress import Reporter


def profile_to_share(prepared: Prepared, setup: Setup, reporter: Reporter) -> Path | None:
    """None where the prepared profile holds no text of the user's, and can be shared itself."""
    profile, store, texts = prepared.profile, prepared.store, builtin_texts()
    assert profile
    if not (store.architecture.transformer and (setup.text or setup.profile)):
        return None
    if call_worker(partial(evaluates_on, profile, store, texts)):
        return None
    path = private_folder(store) / f"shared-{file_digest(profile)[:16]}.npz"
    if not is_sound(path):
        call_worker(partial(reevaluate, profiling_spec(prepared), texts, path, reporter))
    return path
