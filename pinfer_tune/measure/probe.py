"""What must be measured before a memory plan can be made: the backend, and the bare process."""

import importlib
import sys
import time
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from pinfer_tune import native, registry, worker
from pinfer_tune.cores import usable_cores
from pinfer_tune.engine.compute import Backend, Task
from pinfer_tune.engine.support import lacking
from pinfer_tune.errors import InputError
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.process import peak_rss_bytes, rss_bytes
from pinfer_tune.memo import file_digest, remembered
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.packing import Packing
from pinfer_tune.model.records import Layout
from pinfer_tune.model.tokenizer import Tokenizer, render_chat
from pinfer_tune.units import MIB, round_up

_RACE_NEURONS, _RACE_CALLS = 256, 5


def _seconds_per_call(backend: Backend, layout: Layout) -> float:
    layout = replace(layout, experts=1, expert_neurons=_RACE_NEURONS)
    compute = backend.open(layout, 1, usable_cores())
    records = native.allocate(np.uint8, layout.layer_bytes)
    records[:] = 0x20  # a small positive number, read as any of the types
    clusters = np.array([[compute.pin(records), 0, 0, layout.neurons]])
    inputs = np.ones((1, layout.hidden), np.float32)
    task = Task(inputs, np.ones((1, 1), np.float32), np.zeros(inputs.shape), records[:0])
    times = []
    for _ in range(_RACE_CALLS):
        started = time.perf_counter()
        compute.submit(task, clusters)
        compute.wait()
        times.append(time.perf_counter() - started)
    return min(times)


def fastest_backend(packing: Packing) -> str:
    """Races the backends that could run this store whole."""
    layout = packing.layout
    able = {
        name: backend
        for name, backend in registry.backends().items()
        if not lacking(backend, packing)
        and backend.capabilities.masks
        and not backend.capabilities.pinned_only
        and not backend.unavailable()
    }
    if not able:
        raise InputError("no backend can run this model; `pinfer-tune plugins` shows why")
    return remembered(
        ("fastest backend", list(able), asdict(layout), asdict(this_device())),
        lambda: min(able, key=lambda name: _seconds_per_call(able[name], layout)),
    )


def load_as_deployed(tokenizer: Path | None) -> Tokenizer | None:
    """Loads all that `generate` holds beside the engine. The caller keeps the result alive."""
    importlib.import_module("pinfer_tune.cli.main")
    importlib.import_module("psutil")
    registry.plugins()
    if not tokenizer:
        return None
    loaded = Tokenizer(tokenizer, TextConfig(chat_template="{{ messages }}"), sys.maxsize)
    loaded.streamer(loaded.encode(render_chat(loaded.config, "Hello")))(0)
    return loaded


def _footprint(tokenizer: Path | None) -> str:
    held = load_as_deployed(tokenizer)
    sizes = [round_up(size + MIB // 2, MIB) for size in (rss_bytes(), peak_rss_bytes())]
    del held
    return " ".join(map(str, sizes))


def process_footprint(tokenizer: Path | None) -> tuple[int, int]:
    """The bytes that a process holds before its engine opens, and its peak until then.

    It is measured once for each installation, so that the same budget gives the same plan.
    """
    libraries = [version(name) for name in ("numpy", "pydantic", "tokenizers")]
    packages = [plugin.package for plugin in registry.plugins()]
    key = (
        "footprint",
        sys.executable,
        sys.version,
        libraries,
        packages,
        tokenizer and file_digest(tokenizer),
    )
    held, peak = remembered(key, lambda: worker.call(partial(_footprint, tokenizer))).split()
    return int(held), int(peak)
