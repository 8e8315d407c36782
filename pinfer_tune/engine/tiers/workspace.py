"""The loop over layers, where the activations stay on the device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from pinfer_tune.engine.accelerator.activity import now_ns
from pinfer_tune.engine.accelerator.lane import blaming
from pinfer_tune.engine.decoder import AbandonedError
from pinfer_tune.engine.embeddings import Embedding
from pinfer_tune.engine.sequence import Step
from pinfer_tune.engine.tiers.cpu_mixers import CpuMixers, SplitStates
from pinfer_tune.engine.tiers.ffn import TieredFfn
from pinfer_tune.engine.workspace import ModelWorkspace, Parts, batches_of
from pinfer_tune.hooks.device_host import DeviceDecoder, Part
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.errors import InputError, RunError


class DeviceWorkspace(ModelWorkspace):
    ffn: TieredFfn

    def __init__(
        self,
        parts: Parts,
        decoder: DeviceDecoder,
        embedding: Embedding,
        cpu_mixers: CpuMixers | None,
    ) -> None:
        super().__init__(parts, embedding)
        self._decoder, self._cpu = decoder, cpu_mixers
        self._computes = {layer.compute for layer in self.ffn.layers}

    def _blaming(self) -> AbstractContextManager[None]:
        return blaming(self.ffn.params.accelerator, InputError, RunError, AbandonedError)

    def new_states(self) -> SplitStates:
        with self._blaming():
            on_device = self.ffn.memory.backing_off(self._decoder.new_states)
        return SplitStates(on_device, self._cpu.new_states() if self._cpu else None)

    @contextmanager
    def lending_device_memory(self, state_bytes: int) -> Iterator[None]:
        with self._blaming():
            self.ffn.memory.shrink_for(state_bytes)
            yield
            self.ffn.memory.grow()

    def resize_states(self, resize: Callable[[], None]) -> None:
        self.ffn.memory.backing_off(resize)

    def forward(self, step: Step, before_layer: Callable[[], None]) -> None:
        decoder, batches, parts = self._decoder, batches_of(step), list[Part]()
        for batch in batches:
            for states, position, rows in batch.segments:
                parts.append(Part(states.on_device, position, rows, states in batch.saving))
        with self._blaming():
            # An abandoned step may have left work on either side, which writes to the buffers.
            decoder.finish()
            for compute in self._computes:
                compute.wait()
            count = self._embed(step)
            self.ffn.begin(step)
            decoder.begin(parts)
            for layer in self._layers:
                before_layer()
                if self._cpu and layer in self._cpu.layers:
                    decoder.read_residual()
                    self._cpu.mix(layer, batches, count)
                    decoder.write_residual(layer)
                else:
                    decoder.mix(layer)
                self.ffn.run(layer, step)
        self._waiting(decoder.finish)

    def _waiting(self, call: Callable[[], None]) -> None:
        assert self.ffn.activity
        started = now_ns()
        with self._blaming():
            call()
        self.ffn.activity.totals.waited_ns += now_ns() - started

    def _fill_logits(self, rows: range, out: Floats) -> None:
        self._waiting(partial(self._decoder.logits, rows, out))
