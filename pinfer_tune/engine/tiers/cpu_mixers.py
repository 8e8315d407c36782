"""The mixers that stay on the CPU, and a sequence's states on both sides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pinfer_tune.engine.device_plan import DevicePlan
from pinfer_tune.engine.workspace import Batch
from pinfer_tune.hooks.host import Buffers, Host, MixerStates, ResidentWeights
from pinfer_tune.model.blocks import Matrix, pack_panels
from pinfer_tune.model.weight_types import Bytes, Floats


@dataclass(frozen=True)
class _Renumbered:
    """The weights of DevicePlan.cpu_model. Its head is never run."""

    weights: ResidentWeights
    layers: Sequence[int]
    hidden: int

    def _name(self, name: str) -> str:
        layer, _, part = name.rpartition(".")
        return f"{self.layers[int(layer)]}.{part}" if layer else name

    def __contains__(self, name: str) -> bool:
        return self._name(name) in self.weights

    def matrix(self, name: str) -> Matrix:
        if name != "head":
            return self.weights.matrix(self._name(name))
        zeros = pack_panels(np.zeros((1, self.hidden), np.float32), "f16")
        return Matrix(zeros.ravel(), "f16", 1, self.hidden)

    def vector(self, name: str) -> Floats:
        return self.weights.vector(self._name(name))

    def optional(self, name: str) -> Floats | None:
        return self.weights.optional(self._name(name))


class SplitStates:
    def __init__(self, on_device: MixerStates, on_cpu: MixerStates | None) -> None:
        self.on_device, self.on_cpu = on_device, on_cpu
        self._both = [on_device, on_cpu] if on_cpu else [on_device]

    def commit(self, positions: int) -> None:
        for states in self._both:
            states.commit(positions)

    def release(self, positions: int) -> None:
        for states in self._both:
            states.release(positions)

    def reset(self) -> None:
        for states in self._both:
            states.reset()

    def close(self) -> None:
        for states in self._both:
            states.close()

    def content_bytes(self, position: int, *, checkpoint: bool) -> int:
        return sum(states.content_bytes(position, checkpoint=checkpoint) for states in self._both)

    def contents(self, position: int, *, checkpoint: bool, to_fill: bool) -> Iterator[Bytes]:
        for states in self._both:
            yield from states.contents(position, checkpoint=checkpoint, to_fill=to_fill)

    def save_checkpoint(self, layer: int) -> None:
        raise TypeError("each side saves its own")

    def restore_checkpoint(self) -> None:
        for states in self._both:
            states.restore_checkpoint()


class CpuMixers:
    def __init__(
        self, host: Host, plan: DevicePlan, weights: ResidentWeights, buffers: Buffers, threads: int
    ) -> None:
        assert plan.cpu_model
        self.layers = sorted(plan.job.cpu_mixers)
        own = _Renumbered(weights, self.layers, plan.cpu_model.hidden)
        self._decoder = host.decoder(plan.cpu_model, own, buffers, plan.job.context, threads)
        self.new_states = self._decoder.new_states

    def mix(self, layer: int, batches: Sequence[Batch], tokens: int) -> None:
        """Adds the mixer's output to the residual in the buffers. The states are SplitStates."""
        own = self.layers.index(layer)
        self._decoder.begin(tokens)
        for batch in batches:
            self._decoder.mix(
                own, [one._replace(states=one.states.on_cpu) for one in batch.segments]
            )
            for states in batch.saving:
                states.on_cpu.save_checkpoint(own)
        self._decoder.add_mixer(own, tokens)
