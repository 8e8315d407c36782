"""Which backends run here, whether they are right, and which of the CPU's is fastest.

Drivers and other packages' backends run in workers, so that no fault of theirs ends the caller.
"""

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np

from pinfer_tune.engine.accelerator.lane import Lane, blaming
from pinfer_tune.engine.support import lacking, token_obstacle
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import Accelerator, Processor, Task
from pinfer_tune.measure.checking import spot_check
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.probe import load_as_deployed
from pinfer_tune.measure.rehearsal import (
    REHEARSED_TOKENS,
    distinct_layers,
    rehearsal_params,
    rehearse,
)
from pinfer_tune.model.records import Layout
from pinfer_tune.store.layout import Packing
from pinfer_tune.system import native, worker
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.errors import InputError, RunError, WrongAnswerError
from pinfer_tune.system.memo import remembered
from pinfer_tune.system.process import peak_rss_bytes, rss_bytes
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, round_up

TRUSTED = ("native", "reference")  # the test suite vouches for these on any device

_RACE_NEURONS, _RACE_CALLS = 256, 5
_SURVEY_TIMEOUT_S, _CHECK_TIMEOUT_S = 60, 300
_DRIVER_MARGIN = 1.1  # a compiler's peak differs a little from one kernel to the next


@dataclass(frozen=True)
class BackendStatus:
    name: str
    unavailable: str | None = None
    runs_on: str | None = None
    processor: Processor | None = None  # an accelerator's
    faulty: bool = False  # it is unavailable since it raised an error, crashed or hung

    @property
    def emulated(self) -> bool:
        return self.processor is not None and self.processor.kind == "cpu"


def _status_of(name: str) -> BackendStatus:
    backend = registry.installed(name)
    try:
        if reason := backend.unavailable():
            return BackendStatus(name, reason)
        processor = backend.processor() if isinstance(backend, Accelerator) else None
        return BackendStatus(name, None, backend.describe(), processor)
    except Exception as error:
        return BackendStatus(name, f"{type(error).__name__}: {error}", faulty=True)


def _statuses_of(names: Sequence[str]) -> list[BackendStatus]:
    return [_status_of(name) for name in names]


def backend_statuses(names: Sequence[str]) -> list[BackendStatus]:
    try:
        return worker.call(partial(_statuses_of, names), _SURVEY_TIMEOUT_S) if names else []
    except RunError as error:
        if len(names) == 1:
            return [BackendStatus(names[0], f"on loading it, {error}", faulty=True)]
        return [backend_statuses([name])[0] for name in names]


def _memo_key(
    name: str, layouts: Sequence[Layout], processor: Processor | None
) -> tuple[object, ...]:
    shapes = sorted(map(repr, set(layouts)))
    device = asdict(this_device()), processor and asdict(processor)
    return name, registry.code_digest(name), sys.executable, shapes, device


def _check(name: str, layouts: Sequence[Layout]) -> str:
    backend = registry.backend(name)
    counts = backend.capabilities.work_group_sizes or (0,)
    for layout in set(layouts):
        for threads in counts if isinstance(backend, Accelerator) else (usable_cores(),):
            with blaming(name):
                wrong = spot_check(backend, layout, threads)
            if wrong:
                raise WrongAnswerError(f"the backend {name} gives wrong numbers: {wrong}")
    return "passed"


def _in_worker(name: str, job: "partial[str]") -> str:
    try:
        return worker.call(job, _CHECK_TIMEOUT_S)
    except RunError as error:
        if str(error).startswith("the backend "):
            raise
        raise type(error)(f"the backend {name} failed ({error})") from error


def verify_backend(
    name: str, layouts: Sequence[Layout], processor: Processor | None = None
) -> None:
    """Raises RunError unless the backend computes these layouts correctly. A pass is cached."""
    if name not in TRUSTED:
        job = partial(_check, name, layouts)
        remembered(("vetted", _memo_key(name, layouts, processor)), partial(_in_worker, name, job))


