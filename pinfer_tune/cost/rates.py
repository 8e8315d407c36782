"""What compute and reads cost on this device. A few seconds of probes, remembered for a while."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import cycle, product
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from pinfer_tune.cost.attention_rates import AttentionRates, measure_attention
from pinfer_tune.engine.accelerator.lane import blaming
from pinfer_tune.engine.accelerator.placement import Offload
from pinfer_tune.engine.clusters import Ints
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import Backend, Task
from pinfer_tune.measure.bandwidth import READ_SIZES, scratch_file, storage_bytes_per_s
from pinfer_tune.measure.device import disk_of, nearest_existing_folder, this_device
from pinfer_tune.measure.paired import rounds
from pinfer_tune.model.blocks import PANEL, interleave, panel_bytes
from pinfer_tune.model.records import Layout
from pinfer_tune.model.weight_types import K_BLOCK, WEIGHT_TYPES, Bytes, Quant
from pinfer_tune.store.direct import DirectReader
from pinfer_tune.system import native, pauses, worker
from pinfer_tune.system.memo import remembered, without_saving
from pinfer_tune.system.turns import turn_if_free
from pinfer_tune.system.units import GIB, KIB, MIB

T = TypeVar("T")
Doubles = NDArray[np.float64]

DEPTHS = (1, 4, 32)

_WEIGHTS_BYTES = 96 * MIB  # to rotate through: more than a processor's cache
_DEVICE_WEIGHTS_BYTES = 256 * MIB  # at most, as an accelerator holds them
_CALL_BYTES, _CHUNK, _KEPT_ONE_IN = 4 * MIB, 16, 8
_DEVICE_CALL_BYTES = 64 * MIB  # at most; in a small call, a GPU's launches hide its speed
_PASS_S, _COMPUTE_ROUNDS, _STORAGE_ROUNDS = 0.02, 5, 2
_USUAL_HIDDEN, _PROMPT_CHUNK = 2048, 64  # for the kernel of each weight type
_TYPES_S, _LEAST_TYPE_ROUNDS = 1.0, 3  # for all of those together
_CALL_S = 10e-6  # with its share of Python's loop over the layers
_INTERLEAVED_BYTES = 16 * MIB
# How long a rate is remembered. A search must resume with the same, and a plan that was made on a
# busy machine should soon be right again.
_DAY, _HOUR = "%Y-%m-%d", "%Y-%m-%d %H"
_CONTENDING_READS, _CONTENDING_DEPTH, _CONTENDING_S = (16 * KIB, 1 * MIB), 8, 0.12


@dataclass(frozen=True)
class Compute:
    """A call takes call_s + operation_s x multiply-adds + byte_s x bytes of weights."""

    call_s: float
    operation_s: float
    byte_s: float
    scattered_byte_s: float  # where a mask keeps single neurons

    def neuron_s(self, layout: Layout, uses: float = 1, *, scattered: bool = False) -> float:
        """For a neuron that so many tokens use."""
        size = layout.record_bytes / layout.record_neurons
        byte_s = self.scattered_byte_s if scattered else self.byte_s
        return size * byte_s + uses * operations(layout, 1) * self.operation_s

    def no_faster_than(self, byte_s: float, quant: Quant) -> "Compute":
        """For one token, whose operations take some of that time too."""
        computing_s = self.operation_s * weights_per_byte(quant)
        return replace(self, byte_s=max(self.byte_s, byte_s - computing_s))


def weights_per_byte(quant: Quant) -> float:
    return WEIGHT_TYPES[quant].block_cols / WEIGHT_TYPES[quant].block_bytes


@dataclass(frozen=True)
class Drag:
    """The time that compute loses to each read beside it, and to each of its bytes."""

    read_s: float
    byte_s: float


@dataclass(frozen=True)
class Storage:
    bytes_per_s: list[list[float]]  # [READ_SIZES, depths]
    drag: Drag
    depths: tuple[int, ...] = DEPTHS

    @property
    def top_bytes_per_s(self) -> float:
        return max(map(max, self.bytes_per_s))

    def faster(self, factor: float) -> "Storage":
        return replace(self, bytes_per_s=(factor * np.array(self.bytes_per_s)).tolist())

    def seconds(self, reads: Ints, size_bytes: Ints, io_depth: Doubles | int) -> Doubles:
        """For bursts of so many reads, and bytes in all. Between probes, it interpolates logs."""
        if not reads.any():
            return np.zeros(reads.shape)
        count = np.maximum(reads, 1)
        size = np.log(np.maximum(size_bytes / count, 1))
        at_depths = [
            np.interp(size, np.log(READ_SIZES), column) for column in np.log(self.bytes_per_s).T
        ]
        place = np.interp(
            np.log(np.minimum(count, io_depth)), np.log(self.depths), range(len(self.depths))
        )
        speed = sum(
            at * np.maximum(1 - abs(place - index), 0) for index, at in enumerate(at_depths)
        )
        seconds: Doubles = size_bytes / np.exp(speed)
        return seconds


@dataclass(frozen=True)
class CpuRates:
    """The native backend's, in more detail than one Compute."""

    kernels: dict[Quant, Compute]
    attention: AttentionRates
    interleave_byte_s: float  # on one thread: what reading a GGUF in place adds


