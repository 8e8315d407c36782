"""Sends a layer's misses through the device: one wave is computed while the next is copied."""

import numpy as np

from pinfer_tune.engine.clusters import Ints
from pinfer_tune.hooks.device_host import Copied, DeviceDecoder, DeviceSlots
from pinfer_tune.model.weight_types import Bytes


class Waves:
    """Each of two waves has `size` slots, which are the device's first."""

    def __init__(self, decoder: DeviceDecoder, slots: DeviceSlots, size: int) -> None:
        self._decoder, self._slots, self._size = decoder, slots, size
        self._computed: list[Copied | None] = [None, None]  # the end of each wave's last use
        self._turn = self._layer = self._clusters = 0
        self._wave: dict[int, int] = {}  # slots, by cluster

    def begin(self, layer: int, clusters: int) -> None:
        self._layer, self._clusters = layer, clusters
        self._wave.clear()

    def add(self, cluster: int, records: Bytes, slot: int | None) -> None:
        """`slot` is for a cluster that the cache keeps."""
        if slot is None:
            slot = self._turn * self._size + len(self._wave)
            if computed := self._computed[self._turn]:
                self._slots.hold_until(computed)
        self._slots.upload(slot, records)
        self._wave[cluster] = slot
        if len(self._wave) == self._size:
            self.launch()

    def launch(self) -> None:
        if not self._wave:
            return
        table: Ints = np.full(self._clusters, -1)
        table[list(self._wave)] = list(self._wave.values())
        self._computed[self._turn] = self._decoder.add_experts(
            self._layer, table, self._slots.mark()
        )
        self._wave.clear()
        self._turn = 1 - self._turn

    def wait(self) -> None:
        if computed := self._computed[1 - self._turn]:
            computed.wait()
