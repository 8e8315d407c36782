"""Kernels on synthetic weights that are too large for the processor's cache."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np

from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import Accelerator, Backend, Task
from pinfer_tune.hooks.host import Norm, Prediction, Selection
from pinfer_tune.measure.bandwidth import MemoryProbe
from pinfer_tune.measure.paired import Ratio, geometric_mean, paired_ratio, rounds
from pinfer_tune.model.blocks import Matrix, matrix_bytes, pack_panels
from pinfer_tune.model.records import Layout, Neurons, Record
from pinfer_tune.model.weight_types import BLOCK, Bytes, Floats, Quant
from pinfer_tune.system import native

Step = Callable[[], int]  # does one call on the next layer, and returns the bytes that it used
_Mask = tuple[int, float]  # a cluster size, and the share of the clusters that are kept

_FFN_MASKS: dict[Record, tuple[_Mask, ...]] = {  # the first of each is the dense one
    "tile": ((BLOCK, 1), (BLOCK, 0.5), (BLOCK, 0.1), (512, 0.25)),
    "neuron": ((1, 1), (1, 0.5), (1, 0.1), (8, 0.1)),
}
_MASKS = 61  # a prime, so that a layer meets every mask before any again
_PASS_S = 0.04


@dataclass(frozen=True)
class Shape:
    hidden: int
    neurons: int  # a multiple of 32


@dataclass(frozen=True)
class KernelResult:
    backend: str
    quant: Quant
    kernel: str
    cluster_size: int | None
    density: float
    bytes_per_s: float  # of the weights that the mask keeps
    bandwidth_bytes_per_s: float
    share: Ratio  # of that bandwidth
    over_dense: Ratio | None  # calls per second, against the dense case of the same records


def noise(*shape: int) -> Floats:
    values: Floats = np.random.default_rng(0).standard_normal(shape, np.float32)
    return values / np.float32(shape[-1] ** 0.5)


def _layers(memory: Bytes, pattern: Bytes, layer_bytes: int) -> Bytes:
    """Fills the memory with copies of the pattern, and cuts it into layers."""
    layers = memory[: len(memory) // layer_bytes * layer_bytes].reshape(-1, layer_bytes)
    layers.reshape(-1, pattern.size)[:] = pattern.ravel()
    return layers


def row_products(backend: Backend, quant: Quant, shape: Shape, memory: Bytes, threads: int) -> Step:
    size = matrix_bytes(quant, shape.neurons, shape.hidden)
    layers = _layers(memory, pack_panels(noise(BLOCK, shape.hidden), quant), size)
    selection, x = Selection(1, shape.neurons, width=1), noise(1, shape.hidden)
    picker = registry.host_of(backend).picker(x, selection, threads, ranked=False)
    biases, scales = np.zeros(shape.neurons, np.float32), np.ones((1, 1), np.float32)
    matrices = (Matrix(data, quant, shape.neurons, shape.hidden) for data in layers)
    predictions = (Prediction([matrix], Norm(), "relu", biases) for matrix in matrices)
    turns = cycle([picker.predict(prediction, scales) for prediction in predictions])

    def step() -> int:
        next(turns)(1)
        return size

    return step


def ffn_layout(quant: Quant, record: Record, shape: Shape) -> Layout:
    return Layout(quant, record, "silu", True, shape.hidden, 1, shape.neurons)


class FfnLayers:
    def __init__(self, backend: Backend, layout: Layout, memory: Bytes, threads: int) -> None:
        self._layout, self._compute = layout, backend.open(layout, 1, threads)
        pattern = layout.pack(Neurons(*noise(3, BLOCK, layout.hidden)))
        layers = _layers(memory, pattern, layout.layer_bytes)
        self._handles = cycle([self._compute.pin(records) for records in layers])
        inputs = noise(1, layout.hidden) * np.float32(layout.hidden**0.5)
        self._mask = np.ones((1, layout.neurons), np.bool_)
        mask = self._mask if backend.capabilities.masks else None
        scales = np.ones((1, 1), np.float32)
        self._task = Task(inputs, scales, np.zeros(inputs.shape), memory[:0], mask)

    def masked(self, cluster_size: int, density: float) -> Step:
        """Each call keeps a fresh, scattered share of the clusters."""
        layout, generator, masks = self._layout, np.random.default_rng(0), []
        starts = np.arange(0, layout.neurons, cluster_size if density < 1 else layout.neurons)
        sizes = np.diff(starts, append=layout.neurons)
        for _ in range(_MASKS):
            kept = generator.permutation(len(starts)) < max(round(density * len(starts)), 1)
            offsets = starts // layout.record_neurons * layout.record_bytes
            clusters = np.stack([starts, offsets, starts, sizes], axis=1)[kept]
            masks.append((kept.repeat(sizes), clusters, layout.bytes_of(int(sizes[kept].sum()))))
        turns = cycle(masks)

        def step() -> int:
            self._mask[0], clusters, size = next(turns)
            clusters[:, 0] = next(self._handles)
            self._task.outputs.fill(0)
            self._compute.submit(self._task, clusters)
            self._compute.wait()
            return size

        return step


def speed_of(step: Step) -> tuple[float, float]:
    """Bytes per second, and calls per second."""
    started, size, calls = time.perf_counter(), 0, 0
    while (elapsed_s := time.perf_counter() - started) < _PASS_S or not calls:
        size, calls = size + step(), calls + 1
    return size / elapsed_s, calls / elapsed_s


def held_bytes(backend: Backend, layout: Layout, memory_bytes: int) -> int:
    """The bytes of records whose copies fit `memory_bytes` and half an accelerator's memory."""
    if not isinstance(backend, Accelerator):
        return memory_bytes
    room = min(memory_bytes, (backend.processor().memory_bytes or 1 << 60) // 2)
    return max(int(room / backend.neuron_bytes(layout) / layout.neurons), 1) * layout.layer_bytes


def measure_kernels(
    targets: Sequence[tuple[Backend, Quant]],
    shape: Shape,
    memory_bytes: int,
    threads: int,
    seconds: float,
) -> Iterator[list[KernelResult]]:
    """The results of each backend and precision. Every case takes about `seconds`."""
    memory = native.allocate(np.uint8, memory_bytes)
    probe = MemoryProbe(memory, threads)

    def race(
        backend: Backend, quant: Quant, kernel: str, steps: dict[_Mask, Step]
    ) -> Iterator[KernelResult]:
        """Times the steps and the memory's bandwidth in turns. The first step is the dense one."""
        runs: list[Callable[[], tuple[float, float]]] = [lambda: (probe.bytes_per_s(), 0)]
        runs += [partial(speed_of, step) for step in steps.values()]
        deadline = time.monotonic() + seconds * len(steps)
        results = np.array(list(rounds(runs, least=2, most=200, deadline=deadline)))
        (bandwidth, *speeds), (_, *rates) = results.T.tolist()
        for (cluster_size, density), speed, rate in zip(steps, speeds, rates, strict=True):
            yield KernelResult(
                backend=backend.name,
                quant=quant,
                kernel=kernel,
                cluster_size=cluster_size if density < 1 else None,
                density=density,
                bytes_per_s=geometric_mean(speed),
                bandwidth_bytes_per_s=geometric_mean(bandwidth),
                share=paired_ratio(speed, bandwidth),
                over_dense=paired_ratio(rate, rates[0]) if density < 1 else None,
            )

    for backend, quant in targets:
        results, is_accelerator = list[KernelResult](), isinstance(backend, Accelerator)
        if not is_accelerator:  # row products are the host's work
            step = row_products(backend, quant, shape, memory, threads)
            results += race(backend, quant, "row products", {(1, 1): step})
        for record in backend.capabilities.records:
            layout = ffn_layout(quant, record, shape)
            held = memory[: held_bytes(backend, layout, memory_bytes)]
            layers = FfnLayers(backend, layout, held, 0 if is_accelerator else threads)
            steps = {mask: layers.masked(*mask) for mask in _FFN_MASKS[record]}
            results += race(backend, quant, f"FFN, {record}", steps)
            del layers, steps  # this frees an accelerator's copies
        yield results
