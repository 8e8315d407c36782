"""Which neurons lie on the GPU: the choice that PowerInfer's solver makes, and its file."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.plugins.powerinfer.container import Tensor, Value, file_pieces

GROUP = 256  # neurons that the solver places together


def choose(counts: NDArray[np.int64], capacity: int) -> NDArray[np.bool_]:
    """[layers, neurons], of which up to `capacity` are chosen.

    The solver states this as an integer program. All its groups have one size, so taking the
    busiest is optimal.
    """
    ranked = np.argsort(-counts, axis=1, kind="stable")
    totals = np.take_along_axis(counts, ranked, axis=1).reshape(len(counts), -1, GROUP).sum(axis=2)
    taken = np.zeros(totals.shape, np.bool_)
    taken.flat[np.argsort(-totals, axis=None, kind="stable")[: capacity // GROUP]] = True
    chosen = np.zeros(counts.shape, np.bool_)
    np.put_along_axis(chosen, ranked, taken.repeat(GROUP, axis=1), axis=1)
    return chosen


def index_file(chosen: NDArray[np.bool_], vram_bytes: int) -> bytes:
    """PowerInfer replaces this index if less than `vram_bytes` is free for neurons."""
    values: dict[str, Value] = {
        "general.architecture": "generic.gpu_index",
        "generic.gpu_index.block_count": np.uint32(len(chosen)),
        "split.vram_capacity": np.uint64(vram_bytes),
    }
    tensors = [  # they are read by position, not by name
        Tensor(f"blk.{layer}.{name}", "i32", array.shape, partial(list, [array.astype("<i4")]))
        for layer, row in enumerate(chosen)
        for name, array in (("gpu_idx", row), ("gpu_bucket", np.flatnonzero(row)))
    ]
    return b"".join(file_pieces(values, tensors))
