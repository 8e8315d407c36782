"""Which clusters an accelerator holds: the busiest that fit, outside the layers left to the CPU."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.clusters import Clustering, Ints, Ranking
from pinfer_tune.engine.device_plan import device_slot_bytes
from pinfer_tune.engine.knobs import Params
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import Processor


@dataclass(frozen=True)
class Offload:
    """An accelerator that passed its checks on this device, and the terms of its use."""

    processor: Processor
    vram_bytes: int
    driver_bytes: int  # that a process takes to load it
    rates: Mapping[int, Any] = field(default_factory=dict)  # its Compute, by work-group size
    start: Mapping[str, Any] = field(default_factory=dict)  # the cost model's knobs for it
    copy_byte_s: float = 0  # to the device, if it can run a whole token
    gains: bool = True  # by the cost model, in any layer


class Placement:
    """The device's hot set. Each array is in the order of the ranking.

    Where only the FFN is offloaded, the device takes no cluster that the threshold leaves cold.
    """

    def __init__(self, clustering: Clustering, ranking: Ranking, params: Params) -> None:
        accelerator, self._clustering = registry.accelerator(params.accelerator), clustering
        self._ranking = ranking
        self._layers = np.arange(clustering.layers).repeat(clustering.per_layer)[ranking.order]
        self._sizes, self._dense = clustering.sizes[ranking.order], params.selector == "dense"
        by_layer = [
            accelerator.neuron_bytes(layout) * clustering.widths(layer)
            for layer, layout in enumerate(clustering.layouts)
        ]
        device_sizes = np.ceil(np.concatenate(by_layer)).astype(np.int64)

        allowed = ~np.isin(self._layers, [*params.layers_in("cpu_layers", clustering.layers)])
        room, shared_size = params.vram_size, params.shared_size
        if params.whole_token:
            device_sizes[:] = device_slot_bytes(clustering)
            room, shared_size = room - params.vram_cache_size, 0
        wanted = device_sizes[ranking.order] * allowed
        self.allowed: NDArray[np.bool_] = allowed
        self.held: NDArray[np.bool_] = allowed & (wanted.cumsum() <= room)
        # For a whole token, the memory plan counts all of vram_size instead.
        self.device_sizes: Ints = wanted * self.held * (not params.whole_token)
        # The busiest are needed most often, so their copies let the split move furthest.
        self.shared = self.held & ((self._sizes * self.held).cumsum() <= shared_size)
        self.on_host = self.shared | ~self.held

    def host_bytes(self, processor: Processor) -> Ints:
        """By the number of hot clusters, from 0."""
        sizes = self._sizes * self.on_host + self.device_sizes * processor.shares_memory
        return np.concatenate([[0], sizes.cumsum()])

    @property
    def full_at(self) -> int:
        """The fewest hot clusters that give the accelerator all of its own."""
        return int(np.flatnonzero(self.held).max(initial=-1)) + 1

    def resident_shares(self, slots: int) -> NDArray[np.float64]:
        """[layers]: the share of the work that the busiest so many of its clusters cover."""
        return self._share_by_layer(self.allowed & (self.allowed.cumsum() <= slots))

    def shares(self, hot: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """[layers]: the share of the work that the accelerator must take, and can."""
        is_hot = np.arange(len(self.held)) < hot
        return self._share_by_layer(is_hot & ~self.on_host), self._share_by_layer(
            is_hot & self.held
        )

    def _share_by_layer(self, kept: NDArray[np.bool_]) -> NDArray[np.float64]:
        # Without a selector, a cluster is computed whether it fires or not.
        work = self._sizes if self._dense else np.diff(self._ranking.coverage)
        part, whole = (
            np.bincount(self._layers, x, self._clustering.layers) for x in (work * kept, work)
        )
        return part / np.maximum(whole, 1e-30)
