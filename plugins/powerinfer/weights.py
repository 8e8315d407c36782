"""Reads a store's weights as floats, a slab at a time."""

from collections.abc import Iterator

import numpy as np

from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.store import Store

_SLAB_VALUES = 1 << 20


def vector(store: Store, name: str) -> Floats:
    """Zeros for a bias that the model lacks."""
    if name not in store.manifest.tensors:
        return np.zeros(1, np.float32)
    values: Floats = store.read(name)[0]
    return values


def slabs(store: Store, name: str) -> Iterator[Floats]:
    """The rows of a matrix outside the FFN. Those of a projection come in whole heads."""
    model = store.architecture
    assert model.transformer
    if name == "embedding" and model.transformer.tied_head:
        name = "head"
    stored = store.packing.fused_parts[name][0] if name in store.packing.fused_parts else name
    matrix = store.load({stored: store.manifest.tensors[stored]}).matrix(name)
    return matrix.slabs(_SLAB_VALUES, PANEL * model.mixers[0].head_dim)
