"""Times one token's expert products on a GPU, against the bandwidth of its memory."""

import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from pinfer_tune.backends.gpu.device import Arena, Device, Pool, Stream, aligned, allocate
from pinfer_tune.backends.gpu.experts import ExpertBuffers, ExpertKernels, NeuronRule
from pinfer_tune.backends.gpu.products import GROUP
from tables import Run

from pinfer_tune.hooks.device_host import CHOICE
from pinfer_tune.measure.checking import Case
from pinfer_tune.measure.paired import rounds
from pinfer_tune.model.records import Layout
from pinfer_tune.model.weight_types import WEIGHT_TYPES, Quant

# The hidden size, an expert's neurons, and the experts for each token.
SHAPES = {
    "Qwen3-30B-A3B": (2048, 768, 8),
    "Qwen3-235B-A22B": (4096, 1536, 8),
    "DeepSeek-V3": (7168, 2048, 8),
    "Mixtral-8x7B": (4096, 14336, 2),
}
QUANTS: tuple[Quant, ...] = ("q4_0", "q4_k")
ROUNDS, REPEATS = 7, 8


def _seconds(stream: Stream, work: Callable[[], None]) -> float:
    def repeat() -> None:
        for _ in range(REPEATS):
            work()
        stream.finish()

    return timeit.timeit(repeat, number=1) / REPEATS


def _layers(
    device: Device, stream: Stream, layout: Layout, size_bytes: int, group: int
) -> tuple[Callable[[], None], int]:
    """A graph of as many layers as fit, none of which shares a weight with another."""
    top_k, count = layout.experts, max(size_bytes // layout.layer_bytes, 1)
    sizes, expert_bytes = ExpertBuffers.sizes(layout, 1, top_k), layout.layer_bytes // top_k
    arena = Arena(device, sum(map(aligned, sizes.values())) + count * aligned(8 * top_k))
    shared = {name: arena.take(size) for name, size in sizes.items()}
    arena.fill(shared["choices"], np.array([(i, 1 / top_k) for i in range(top_k)], CHOICE))
    pool = Pool([allocate(device, count * layout.layer_bytes)])
    one_record = replace(layout, experts=1, expert_neurons=layout.tile_neurons)
    records = np.resize(Case(one_record).records, layout.layer_bytes)
    values = allocate(device, 4 * layout.hidden)
    arena.fill(values, np.random.default_rng(0).standard_normal(layout.hidden, np.float32))
    weigh = device.kernel("elementwise.cl", "weigh", {"GROUP": GROUP})
    stream.launch(
        weigh, [layout.hidden // GROUP], layout.hidden, 0, values, None, None, shared["inputs"]
    )
    stream.finish()
    layers = []
    for offset in range(0, count * layout.layer_bytes, layout.layer_bytes):
        arena.fill(pool.buffers[0], records, offset)
        table = device.address(pool, 0) + offset + expert_bytes * np.arange(top_k)
        layers.append(ExpertBuffers(**shared | {"table": arena.holding(table)}))
    kernels = ExpertKernels(device, stream, layout, layout.expert_neurons, group)

    def run() -> None:
        for buffers in layers:
            kernels.run_few(pool, buffers, NeuronRule(), 1, top_k)

    run()
    return partial(lambda graph, _memory: graph(), stream.record(run), run), count


def measure(device: Device, size_bytes: int, group: int = GROUP) -> list[Run]:
    """Each round also copies half as many bytes within the device, and so moves as many."""
    stream, half, results = device.stream(), size_bytes // 2, []
    copy = partial(stream.copy, allocate(device, half), allocate(device, half), half)
    for name, (hidden, neurons, top_k) in SHAPES.items():
        for quant in QUANTS:
            tile = WEIGHT_TYPES[quant].block_cols
            layout = Layout(quant, "tile", "silu", True, hidden, top_k, neurons, tile_neurons=tile)
            graph, count = _layers(device, stream, layout, size_bytes, group)
            timed = [partial(_seconds, stream, work) for work in (graph, copy)]
            _, *pairs = rounds(timed, least=ROUNDS + 1, most=ROUNDS + 1)
            results.append(
                {
                    "shape": name,
                    "quant": quant,
                    "layer_bytes": layout.layer_bytes,
                    "bytes_per_s": [count * layout.layer_bytes / seconds for seconds, _ in pairs],
                    "copy_bytes_per_s": [2 * half / seconds for _, seconds in pairs],
                }
            )
    return results
