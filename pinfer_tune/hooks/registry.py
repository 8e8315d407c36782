"""Finds what plugins offer, through their entry points."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import pluggy

from pinfer_tune.hooks.backend import Accelerator, Backend
from pinfer_tune.hooks.device_host import DeviceHost
from pinfer_tune.hooks.family import Family
from pinfer_tune.hooks.host import Host
from pinfer_tune.hooks.selector import LOSSLESS_SELECTORS, LossySelector
from pinfer_tune.model.checkpoint import Reader
from pinfer_tune.system.errors import InputError, unknown
from pinfer_tune.system.memo import digest, file_digest
from pinfer_tune.system.progress import Reporter

T = TypeVar("T")

GROUP = "pinfer_tune"
# A plugin offers each kind through the hook `pinfer_tune_KIND`, which returns a list.
KINDS = ("backends", "hosts", "families", "selectors", "exporters", "runtimes", "readers")

hookimpl = pluggy.HookimplMarker(GROUP)


@dataclass(frozen=True)
class Plugin:
    name: str
    package: str
    offers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by kind, then by name
    error: str | None = None


def _hook_specs() -> SimpleNamespace:
    """No hook takes an argument."""
    mark = pluggy.HookspecMarker(GROUP)
    return SimpleNamespace(**{f"{GROUP}_{kind}": mark(lambda: None) for kind in KINDS})


def _load(entry: EntryPoint, earlier: Sequence[Plugin]) -> Plugin:
    package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else "unknown"
    # A manager for each plugin, so that one which raises cannot stop the calls to the others.
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(_hook_specs())  # type: ignore[arg-type]

    def offered(kind: str) -> dict[str, Any]:
        hook = getattr(manager.hook, f"{GROUP}_{kind}")
        found = {}
        for item in chain.from_iterable(hook()):
            if item.name in found:
                raise ValueError(f"it has two {kind} named {item.name!r}")
            if kind == "selectors" and item.name in LOSSLESS_SELECTORS:
                raise ValueError(f"the name {item.name!r} is that of a lossless selector")
            found[item.name] = item
        for other in earlier:
            if taken := found.keys() & other.offers.get(kind, {}).keys():
                raise ValueError(f"the name {min(taken)!r} is taken by the plugin {other.name}")
        return found

    try:
        manager.register(entry.load(), entry.name)
        manager.check_pending()
        return Plugin(entry.name, package, {kind: offered(kind) for kind in KINDS})
    except (Exception, SystemExit) as error:
        return Plugin(entry.name, package, error=f"{type(error).__name__}: {error}")


@cache
def plugins() -> list[Plugin]:
    """Every installed plugin, the built-in ones first."""
    entries = entry_points(group=GROUP)
    loaded: list[Plugin] = []
    for entry in sorted(entries, key=lambda e: (not e.module.startswith(f"{GROUP}."), e.name)):
        loaded.append(_load(entry, loaded))
    return loaded


def _offered(kind: str) -> dict[str, Any]:
    return {name: one for p in plugins() for name, one in p.offers.get(kind, {}).items()}


def backends() -> dict[str, Backend]:
    return _offered("backends")


def selectors() -> dict[str, LossySelector]:
    return _offered("selectors")


def families() -> dict[str, Family]:
    return _offered("families")


def accelerators() -> dict[str, Accelerator]:
    return {name: found for name, found in backends().items() if isinstance(found, Accelerator)}


def failures() -> list[str]:
    """A clause for each plugin that is left out."""
    return [f"the plugin {p.name} failed to load ({p.error})" for p in plugins() if p.error]


def _named(kind: str, name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise InputError("; ".join([str(unknown(kind, name, known)), *failures()]))
    return known[name]


def installed(name: str) -> Backend:
    """Without asking whether it can run here, which may load a driver."""
    return _named("backend", name, backends())


def accelerator(name: str) -> Accelerator:
    """As `installed`."""
    return _named("accelerator", name, accelerators())


def backend(name: str) -> Backend:
    if reason := installed(name).unavailable():
        raise InputError(f"the backend {name} is unavailable: {reason}")
    return installed(name)


def host_of(backend: Backend) -> Host:
    hosts: dict[str, Host] = _offered("hosts")
    return _named("host", backend.capabilities.host, hosts)


@cache
def device_host(name: str) -> DeviceHost | None:
    """That of an accelerator, if it can run a whole token."""
    host = _offered("hosts").get(accelerator(name).capabilities.host)
    return host if isinstance(host, DeviceHost) else None


def exporter(name: str) -> Any:
    """Its protocol is in results/exporting.py, beside the tuned config that it takes."""
    return _named("exporter", name, _offered("exporters"))


def runtime(name: str) -> Any:
    """Its protocol is in targets/external/, beside the search that drives it."""
    return _named("runtime", name, _offered("runtimes"))


def code_digest(name: str) -> str:
    """Of a backend's own files, since a checkout changes while its version stays."""
    files = list[Path]()
    for kind in type(installed(name)).__mro__:
        if kind.__module__.partition(".")[0] not in sys.stdlib_module_names:
            path = Path(inspect.getfile(kind))
            alone = path.parent.name == "backends" or not (path.parent / "__init__.py").exists()
            folders = path.parent, path.parent / "kernels"
            files += [path] if alone else sorted(f for one in folders for f in one.glob("*.*"))
    package = next(p.package for p in plugins() if name in p.offers.get("backends", {}))
    return digest(package, [file_digest(file) for file in files if file.is_file()])


def _readers() -> Iterator[Reader]:
    """Those of other packages are asked before the built-in ones."""
    for plugin in reversed(plugins()):
        yield from plugin.offers.get("readers", {}).values()


def resolve(model: str, reporter: Reporter) -> str:
    """From a name as the user typed it to one that `reader` takes. It may use the network."""
    for candidate in _readers():
        if not hasattr(candidate, "resolve"):
            if candidate.accepts(model):
                break
        elif resolved := candidate.resolve(model, reporter):
            return str(resolved)
    return model


def collection(model: str) -> list[str]:
    """The resolved names of a folder's or a repository's models. Empty if it is just one model."""
    found = (one.collection(model) for one in _readers() if hasattr(one, "collection"))
    return next(filter(None, found), [])


def reader(model: str) -> Reader:
    """The reader for a model, whose name is resolved."""
    for candidate in _readers():
        if candidate.accepts(model):
            return candidate
    raise InputError(
        f"{model} is a file; give a Hugging Face name, a folder with config.json, or a GGUF"
    )