def _seconds_per_call(name: str, layout: Layout, neurons: int, tokens: int, threads: int) -> float:
    layout = replace(layout, experts=1, expert_neurons=neurons)
    compute = registry.backend(name).open(layout, tokens, threads)
    records = native.allocate(np.uint8, layout.layer_bytes)
    records[:] = 0x20  # a small positive number, read as any of the types
    clusters = np.array([[compute.pin(records), 0, 0, layout.neurons]])
    inputs = np.ones((tokens, layout.hidden), np.float32)
    task = Task(inputs, np.ones((tokens, 1), np.float32), np.zeros(inputs.shape), records[:0])
    times = []
    for call in range(_RACE_CALLS):
        task.tokens, started = tokens if call % 2 else 1, time.perf_counter()
        compute.submit(task, clusters)
        compute.wait()
        times.append(time.perf_counter() - started)
    return min(times)


def _driver_bytes(name: str, layouts: Sequence[Layout], layers: Packing | None, empty: str) -> str:
    # Compiling takes the most.
    os.environ.update(XDG_CACHE_HOME=empty, POCL_CACHE_DIR=empty, CUDA_CACHE_DISABLE="1")
    load_as_deployed(None)
    before, lane = rss_bytes(), Lane(name)
    for layout in set(layouts):
        lane.call(
            partial(_seconds_per_call, name, layout, layout.record_neurons, REHEARSED_TOKENS, 0)
        )
    if layers:
        weights_bytes = lane.call(partial(rehearse, name, layers))
        before += weights_bytes * registry.accelerator(name).processor().shares_memory
    return str(round_up(int(_DRIVER_MARGIN * (peak_rss_bytes() - before)), MIB))


def driver_bytes(name: str, packing: Packing, processor: Processor) -> int:
    """What an accelerator's libraries add to a process."""
    on_cpu, params = registry.installed("native"), rehearsal_params(name, packing)
    layers = None if token_obstacle(on_cpu, packing, params) else distinct_layers(packing)

    def measure() -> str:
        with TemporaryDirectory() as empty:
            return _in_worker(name, partial(_driver_bytes, name, packing.layouts, layers, empty))

    key = _memo_key(name, packing.layouts, processor), layers and repr(layers)
    return int(remembered(("driver", *key), measure))


def _ask_host(name: str, method: str) -> str:
    with blaming(name):
        return json.dumps(getattr(registry.device_host(name), method)())


def free_device_bytes(name: str) -> int | None:
    """As DeviceHost.free_bytes."""
    free: int | None = json.loads(_in_worker(name, partial(_ask_host, name, "free_bytes")))
    return free


def copy_byte_s(name: str, processor: Processor) -> float:
    """As DeviceHost.copy_byte_s."""
    measure = partial(_in_worker, name, partial(_ask_host, name, "copy_byte_s"))
    return float(remembered(("copy", _memo_key(name, (), processor)), measure))


def fastest_backend(packing: Packing, reporter: Reporter) -> str:
    """Times the CPU backends that can run this whole store correctly, and names the fastest."""
    capable = [
        name
        for name, backend in registry.backends().items()
        if not isinstance(backend, Accelerator)
        and not lacking(backend, packing)
        and backend.capabilities.masks
        and not backend.capabilities.pinned_only
    ]
    verified = [name for name in capable if name in TRUSTED]
    for found in backend_statuses([name for name in capable if name not in TRUSTED]):
        try:
            if found.faulty:
                raise RunError(found.unavailable)
            if not found.unavailable:
                verify_backend(found.name, packing.layouts)
                verified.append(found.name)
        except RunError as error:
            reporter.note(f"Going on without {found.name}: {error}.")
    if not verified:
        raise InputError("no backend can run this model; `pinfer-tune plugins` shows why")

    def seconds(name: str) -> float:
        job = partial(_seconds_per_call, name, packing.layout, _RACE_NEURONS, 1, usable_cores())
        try:
            return job() if name in TRUSTED else worker.call(job, _CHECK_TIMEOUT_S)
        except RunError as error:
            reporter.note(f"Going on without {name}: {error}.")
            return np.inf

    return remembered(
        ("fastest backend", verified, asdict(packing.layout), asdict(this_device())),
        lambda: min(verified, key=seconds),
    )
