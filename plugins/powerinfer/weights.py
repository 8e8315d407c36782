"""Reads a store's weights as floats, a slab at a time."""

from collections.abc import Iterator

import numpy as np

from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.layout import qkv_rows
from pinfer_tune.store.store import Store
from pinfer_tune.system.units import round_up

_SLAB_VALUES = 1 << 20


def vector(store: Store, name: str) -> Floats:
    """Zeros for a bias that the model lacks."""
    if name not in store.manifest.tensors:
        return np.zeros(1, np.float32)
    values: Floats = store.read(name)[0]
    return values


def slabs(store: Store, name: str) -> Iterator[Floats]:
    """The rows of a matrix outside the FFN. Those of a projection come in whole heads."""
    tensors, shape = store.manifest.tensors, store.architecture.transformer
    assert shape
    layer, _, part = name.rpartition(".")
    first, rows = 0, None
    if name == "embedding" and shape.tied_head:
        name = "head"
    elif name not in tensors:  # queries, keys and values lie in one
        name, sizes = f"{layer}.qkv", qkv_rows(store.architecture)
        before = list(sizes)[: list(sizes).index(part)]
        first, rows = sum(round_up(sizes[other], PANEL) for other in before), sizes[part]
    matrix = store.load({name: tensors[name]}).matrix(name)
    end = first + (rows or matrix.rows)
    step = round_up(_SLAB_VALUES // matrix.cols + 1, PANEL * shape.head_dim)
    for row in range(first, end, step):
        yield matrix.unpack(row, min(step, end - row))
