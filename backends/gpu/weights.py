"""Puts a model's resident weights on the device."""

from dataclasses import dataclass

from pinfer_tune.backends.gpu.device import Arena, Buffer, Device
from pinfer_tune.backends.gpu.mixers import GpuMixer
from pinfer_tune.backends.gpu.products import Projection, load_projection
from pinfer_tune.backends.gpu.sizes import weights_bytes

from pinfer_tune.hooks.device_host import DeviceJob, WeightReader

_LAYER_VECTORS = (
    *("attention_norm", "attention_norm_bias", "attention_output_norm"),
    *("ffn_norm", "ffn_norm_bias", "ffn_output_norm", "layer_scale"),
    *("router_norm", "selection_bias", "expert_scales"),
    *("gate_bias", "up_bias", "down_bias", "routed_output_norm"),
    *("shared_norm", "shared_output_gate", "shared_output_norm"),
)


@dataclass(frozen=True)
class Weights:
    """Of one layer, or of what follows the last. A vector that the model lacks is None."""

    vectors: dict[str, Buffer | None]
    projections: dict[str, Projection]


def load_weights(
    device: Device, job: DeviceJob, mixers: dict[int, GpuMixer], reader: WeightReader
) -> list[Weights]:
    """For each layer, and then for the head."""
    arena = Arena(device, weights_bytes(job))

    def load(prefix: str, vectors: tuple[str, ...], matrices: dict[str, list[str]]) -> Weights:
        loaded = Weights(
            {name: arena.holding(reader.optional(prefix + name)) for name in vectors}, {}
        )
        for key, names in matrices.items():
            parts = [
                (reader.matrix(prefix + n), reader.optional(f"{prefix}{n}_bias")) for n in names
            ]
            loaded.projections[key] = load_projection(arena, parts)
        return loaded

    layers = []
    for layer, ffn in enumerate(job.model.ffns):
        mixer, matrices = mixers.get(layer), dict[str, list[str]]()
        if mixer:
            matrices |= {"mixer_in": list(mixer.inward), "mixer_out": [mixer.out]}
        if ffn.top_k:
            matrices["router"] = ["router"]
        if ffn.shared_neurons:
            matrices |= {"shared_in": ["shared_gate", "shared_up"], "shared_out": ["shared_down"]}
        layers.append(
            load(f"{layer}.", _LAYER_VECTORS + (mixer.vectors if mixer else ()), matrices)
        )
        for name, values in mixer.constants().items() if mixer else ():
            layers[-1].vectors[name] = arena.holding(values)
    return [*layers, load("", ("norm", "norm_bias"), {"head": ["head"]})]
