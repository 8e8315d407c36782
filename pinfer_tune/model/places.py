"""Matches the tensors that an architecture needs with those that a file has."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.system.errors import InputError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Place:
    """Where one of the engine's tensors is: experts may be stacked in a single stored one."""

    name: str
    stored: str
    shape: Shape
    first_row: int = 0
    added: float = 0  # to each stored value, as for a norm that multiplies by 1 + weight


class _Stored(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    def check(self, shape: Shape, implied_by: str) -> None: ...


T = TypeVar("T", bound=_Stored)


def layer_shapes(model: ModelSpec, layer: int) -> dict[str, Shape]:
    """The shapes of all of a layer's tensors, except those of its routed or dense experts."""
    shapes: dict[str, Shape] = {name: (n,) for name, n in model.layer_vectors(layer).items()}
    shapes |= model.layer_matrices(layer)
    if model.ffns[layer].top_k:
        shapes["router"] = (model.ffns[layer].experts, model.hidden)
    return shapes


def stacked_experts(model: ModelSpec, layer: int, gate_up: str, down: str) -> Iterator[Place]:
    """A layer's experts in two tensors. In the first, each expert's gate comes before its up."""
    hidden, neurons, experts = model.hidden, model.ffns[layer].neurons, model.ffns[layer].experts
    inward = gate_up, (experts, 2 * neurons, hidden)
    outward = down, (experts, hidden, neurons)
    for expert in range(experts):
        yield Place(f"{layer}.{expert}.gate", *inward, 2 * expert * neurons)
        yield Place(f"{layer}.{expert}.up", *inward, (2 * expert + 1) * neurons)
        yield Place(f"{layer}.{expert}.down", *outward, expert * hidden)


def match(
    source: str, implied_by: str, places: Iterable[Place], stored: Mapping[str, T], harmless: str
) -> dict[str, tuple[T, Place]]:
    """Each tensor with its place. `harmless` is a pattern for those that may go unused."""
    found, unused = {}, dict(stored)
    for place in places:
        if place.stored not in stored:
            raise InputError(f"{source} lacks the tensor {place.stored}")
        tensor = stored[place.stored]
        is_one_row = len(place.shape) == 1 and tensor.shape == (1, *place.shape)
        tensor.check(tensor.shape if is_one_row else place.shape, implied_by)
        found[place.name] = tensor, place
        unused.pop(place.stored, None)
    # Leaving out a layer or a bias would give wrong text without any other sign.
    if extra := sorted(t.name for key, t in unused.items() if not re.fullmatch(harmless, key)):
        raise InputError(f"{source} has a tensor that {implied_by} does not explain: {extra[0]}")
    return found
