"""Sends a layer's misses through the device: one wave is computed while the next is copied."""

from pinfer_tune.hooks.device_host import Copied, DeviceDecoder, DeviceSlots
from pinfer_tune.model.weight_types import Bytes


class Waves:
    """Each of two waves has `size` slots, which are the device's first."""

    def __init__(self, decoder: DeviceDecoder, slots: DeviceSlots, size: int) -> None:
        self._decoder, self._slots, self.size = decoder, slots, size
        self._computed: list[Copied | None] = [None, None]  # the end of each wave's last use
        self._turn = self._layer = 0
        self._wave: dict[int, int] = {}  # slots, by cluster

    def begin(self, layer: int) -> None:
        self._layer = layer
        self._wave.clear()

    def add(self, cluster: int, records: Bytes, slot: int | None) -> None:
        """`slot` is for a cluster that the cache keeps."""
        if len(self._wave) == self.size:
            self.launch()
        if slot is None:
            slot = self._turn * self.size + len(self._wave)
            if computed := self._computed[self._turn]:
                self._slots.hold_until(computed)
                self._computed[self._turn] = None
        self._slots.upload(slot, records)
        self._wave[cluster] = slot

    def launch(self) -> None:
        if self._wave:
            computed = self._decoder.add_experts(self._layer, self._wave, self._slots.mark())
            self._computed[self._turn] = computed
            self._next()

    def finish(self) -> None:
        """Launches the layer's last. Its slots are not used again before the next routing."""
        if self._wave:
            self._decoder.add_last_experts(self._layer, self._wave, self._slots.mark())
            self._next()

    def _next(self) -> None:
        self._wave.clear()
        self._turn = 1 - self._turn

    def wait(self) -> None:
        """For the last call to `launch`."""
        if computed := self._computed[1 - self._turn]:
            computed.wait()
