"""Serves one token's misses where they are whole experts that the host has pinned.

That is most of decoding, and the device waits for every microsecond of it. So all that can be is
done beforehand, on a guess, while the device is still running the layer's mixer.
"""

from dataclasses import dataclass

import numpy as np

from pinfer_tune.engine.accelerator.activity import now_ns
from pinfer_tune.engine.ffn import FfnLayer
from pinfer_tune.engine.tiers.memory import DeviceMemory
from pinfer_tune.engine.tiers.share import MissShare
from pinfer_tune.engine.tiers.waves import Waves
from pinfer_tune.hooks.backend import Clusters
from pinfer_tune.hooks.device_host import DeviceDecoder
from pinfer_tune.hooks.host import Norm


@dataclass(frozen=True)
class PinnedLayer:
    ffn: FfnLayer
    norm: Norm
    clusters: Clusters  # each expert's, as the CPU's backend takes it
    expert_bytes: int


class OneToken:
    def __init__(
        self,
        decoder: DeviceDecoder,
        memory: DeviceMemory,
        waves: Waves,
        share: MissShare,
        layers: dict[int, PinnedLayer],
    ) -> None:
        self._decoder, self._memory, self._waves, self._share = decoder, memory, waves, share
        self.layers, self._cache = layers, memory.cache
        self._normed, self._inputs = decoder.buffers.normed[0], decoder.buffers.ffn_inputs[0]
        self._unscored: tuple[int, list[int]] | None = None
        self.routed_ns = 0  # when the last layer's report came

    def score(self) -> None:
        """Tells the cache of the last layer's experts."""
        if self._unscored:
            (layer, experts), self._unscored = self._unscored, None
            self._cache.use(layer, np.array(experts), 1)

    def _send(self, layer: int, expert: int, slot: int | None, *, is_for_wave: bool = True) -> None:
        own = self.layers[layer]
        handle, offset = own.clusters.item(expert, 0), own.clusters.item(expert, 1)
        records = self._memory.records(layer, handle, offset, own.expert_bytes)
        if is_for_wave:
            self._waves.add(expert, records, slot)
        elif slot is not None:
            self._memory.slots.upload(slot, records)
        if slot is not None:
            self._cache.fill(layer, expert, slot)

    def _send_guesses(self, layer: int) -> tuple[list[int], dict[int, int]]:
        """Returns the experts that are on their way, and slots for others that the cache takes."""
        slot_of = self._cache.slots[layer].item
        missing = [expert for expert in self._decoder.guesses() if slot_of(expert) < 0]
        if not missing:
            return [], {}
        count = min(self._share.for_one_token(len(missing), is_early=True), self._waves.size - 1)
        kept = self._cache.admit(layer, missing, max(count, 1), is_prompt=False)
        missing.sort(key=kept.__contains__, reverse=True)
        for expert in missing[:count]:
            self._send(layer, expert, kept.pop(expert, None))
        return missing[:count], kept

    def serve(self, layer: int) -> tuple[int, int]:
        """Returns the number of misses, and how many of them the CPU computed."""
        self._waves.begin(layer)
        sent, kept = self._send_guesses(layer)
        self.score()
        self._share.next_is_probe()

        slot_of = self._cache.slots[layer].item
        weights = dict[int, float](self._decoder.choices()[0].tolist())
        self.routed_ns = now_ns()
        missing = [expert for expert in weights if slot_of(expert) < 0]
        left = [expert for expert in missing if expert not in sent]
        for _ in range(min(self._share.for_one_token(len(missing)) - len(sent), len(left))):
            self._send(layer, expert := left.pop(), kept.pop(expert, None))
        self._waves.finish()
        for expert, slot in kept.items():
            self._send(layer, expert, slot, is_for_wave=False)
        if left:
            self._compute(self.layers[layer], left, weights)
        self._unscored = layer, list(weights)
        return len(missing), len(left)

    def _compute(self, layer: PinnedLayer, experts: list[int], weights: dict[int, float]) -> None:
        task, compute, norm = layer.ffn.task, layer.ffn.compute, layer.norm
        assert norm.weights is not None
        np.multiply(self._normed, norm.weights, self._inputs)
        if norm.bias is not None:
            self._inputs += norm.bias
        task.tokens = 1
        for expert in experts:
            task.scales[0, expert] = weights[expert]
        compute.submit(task, layer.clusters.take(experts, axis=0))
        compute.wait()
