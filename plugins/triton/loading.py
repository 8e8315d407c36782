"""Opens the tuned config in Triton's stub, the process that embeds Python for one model."""

import os
from collections.abc import Mapping
from pathlib import Path

from pinfer_tune.api import Model, Setup, load
from pinfer_tune.hooks import registry
from pinfer_tune.measure.probe import process_footprint
from pinfer_tune.plugin import InputError
from pinfer_tune.results.tuned import Tuned, read_tuned
from pinfer_tune.system.errors import unknown
from pinfer_tune.system.files import user_path
from pinfer_tune.system.process import rss_bytes
from pinfer_tune.system.units import MIB, parse_size, round_up

_SETTINGS = ("memory", "context", "store_dir")
_RESPONDING_BYTES = 2 * MIB  # the stub's code and shared memory that only a request touches


def _stub_bytes() -> int:
    """What this process holds beyond the plain Python that a memory plan allows for."""
    registry.plugins()
    plain_bytes, _ = process_footprint(None)
    return round_up(max(rss_bytes() + _RESPONDING_BYTES - plain_bytes, 0), MIB)


def stub_setup(settings: Mapping[str, str]) -> Setup:
    """From the parameters of config.pbtxt. Those in capitals are the Python backend's own."""
    for name in settings:
        if name not in _SETTINGS and not name.isupper():
            raise unknown("parameter in config.pbtxt", name, _SETTINGS)
    memory, context, store_dir = (settings.get(name) for name in _SETTINGS)
    if context and not context.isdecimal():
        raise InputError(f"the context in config.pbtxt must be a whole number, not {context!r}")
    return Setup(
        memory_bytes=parse_size(memory) if memory else None,
        context=int(context) if context else None,
        store_dir=user_path(store_dir) if store_dir else None,
        reserved_bytes=_stub_bytes(),
    )


def _check_paths(tuned: Tuned, setup: Setup) -> None:
    """Some stubs ignore the locale. A path beyond ASCII would then pass for a missing one."""
    for path in (tuned.model, setup.store_dir or tuned.store.folder):
        try:
            os.fsencode(path)
        except UnicodeEncodeError as error:
            raise InputError(
                f"this Triton's Python reads paths as {error.encoding}, so it cannot open "
                f"{str(path)!a}; export a bundle into the repository, or move the weights"
            ) from error


def ready_model(tuned: Path, setup: Setup) -> Model:
    """It has made a token, so a model that cannot run fails before Triton calls it ready."""
    if isinstance(config := read_tuned(tuned), Tuned):  # `load` refuses any other
        _check_paths(config, setup)
    model = load(tuned, setup)
    list(model.generate("a", max_tokens=1))
    return model
