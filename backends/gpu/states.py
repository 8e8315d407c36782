"""The mixers' states for one sequence, on the device."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count

import numpy as np
from pinfer_tune.backends.gpu.device import Buffer, Device, Stream, allocate
from pinfer_tune.backends.gpu.mixers import GpuMixer

from pinfer_tune.model.weight_types import Bytes

_versions = count()


class GpuStates:
    def __init__(
        self, device: Device, stream: Stream, mixers: Mapping[int, GpuMixer], saved: Sequence[int]
    ) -> None:
        self._device, self._stream, self._mixers = device, stream, mixers
        self.layers = {i: allocate(device, mixer.state_bytes(0)) for i, mixer in mixers.items()}
        self._checkpoint = {i: allocate(device, self.layers[i].size) for i in saved if i in mixers}
        self.version = next(_versions)  # a graph holds the buffers' addresses, so it holds this too

    def _resize(self, layer: int, size: int) -> None:
        old, new = self.layers[layer], allocate(self._device, size)
        self._stream.copy(new, old, min(old.size, size))
        self._stream.finish()
        self.version = next(_versions)
        self.layers[layer] = new

    def commit(self, positions: int) -> None:
        for layer, mixer in self._mixers.items():
            if (size := mixer.state_bytes(positions)) > self.layers[layer].size:
                self._resize(layer, size)

    def release(self, positions: int) -> None:
        for layer, mixer in self._mixers.items():
            if (size := mixer.state_bytes(positions)) < self.layers[layer].size:
                self._resize(layer, size)

    def reset(self) -> None:
        for layer, mixer in self._mixers.items():
            if mixer.filled_bytes(0):
                self._stream.zero(self.layers[layer])

    def close(self) -> None:
        self._stream.finish()
        self.layers.clear()
        self._checkpoint.clear()

    def _filled(self, position: int, checkpoint: bool) -> list[tuple[Buffer, int]]:
        parts = [(self.layers[i], one.filled_bytes(position)) for i, one in self._mixers.items()]
        return parts + [(saved, saved.size) for saved in self._checkpoint.values() if checkpoint]

    def content_bytes(self, position: int, *, checkpoint: bool) -> int:
        return sum(size for _, size in self._filled(position, checkpoint))

    def contents(self, position: int, *, checkpoint: bool, to_fill: bool) -> Iterator[Bytes]:
        for buffer, size in self._filled(position, checkpoint):
            part = np.zeros(size, np.uint8)
            if to_fill:
                yield part
                self._stream.upload(buffer, part)
                self._stream.finish()
            else:
                self._stream.download(part, buffer)
                self._stream.finish()
                yield part

    def save_checkpoint(self, layer: int) -> None:
        if saved := self._checkpoint.get(layer):
            self._stream.copy(saved, self.layers[layer], saved.size)

    def restore_checkpoint(self) -> None:
        for layer, saved in self._checkpoint.items():
            self._stream.copy(self.layers[layer], saved, saved.size)
