"""What lies where when a whole token runs on an accelerator, known before anything is loaded."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from pinfer_tune.engine.clusters import Clustering
from pinfer_tune.engine.knobs import Params
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.device_host import DeviceJob, DeviceNeeds
from pinfer_tune.model.blocks import matrix_bytes
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import WEIGHT_TYPES, Quant
from pinfer_tune.store.layout import Packing, Tensor, widened_type
from pinfer_tune.system.units import MIB, round_up

_SLOT_ALIGNMENT = 256
_WAVE_BYTES = 32 * MIB  # of clusters that are computed while as many more are copied
_WIDENING_BYTES = 8 * MIB  # of temporaries
DRIVER_RESERVE_BYTES = 256 * MIB  # of the free memory, for kernels and graphs that come later
LOADING_BYTES = 32 * MIB  # of clusters that pass through the host at a time


def device_slot_bytes(clustering: Clustering) -> int:
    sizes = (x.bytes_of(min(clustering.neurons, x.expert_neurons)) for x in set(clustering.layouts))
    return round_up(max(sizes), _SLOT_ALIGNMENT)


def _quants(packing: Packing) -> dict[str, Quant]:
    """A rare type is widened on its way to the device."""
    kinds = {name: tensor.kind for name, tensor in packing.tensors.items()}
    kinds |= {part: kinds[whole] for part, (whole, _, _) in packing.fused_parts.items()}
    return {name: widened_type(kind) for name, kind in kinds.items() if kind in WEIGHT_TYPES}


@dataclass(frozen=True)
class DevicePlan:
    """It depends on no knob but those of `key`, so the slots' bytes are not in it."""

    packing: Packing
    clustering: Clustering
    job: DeviceJob
    needs: DeviceNeeds
    cpu_layers: frozenset[int]

    @staticmethod
    def key(params: Params) -> tuple[object, ...]:
        sizes = params.cluster_size, params.chunk_size
        return params.accelerator, *sizes, params.cpu_layers, params.kv_type

    @classmethod
    def of(cls, packing: Packing, params: Params, context: int) -> Self:
        model = packing.model.with_kv_type(params.kv_type)
        host = registry.device_host(params.accelerator)
        assert host
        clustering = Clustering(packing.layouts, params.cluster_size)
        cpu_layers = frozenset(params.layers_in("cpu_layers", len(model.layers)))
        lacking = {layer for layer, mixer in enumerate(model.mixers) if not host.has_mixer(mixer)}
        sizes = clustering.neurons, context, min(params.chunk_size, context)
        job = DeviceJob(model, packing.layouts, _quants(packing), cpu_layers | lacking, *sizes)
        return cls(packing, clustering, job, host.needs(job), cpu_layers)

    @cached_property
    def slot_bytes(self) -> int:
        return device_slot_bytes(self.clustering)

    @cached_property
    def wave_slots(self) -> int:
        """Clusters that the cache does not keep pass through two waves of slots, in turn."""
        return min(
            max(_WAVE_BYTES // self.slot_bytes, 1), math.ceil(max(self.clustering.per_layer) / 2)
        )

    @property
    def passing_slots(self) -> int:
        """Of both waves. They are the device's first."""
        return 2 * self.wave_slots

    @cached_property
    def clusters(self) -> int:
        """Those that the device may hold."""
        counts = enumerate(self.clustering.per_layer)
        return sum(count for layer, count in counts if layer not in self.cpu_layers)

    @property
    def state_bytes(self) -> int:
        return self.needs.state_bytes(self.job.context)

    @property
    def scratch_bytes(self) -> int:
        return self.needs.scratch_bytes + self.passing_slots * self.slot_bytes

    @property
    def fixed_bytes(self) -> int:
        """All that it takes of --vram beside `vram_size`."""
        return self.needs.weights_bytes + self.state_bytes + self.scratch_bytes

    @cached_property
    def cpu_model(self) -> ModelSpec | None:
        """Just the mixers that stay on the CPU, as a model whose FFNs are never run."""
        model = self.job.model
        layers = [replace(model.layers[i], ffn=Ffn(1)) for i in sorted(self.job.cpu_mixers)]
        return replace(model, layers=tuple(layers)).with_transformer(vocab=1) if layers else None

    @cached_property
    def host_tensors(self) -> dict[str, Tensor]:
        """The vectors, the routers for guessing, the CPU's mixers, and a tied head for its rows."""
        shape, kept = self.job.model.transformer, {}
        assert shape
        for name, tensor in self.packing.resident("dense").items():
            layer, _, part = name.rpartition(".")
            if name == "head":
                stays = shape.tied_head
            elif tensor.kind in WEIGHT_TYPES and part != "router":
                stays = int(layer) in self.job.cpu_mixers and not part.startswith("shared_")
            else:
                stays = True
            if stays:
                kept[name] = tensor
        return kept

    @cached_property
    def host_weights_bytes(self) -> int:
        return sum(tensor.paged_bytes for tensor in self.host_tensors.values())

    @cached_property
    def passing_bytes(self) -> int:
        """The most that the host holds only on its way to the device."""
        by_layer = Counter[str]()
        for name, tensor in self.packing.resident("dense").items():
            size = tensor.paged_bytes * (name not in self.host_tensors)
            if (quant := self.job.quants.get(name)) and quant != tensor.kind:
                size += matrix_bytes(quant, tensor.rows, tensor.cols) + _WIDENING_BYTES
            by_layer[name.rpartition(".")[0]] += size
        largest_layer = max(layout.layer_bytes for layout in self.packing.layouts)
        return max([min(LOADING_BYTES + self.slot_bytes, largest_layer), *by_layer.values()])