@dataclass(frozen=True)
class Rates:
    """For one number of threads."""

    compute: Compute
    storage: Storage
    cpu: CpuRates | None = None


def _filler(quant: Quant) -> int:
    """A byte for small positive weights, none so small that a product is subnormal, and slow."""
    return 0x78 if WEIGHT_TYPES[quant].exponent_bytes else 0x20


def _made_up_layers(layout: Layout, most_bytes: int) -> Bytes:
    size, fillers = layout.layer_bytes, np.array([*map(_filler, layout.quants)], np.uint8)
    weights = native.allocate(np.uint8, max(most_bytes // size, 1), size)
    weights.reshape(-1, layout.record_bytes)[:] = fillers.repeat(layout.part_bytes)
    return weights


class _SharedLayers:
    """Made-up layers, each of one type. The types share their memory, so all can take turns."""

    def __init__(self) -> None:
        self._by_filler = dict[int, Bytes]()

    def __call__(self, layout: Layout, most_bytes: int) -> Bytes:
        if (filler := _filler(layout.quant)) not in self._by_filler:
            self._by_filler[filler] = native.allocate(np.uint8, most_bytes)
            self._by_filler[filler][:] = filler
        size = layout.layer_bytes
        return self._by_filler[filler][: most_bytes // size * size].reshape(-1, size)


class _Kernel:
    """A backend on made-up weights of the model's own layout, with new ones for every call."""

    def __init__(
        self,
        backend: Backend,
        layout: Layout,
        threads: int,
        most_bytes: int = _WEIGHTS_BYTES,
        call_bytes: int = _CALL_BYTES,
        chunk: int = _CHUNK,
        layers: Callable[[Layout, int], Bytes] = _made_up_layers,
    ) -> None:
        self.chunk = chunk
        records = max(min(call_bytes, most_bytes) // layout.record_bytes, 2)
        self.layout = replace(layout, experts=1, expert_neurons=records * layout.record_neurons)
        self._compute = backend.open(self.layout, chunk, threads)
        weights = layers(self.layout, most_bytes)
        self._handles = cycle([self._compute.pin(layer) for layer in weights])
        inputs, scales = np.ones((chunk, layout.hidden), np.float32), np.ones((chunk, 1), "f4")
        self._task = Task(inputs, scales, np.zeros(inputs.shape), weights[0, :0])

    def seconds(self, neurons: Sequence[int], width: int, tokens: int = 1) -> float:
        """For one call, on the clusters of `width` neurons that start at `neurons`."""
        clusters = np.array([[0, self.layout.bytes_of(first), first, width] for first in neurons])
        self._task.tokens, started, calls = tokens, time.perf_counter(), 0
        while (elapsed_s := time.perf_counter() - started) < _PASS_S or not calls:
            clusters[:, 0] = next(self._handles)
            self._compute.submit(self._task, clusters)
            self._compute.wait()
            calls += 1
        return elapsed_s / calls

    def whole(self, tokens: int = 1) -> float:
        return self.seconds([0], self.layout.neurons, tokens)


def operations(layout: Layout, neurons: int) -> int:
    """The multiply-adds for one token."""
    return neurons * layout.hidden * (2 + layout.gated)


def _medians(probes: Sequence[Callable[[], float]], count: int = _COMPUTE_ROUNDS) -> list[float]:
    results = list(rounds(probes, least=count, most=count))
    return [float(median) for median in np.median(results, axis=0)]


def _compute(backend: str, layout: Layout, threads: int) -> Compute:
    return _fitted(_Kernel(registry.backend(backend), layout, threads))


def _fitted(kernel: _Kernel) -> Compute:
    layout, step = kernel.layout, kernel.layout.record_neurons
    kept = range(0, layout.neurons, _KEPT_ONE_IN * step)
    least_s, whole_s, chunk_s, scattered_s = _medians(
        [
            partial(kernel.seconds, [0], step),
            kernel.whole,
            partial(kernel.whole, kernel.chunk),
            partial(kernel.seconds, kept, step),
        ]
    )
    work_s = max(whole_s - least_s, whole_s / 10) / (1 - step / layout.neurons)
    # More tokens repeat the operations, and not the bytes.
    operations_s = float(np.clip((chunk_s - whole_s) / (kernel.chunk - 1), work_s / 100, work_s))
    call_s, share = max(whole_s - work_s, 0), len(kept) * step / layout.neurons
    return Compute(
        call_s,
        operations_s / operations(layout, layout.neurons),
        (work_s - operations_s) / layout.layer_bytes,
        (max((scattered_s - call_s) / share, work_s) - operations_s) / layout.layer_bytes,
    )


def _device_call_bytes(layout: Layout) -> int:
    return min(max(layout.layer_bytes, _CALL_BYTES), _DEVICE_CALL_BYTES)


def _by_work_group(name: str, layout: Layout, vram_bytes: int) -> dict[int, Compute]:
    backend, call_bytes = registry.accelerator(name), _device_call_bytes(layout)
    neurons = min(vram_bytes // 2, _DEVICE_WEIGHTS_BYTES) / backend.neuron_bytes(layout)
    size, rates = min(layout.bytes_of(int(neurons)), max(_WEIGHTS_BYTES, 2 * call_bytes)), {}
    for group in backend.capabilities.work_group_sizes or (0,):
        with blaming(name):
            rates[group] = _fitted(_Kernel(backend, layout, group, size, call_bytes))
    return rates


def _lost_s(kernel: _Kernel, file: DirectReader, read_bytes: int) -> float:
    """What compute loses to each read of this size."""
    speed, beside = list[float](), list[float]()
    reader = threading.Thread(
        target=lambda: speed.append(
            storage_bytes_per_s(file, read_bytes, _CONTENDING_DEPTH, _CONTENDING_S)
        )
    )
    before_s = kernel.whole()
    reader.start()
    while reader.is_alive():
        beside.append(kernel.whole())
    reader.join()
    alone_s = min(before_s, kernel.whole())
    lost = 1 - fmean([alone_s / seconds for seconds in beside] or [1])
    return max(lost, 0) * read_bytes / speed[0] if speed else 0


def measure_drag(file: DirectReader, threads: int) -> Drag:
    layout = Layout("q8_0", "tile", "silu", True, 1024, 1, 32)
    kernel, (small, large) = _Kernel(registry.backend("native"), layout, threads), _CONTENDING_READS
    probes = [partial(_lost_s, kernel, file, size) for size in (small, large)]
    small_s, large_s = _medians(probes, _STORAGE_ROUNDS)
    byte_s = max(large_s - small_s, 0) / (large - small)
    return Drag(max(small_s - small * byte_s, 0), byte_s)


def _storage(root: Path, threads: int) -> Storage:
    with scratch_file(nearest_existing_folder(root)) as file:
        points = product(READ_SIZES, DEPTHS)
        probes = [partial(storage_bytes_per_s, file, *at, _PASS_S) for at in points]
        speeds, drag = _medians(probes, _STORAGE_ROUNDS), measure_drag(file, threads)
    return Storage(np.reshape(speeds, (len(READ_SIZES), -1)).tolist(), drag)


def _tile_rates(layout: Layout, token_s: float, chunk_s: float) -> Compute:
    work_s = max(token_s - _CALL_S, token_s / 2)
    operations_s = float(np.clip((chunk_s - token_s) / (_PROMPT_CHUNK - 1), work_s / 100, work_s))
    byte_s = (work_s - operations_s) / layout.layer_bytes
    return Compute(_CALL_S, operations_s / operations(layout, layout.neurons), byte_s, byte_s)


def _tile_kernels(types: Collection[Quant], threads: int) -> dict[Quant, Compute]:
    """The types take turns, so that a drift in the machine's speed does not rank them."""
    backend, shared = registry.backend("native"), _SharedLayers()
    layouts = (
        Layout(quant, "tile", "silu", True, _USUAL_HIDDEN, 1, K_BLOCK, tile_neurons=K_BLOCK)
        for quant in types
    )
    kernels = [_Kernel(backend, x, threads, chunk=_PROMPT_CHUNK, layers=shared) for x in layouts]
    probes = [partial(one.whole, tokens) for one in kernels for tokens in (1, _PROMPT_CHUNK)]
    count = max(round(_TYPES_S / (len(probes) * _PASS_S)), _LEAST_TYPE_ROUNDS)
    pairs_s = np.reshape(_medians(probes, count), (-1, 2)).tolist()
    return {
        one.layout.quant: _tile_rates(one.layout, *pair_s)
        for one, pair_s in zip(kernels, pairs_s, strict=True)
    }


def interleave_byte_s(quant: Quant = "q4_0", hidden: int = _USUAL_HIDDEN) -> float:
    """On one thread, as a reader does it."""
    size = panel_bytes(quant, hidden)
    count = max(native.lib.PT_PIECE_BYTES // size, 1)
    rows = native.allocate(np.uint8, count * PANEL, size // PANEL)
    slots = native.allocate(np.uint8, max(_INTERLEAVED_BYTES // rows.nbytes, 1), count, size)
    started = time.thread_time()
    for panels in slots:
        interleave(rows, quant, panels)
    return (time.thread_time() - started) / slots.nbytes


def measure_cpu(types: Collection[Quant], threads: int) -> CpuRates:
    return CpuRates(_tile_kernels(types, threads), measure_attention(threads), interleave_byte_s())


def _remembered_for(period: str, kind: type[T], probe: Callable[[], T], *key: object) -> T:
    adapter, key = TypeAdapter(kind), (*key, asdict(this_device()), time.strftime(period))
    measured = remembered(key, lambda: adapter.dump_json(pauses.unpaused(probe)).decode())
    return adapter.validate_json(measured)


def _probed(kind: type[T], probe: Callable[[], T], *key: object) -> T:
    """For a process that has a memory budget to keep."""
    return _remembered_for(_DAY, kind, partial(worker.call, probe), *key)


def cpu_rates(types: Collection[Quant], threads: int) -> CpuRates:
    probe = partial(measure_cpu, sorted(types), threads)
    return _remembered_for(_HOUR, CpuRates, probe, "cpu", sorted(types), threads)


def storage_rates(root: Path, threads: int) -> Storage:
    """Of the disk that holds `root`."""
    return _remembered_for(_HOUR, Storage, partial(_storage, root, threads), disk_of(root), threads)


def device_rates(backend: str, layout: Layout, root: Path, threads: int) -> Rates:
    """For weights on the disk that holds `root`."""
    shape = asdict(replace(layout, experts=1, expert_neurons=0))
    return Rates(
        _probed(Compute, partial(_compute, backend, layout, threads), backend, shape, threads),
        _probed(Storage, partial(_storage, root, threads), disk_of(root), threads),
    )


@contextmanager
def without_waiting() -> Iterator[str | None]:
    """For probes that do not wait for their turn. Gives a caveat if the machine is busy.

    Rates from a busy machine are not kept for a later search.
    """
    with turn_if_free() as holder:
        if not holder:
            yield None
            return
    with without_saving():
        yield f"The speeds may be too low, since {holder} is using this machine."


def accelerator_rates(name: str, layout: Layout, offload: Offload) -> dict[int, Compute]:
    """By work-group size. The cost of a call includes its transfers, both ways."""
    shape = asdict(replace(layout, experts=1, expert_neurons=0))
    probe = partial(_by_work_group, name, layout, offload.vram_bytes)
    key = (
        name,
        registry.code_digest(name),
        offload.processor.name,
        shape,
        _device_call_bytes(layout),
    )
    return _probed(dict[int, Compute], probe, *key, min(offload.vram_bytes, GIB))
