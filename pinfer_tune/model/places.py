"""Matches the tensors that an architecture needs with those that a file has."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.store.layout import layer_vectors, qkv_rows
from pinfer_tune.system.errors import InputError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Place:
    """Where one of the engine's tensors is: experts may be stacked in a single stored one."""

    name: str
    stored: str
    shape: Shape
    first_row: int = 0


class _Stored(Protocol):
    @property
    def name(self) -> str: ...

    def check(self, shape: Shape, implied_by: str) -> None: ...


T = TypeVar("T", bound=_Stored)


def layer_shapes(model: ModelSpec) -> dict[str, Shape]:
    """Of all that a layer has beside its experts."""
    shapes: dict[str, Shape] = {name: (size,) for name, size in layer_vectors(model).items()}
    if model.transformer:
        rows = qkv_rows(model)
        shapes |= {part: (count, model.hidden) for part, count in rows.items()}
        shapes["out"] = (model.hidden, rows["query"])
    if model.top_k:
        shapes["router"] = (model.experts, model.hidden)
    return shapes


def expert_shapes(model: ModelSpec) -> dict[str, Shape]:
    inward = dict.fromkeys(("gate", "up")[not model.gated :], (model.neurons, model.hidden))
    return {**inward, "down": (model.hidden, model.neurons)}


def stacked_experts(model: ModelSpec, layer: int, gate_up: str, down: str) -> Iterator[Place]:
    """A layer's experts in two tensors. In the first, each expert's gate comes before its up."""
    hidden, neurons = model.hidden, model.neurons
    inward = gate_up, (model.experts, 2 * neurons, hidden)
    outward = down, (model.experts, hidden, neurons)
    for expert in range(model.experts):
        yield Place(f"{layer}.{expert}.gate", *inward, 2 * expert * neurons)
        yield Place(f"{layer}.{expert}.up", *inward, (2 * expert + 1) * neurons)
        yield Place(f"{layer}.{expert}.down", *outward, expert * hidden)


def match(
    source: str, implied_by: str, places: Iterable[Place], stored: Mapping[str, T], harmless: str
) -> dict[str, tuple[T, int]]:
    """Each tensor with its first row. `harmless` is a pattern for those that may go unused."""
    found, unused = {}, dict(stored)
    for place in places:
        if place.stored not in stored:
            raise InputError(f"{source} lacks the tensor {place.stored}")
        stored[place.stored].check(place.shape, implied_by)
        found[place.name] = stored[place.stored], place.first_row
        unused.pop(place.stored, None)
    # Leaving out a layer or a bias would give wrong text without any other sign.
    if extra := sorted(t.name for key, t in unused.items() if not re.fullmatch(harmless, key)):
        raise InputError(f"{source} has a tensor that {implied_by} does not explain: {extra[0]}")
    return found
