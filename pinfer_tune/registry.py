"""Finds backends, selectors and model readers through the `pinfer_tune` entry-point group."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from pinfer_tune.engine.compute import Backend
from pinfer_tune.engine.lossy import LossySelector
from pinfer_tune.errors import InputError, unknown
from pinfer_tune.model.checkpoint import Reader

GROUP = "pinfer_tune"
KINDS = ("backends", "selectors", "readers")

hookimpl = pluggy.HookimplMarker(GROUP)
_hookspec = pluggy.HookspecMarker(GROUP)


class _Hooks:
    @_hookspec
    def pinfer_tune_backends(self) -> Sequence[Backend]:
        """The backends that this plugin offers."""
        return ()

    @_hookspec
    def pinfer_tune_selectors(self) -> Sequence[LossySelector]:
        """The lossy selectors that this plugin offers."""
        return ()

    @_hookspec
    def pinfer_tune_readers(self) -> Sequence[Reader]:
        """The model readers that this plugin offers."""
        return ()


@dataclass(frozen=True)
class Plugin:
    name: str
    package: str
    backends: dict[str, Backend] = field(default_factory=dict)
    selectors: dict[str, LossySelector] = field(default_factory=dict)
    readers: dict[str, Reader] = field(default_factory=dict)
    error: str | None = None


def _load(entry: EntryPoint, earlier: Sequence[Plugin]) -> Plugin:
    package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else "unknown"
    # A manager for each plugin, so that one which raises cannot stop the calls to the others.
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(_Hooks)

    def offered(kind: str) -> dict[str, Any]:
        hook = getattr(manager.hook, f"{GROUP}_{kind}")
        found = {item.name: item for items in hook() for item in items}
        for other in earlier:
            if taken := found.keys() & getattr(other, kind).keys():
                raise ValueError(f"the name {min(taken)!r} is taken by the plugin {other.name}")
        return found

    try:
        manager.register(entry.load(), entry.name)
        manager.check_pending()
        return Plugin(
            entry.name, package, offered("backends"), offered("selectors"), offered("readers")
        )
    except Exception as error:
        return Plugin(entry.name, package, error=f"{type(error).__name__}: {error}")


@cache
def plugins() -> list[Plugin]:
    """Every installed plugin, the built-in ones first."""
    entries = entry_points(group=GROUP)
    loaded: list[Plugin] = []
    for entry in sorted(entries, key=lambda e: (not e.module.startswith(f"{GROUP}."), e.name)):
        loaded.append(_load(entry, loaded))
    return loaded


def backends() -> dict[str, Backend]:
    return {name: found for plugin in plugins() for name, found in plugin.backends.items()}


def selectors() -> dict[str, LossySelector]:
    return {name: found for plugin in plugins() for name, found in plugin.selectors.items()}


def backend(name: str) -> Backend:
    if name not in backends():
        raise unknown("backend", name, backends())
    if reason := backends()[name].unavailable():
        raise InputError(f"the backend {name} is unavailable: {reason}")
    return backends()[name]


def reader(model: str) -> Reader:
    """The reader for a model. Those of other packages are asked before the built-in ones."""
    for plugin in reversed(plugins()):
        for candidate in plugin.readers.values():
            if candidate.accepts(model):
                return candidate
    raise InputError(
        f"{model} is a file; give a Hugging Face name, a folder with config.json, or a GGUF"
    )
