"""Matrices that stay on the device, and the launches of kernels/products.cl."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from pinfer_tune.backends.gpu.device import Arena, Buffer, Device, Stream, groups_for

from pinfer_tune.model.blocks import PANEL, Matrix
from pinfer_tune.model.weight_types import Floats, Quant
from pinfer_tune.system.units import round_up

QUANTS: tuple[Quant, ...] = ("f16", "q8_0", "q4_0", "mxfp4", "q4_k", "q5_k", "q6_k")
PART = 32  # columns
FEW_TOKENS = 8  # up to so many, each token takes the kernel for one
SIDE, MANY_GROUP = 64, 128  # as in kernels/many_tokens.h
GROUP = 256  # of the other kernels, unless work_group_size names another for the products

_LEAST_LANES, _COALESCED_LANES, _MOST_LANES = 4, 16, 64
_BUSY_ITEMS = 1 << 16  # keep the memory of a large GPU busy


def input_bytes(rows: int, columns: int) -> int:
    """Of so many rows of inputs, as kernels/inputs.h lays them out."""
    return rows * round_up(168 * groups_for(columns, PART), 16)


def lanes_for(quant: Quant, rows: int, columns: int, group: int) -> int:
    """The items that share four rows. A short matrix needs more of them to fill the device."""
    lanes, most = _LEAST_LANES, min(group // 2, _MOST_LANES)
    span = 2 * PART if quant in ("q4_k", "q5_k") else PART  # as in kernels/weights.h
    while lanes < most and lanes * span < columns:
        if lanes >= _COALESCED_LANES and rows * lanes // 4 >= _BUSY_ITEMS:
            break
        lanes *= 2
    # Where some would sit out the last turn, half as many may do.
    is_uneven = columns // span % lanes == lanes // 2
    return (
        lanes // 2
        if is_uneven and lanes > _LEAST_LANES and rows * lanes // 8 >= _BUSY_ITEMS
        else lanes
    )


class _Product(NamedTuple):
    rows: int
    columns: int
    tokens: int
    lanes: int
    stride: int
    offset: int
    scale: float
    cap: float


@dataclass(frozen=True)
class DeviceMatrix:
    weights: Buffer
    biases: Buffer | None
    quant: Quant
    rows: int
    columns: int


# Matrices that take the same input. A token's outputs are theirs, end to end.
Projection = Sequence[DeviceMatrix]


def load_projection(arena: Arena, parts: Sequence[tuple[Matrix, Floats | None]]) -> Projection:
    """From each matrix and its biases. Neighbours of one type are joined, which saves launches."""
    runs = [[parts[0]]]
    for part in parts[1:]:
        last = runs[-1][-1][0]
        if last.quant != part[0].quant or last.rows % PANEL:
            runs.append([])
        runs[-1].append(part)
    return [_joined(arena, run) for run in runs]


def _joined(arena: Arena, parts: Sequence[tuple[Matrix, Floats | None]]) -> DeviceMatrix:
    weights, offset = arena.take(sum(matrix.data.nbytes for matrix, _ in parts)), 0
    for matrix, _ in parts:
        arena.fill(weights, matrix.data, offset)
        offset += matrix.data.nbytes
    each = [np.zeros(matrix.rows, np.float32) if own is None else own for matrix, own in parts]
    biases, first = np.concatenate(each), parts[0][0]
    held = arena.holding(biases if biases.any() else None)
    return DeviceMatrix(weights, held, first.quant, len(biases), first.cols)


class Products:
    def __init__(self, device: Device, stream: Stream, group: int) -> None:
        self._stream, self._group = stream, group
        self._kernel = cache(partial(_kernel, device))

    def multiply(
        self,
        projection: Projection,
        inputs: Buffer,
        outputs: Buffer,
        tokens: int,
        *,
        stride: int = 0,
        scale: float = 1,
        cap: float = 0,
    ) -> None:
        """`stride` is the floats between two tokens' outputs, where they are padded."""
        stride, offset = stride or sum(matrix.rows for matrix in projection), 0
        for matrix in projection:
            rows, lanes = (
                matrix.rows,
                lanes_for(matrix.quant, matrix.rows, matrix.columns, self._group),
            )
            if tokens <= FEW_TOKENS:
                kernel = self._kernel("multiply_few", matrix.quant, self._group)
                groups = [groups_for(rows, 4 * self._group // lanes) * tokens]
            else:
                kernel = self._kernel("multiply_many", matrix.quant, MANY_GROUP)
                groups = [groups_for(tokens, SIDE), groups_for(rows, SIDE)]
            product = _Product(rows, matrix.columns, tokens, lanes, stride, offset, scale, cap)
            buffers = matrix.weights, matrix.biases, inputs, outputs
            self._stream.launch(kernel, groups, product, *buffers)
            offset += rows


def _kernel(device: Device, name: str, quant: Quant, group: int) -> Any:
    defines = {"TYPE": quant.upper(), "GROUP": group, "UNALIGNED": 0}
    return device.kernel("products.cl", name, defines)  # type: ignore[arg-type]
