"""Matches the tensors that an architecture needs with those that a file has, and reads them."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.file_matrix import stored_rows
from pinfer_tune.model.ngrams import TABLE
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Blocks, Floats, Quant
from pinfer_tune.system.errors import InputError

Shape = tuple[int, ...]


class FileTensor(Protocol):
    """A stored tensor, seen as a matrix whose columns are its last dimension."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def quant(self) -> Quant | None:
        """The engine's type whose blocks are this tensor's."""

    def check(self, shape: Shape, implied_by: str) -> None: ...

    def read(self, rows: range, cols: range) -> Floats: ...

    def blocks(self, rows: range, cols: range) -> Blocks:
        """Those that hold any of these columns, in GGUF's order. Only if `quant` is set."""


@dataclass(frozen=True, slots=True)
class Place:
    """Where one of the engine's tensors is, in a stored one that may hold others too.

    The rows of a vector are the single values of the stored tensor, whatever its shape.
    """

    name: str
    stored: str
    shape: Shape  # of the stored tensor
    first_row: int = 0
    length: int = 0  # of a vector; 0 for a matrix
    run: int = 0  # unless it is 0, the rows lie in runs of this many, `stride` apart
    stride: int = 0
    paired_head: int = 0  # the head size, if the rows that RoPE turns together are neighbours
    transposed_rows: int = 0  # unless it is 0, each so many stored rows are transposed first
    convert: Callable[[Floats], Floats] | None = None  # of a whole vector
    padded: bool = False  # the stored matrix may have further rows, which are never read

    def _stored_rows(self, rows: range) -> NDArray[np.intp]:
        return self.first_row + stored_rows(rows, self.run, self.stride, self.paired_head)

    def _gather(self, rows: range, read: Callable[[range], NDArray[Any]]) -> NDArray[Any]:
        if not self.run and not self.paired_head:
            return read(range(self.first_row + rows.start, self.first_row + rows.stop))
        ids = self._stored_rows(rows)
        found: NDArray[Any] = read(range(ids.min(), ids.max() + 1))[ids - ids.min()]
        return found

    def _read_transposed(self, tensor: FileTensor, rows: range, cols: range) -> Floats:
        parts, (matrices, columns) = [], np.divmod(self._stored_rows(rows), tensor.shape[-1])
        for matrix in np.unique(matrices).tolist():
            own, first = columns[matrices == matrix], matrix * self.transposed_rows
            window = range(first + cols.start, first + cols.stop), range(own[0], own[-1] + 1)
            parts.append(tensor.read(*window)[:, own - own[0]].T)
        return np.vstack(parts)

    def read(self, tensor: FileTensor, rows: range, cols: range) -> Floats:
        if self.length:
            whole = tensor.read(range(math.prod(tensor.shape[:-1])), range(tensor.shape[-1]))
            vector = whole.ravel()[self._stored_rows(range(self.length))]
            with np.errstate(all="ignore"):  # the packer refuses what is not finite, by name
                vector = self.convert(vector) if self.convert else vector
            return vector[None, cols.start : cols.stop]
        if self.transposed_rows:
            return self._read_transposed(tensor, rows, cols)
        return self._gather(rows, lambda stored: tensor.read(stored, cols))

    def blocks(self, tensor: FileTensor, rows: range, cols: range, quant: Quant) -> Blocks | None:
        """None unless the file has these very blocks."""
        if tensor.quant != quant or self.transposed_rows:
            return None
        return self._gather(rows, lambda stored: tensor.blocks(stored, cols))


def whole(name: str, stored: str, shape: Shape) -> Place:
    """Of a matrix or a vector that has a stored tensor to itself."""
    return Place(name, stored, shape, length=shape[0] if len(shape) == 1 else 0)


def layer_shapes(model: ModelSpec, layer: int) -> dict[str, Shape]:
    """The shapes of all of a layer's tensors, except the matrices of its streamed experts."""
    shapes: dict[str, Shape] = {name: (n,) for name, n in model.layer_vectors(layer).items()}
    shapes |= model.layer_matrices(layer)
    if model.ffns[layer].top_k:
        shapes["router"] = (model.ffns[layer].experts, model.hidden)
    if ngrams := model.ngrams.get(layer):
        shapes[TABLE] = (ngrams.rows, ngrams.row_length)
    return shapes


def head_shapes(model: ModelSpec) -> dict[str, Shape]:
    """The shapes of the tensors between the last layer and the head."""
    shapes: dict[str, Shape] = {name: (n,) for name, n in model.head_vectors().items()}
    return shapes | model.head_matrices()


def fused(stored: str, parts: Mapping[str, Shape], groups: int = 1) -> Iterator[Place]:
    """Tensors whose rows follow each other in a stored one: a group of each, and then the next."""
    total, first = sum(shape[0] for shape in parts.values()), 0
    for name, shape in parts.items():
        run = shape[0] // groups
        place = replace(whole(name, stored, shape), shape=(total, *shape[1:]), first_row=first)
        yield replace(place, run=run, stride=total // groups) if groups > 1 else place
        first += run


def stacked_experts(model: ModelSpec, layer: int, gate_up: str, down: str) -> Iterator[Place]:
    """A layer's experts in two tensors. In the first, each expert's gate comes before its up."""
    hidden, neurons, experts = model.hidden, model.ffns[layer].neurons, model.ffns[layer].experts
    inward = gate_up, (experts, 2 * neurons, hidden)
    outward = down, (experts, hidden, neurons)
    for expert in range(experts):
        yield Place(f"{layer}.{expert}.gate", *inward, 2 * expert * neurons)
        yield Place(f"{layer}.{expert}.up", *inward, (2 * expert + 1) * neurons)
        yield Place(f"{layer}.{expert}.down", *outward, expert * hidden)


T = TypeVar("T", bound=FileTensor)


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def match(
    source: str, implied_by: str, places: Iterable[Place], stored: Mapping[str, T], harmless: str
) -> dict[str, tuple[T, Place]]:
    """Each tensor with its place. `harmless` is a pattern for those that may go unused."""
    found, unused = {}, dict(stored)
    for place in places:
        if place.stored not in stored:
            raise InputError(f"{source} lacks the tensor {place.stored}")
        tensor = stored[place.stored]
        is_same_vector = place.length and _without_ones(tensor.shape) == _without_ones(place.shape)
        is_padded = place.padded and tensor.shape[1:] == place.shape[1:]
        fits = is_same_vector or (is_padded and tensor.shape[0] >= place.shape[0])
        tensor.check((fits and tensor.shape) or place.shape, implied_by)
        found[place.name] = tensor, place
        unused.pop(place.stored, None)
    # Leaving out a layer or a bias would give wrong text without any other sign.
    if extra := sorted(t.name for key, t in unused.items() if not re.fullmatch(harmless, key)):
        raise InputError(f"{source} has a tensor that {implied_by} does not explain: {extra[0]}")
    return found
