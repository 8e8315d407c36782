"""The sparsity at which a pruned matrix's product is faster than the dense one, both at f16."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, pairwise

import numpy as np

from pinfer_tune.hooks.backend import Backend
from pinfer_tune.measure.kernels import Shape, Step, noise, row_products, speed_of
from pinfer_tune.measure.paired import Ratio, paired_ratio, rounds
from pinfer_tune.model.blocks import matrix_bytes
from pinfer_tune.model.pruned import Pruned, PrunedBackend, Side
from pinfer_tune.model.weight_types import BLOCK, Bytes
from pinfer_tune.system import native
from pinfer_tune.system.units import round_up

SPARSITIES = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
_FORMATS: dict[str, Side] = {"CSR": 1, "4x4 blocks": 4}


@dataclass(frozen=True)
class PruningResult:
    backend: str
    format: str
    sparsities: Sequence[float]
    over_dense: Sequence[Ratio]
    break_even: float | None  # between two measured points; None if the last is still slower


def _pattern(side: Side, shape: Shape, sparsity: float) -> Pruned:
    """A matrix that is pruned at random. A few rows are repeated, which changes no timing."""
    cols, repeats = round_up(shape.hidden, side), shape.neurons // BLOCK
    kept = np.random.default_rng(0).random((BLOCK // side, cols // side)) >= sparsity
    few = Pruned.of(noise(BLOCK, cols) * kept.repeat(side, 0).repeat(side, 1), side)
    starts = np.cumsum([0, *np.tile(np.diff(few.starts), repeats)]).astype(np.uint32)
    columns, values = np.tile(few.columns, repeats), np.tile(few.values, (repeats, 1, 1))
    return Pruned(side, cols, starts, columns, values)


def _copies(matrix: Pruned, memory: Bytes) -> Iterator[Pruned]:
    """Makes as many copies as the memory holds, so that none stays in the processor's cache."""
    cut = matrix.values.nbytes
    size = round_up(cut + matrix.columns.nbytes + 1, 64)
    if size > len(memory):
        yield matrix
    for part in memory[: len(memory) // size * size].reshape(-1, size):
        values = part[:cut].view(np.float16).reshape(matrix.values.shape)
        columns = part[cut:].view(np.uint16)[: len(matrix.columns)]
        values[:], columns[:] = matrix.values, matrix.columns
        yield replace(matrix, values=values, columns=columns)


def _products(backend: PrunedBackend, matrix: Pruned, memory: Bytes, threads: int) -> Step:
    turns = cycle([backend.pruned_product(copy, threads) for copy in _copies(matrix, memory)])
    x = noise(matrix.cols)

    def step() -> int:
        next(turns)(x)
        return matrix.size_bytes

    return step


def break_even(sparsities: Sequence[float], gains: Sequence[float]) -> float | None:
    """The sparsity above which the gain stays over 1, taking time as linear in sparsity."""
    if gains[-1] < 1:
        return None
    for (low, slower), (high, faster) in reversed([*pairwise(zip(sparsities, gains, strict=True))]):
        if slower < 1:
            return float(np.interp(1, [1 / faster, 1 / slower], [high, low]))
    return sparsities[0]


def measure_pruning(
    backend: Backend, shape: Shape, memory_bytes: int, threads: int, seconds: float
) -> Iterator[PruningResult]:
    """Yields nothing for a backend without these kernels. Each sparsity takes about `seconds`."""
    if not isinstance(backend, PrunedBackend):
        return
    half_bytes = max(memory_bytes // 2, matrix_bytes("f16", shape.neurons, shape.hidden))
    for_dense, for_pruned = native.allocate(np.uint8, 2, round_up(half_bytes, 64))
    dense = partial(speed_of, row_products(backend, "f16", shape, for_dense, threads))
    for name, side in _FORMATS.items():
        gains = []
        for sparsity in SPARSITIES:
            step = _products(backend, _pattern(side, shape, sparsity), for_pruned, threads)
            runs, deadline = [partial(speed_of, step), dense], time.monotonic() + seconds
            rates = np.array([*rounds(runs, least=2, most=200, deadline=deadline)])[:, :, 1]
            gains.append(paired_ratio(*rates.T.tolist()))
        found = break_even(SPARSITIES, [gain.ratio for gain in gains])
        yield PruningResult(backend.name, name, SPARSITIES, gains, found)
