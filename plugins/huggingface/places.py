"""Where each of the engine's tensors lies in a checkpoint."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pinfer_tune.hooks.family import Family
from pinfer_tune.model.attention import Attention
from pinfer_tune.model.layer_places import DELTA_QKV, LayerPlaces, head_places
from pinfer_tune.model.places import Place, fused, stacked_experts
from pinfer_tune.model.spec import ModelSpec

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

_SHARED = ("{ffn}.shared_expert", "{ffn}.shared_experts")
_STREAM_MODULES = {
    "attention": "attn_hyper_connection",
    "ffn": "mlp_hyper_connection",
    "head": "hyper_connection_mixer",
}
_STREAM_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "strength": "block_inject_weight",
}
# The usual names, which a family may replace. {expert} is empty in a dense layer.
_MODULES: dict[str, str | tuple[str, ...]] = {
    "norm": "norm",
    "positions": "embed_positions",
    "attention_norm": "input_layernorm",
    "attention_output_norm": "post_self_attn_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_output_norm": "post_feedforward_layernorm",
    "layer_scale": "layer_scalar",
    # Attention
    "qkv": "self_attn.qkv_proj",
    "query": "self_attn.q_proj",
    "output_gate": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "sinks": "self_attn.sinks",
    **dict.fromkeys(("index_query", "index_key"), "self_attn.indexer.index_qk_proj"),
    "index_query_norm": "self_attn.indexer.q_layernorm",
    "index_key_norm": "self_attn.indexer.k_layernorm",
    # Latent attention
    "query_down": "self_attn.q_a_proj",
    "query_down_norm": "self_attn.q_a_layernorm",
    "query_up": "self_attn.q_b_proj",
    "latent": "self_attn.kv_a_proj_with_mqa",
    "latent_norm": "self_attn.kv_a_layernorm",
    **dict.fromkeys(("key_up", "value_up"), "self_attn.kv_b_proj"),
    # Gated DeltaNet
    **dict.fromkeys(DELTA_QKV, "linear_attn.in_proj_qkv"),
    "linear_gate": "linear_attn.in_proj_z",
    "linear_strength": "linear_attn.in_proj_b",
    "linear_decay": "linear_attn.in_proj_a",
    "linear_qkv_gate": "linear_attn.in_proj_qkvz",
    "linear_strength_decay": "linear_attn.in_proj_ba",
    "linear_convolution": "linear_attn.conv1d",
    "linear_rates": "linear_attn.A_log",
    "linear_decay_bias": "linear_attn.dt_bias",
    "linear_norm": "linear_attn.norm",
    "linear_out": "linear_attn.out_proj",
    # Several streams, and n-grams
    **{
        f"{block}_streams_{part}": f"{module}.{name}"
        for block, module in _STREAM_MODULES.items()
        for part, name in _STREAM_PARTS.items()
    },
    "ngram_table": "ple.ple_embedding.ngram_embedding",
    "ngram_key": "ple.key_proj",
    "ngram_value": "ple.value_proj",
    "ngram_key_norm": "ple.norm_key",
    "ngram_query_norm": "ple.norm_query",
    "ngram_convolution_norm": "ple.norm_conv",
    "ngram_convolution": "ple.conv1d",
    # The FFN
    "ffn": "mlp",
    "router": "{ffn}.gate",
    "selection_bias": ("{ffn}.gate.e_score_correction_bias", "{ffn}.e_score_correction_bias"),
    "router_norm": "router.scale",
    "expert_scales": "router.per_expert_scale",
    "gate": "{ffn}.{expert}gate_proj",
    "up": "{ffn}.{expert}up_proj",
    "down": "{ffn}.{expert}down_proj",
    "gate_up": "{ffn}.gate_up_proj",  # of a dense layer
    "stacked_gate_up": "{ffn}.experts.gate_up_proj",  # all of a layer's experts in two tensors
    "stacked_down": "{ffn}.experts.down_proj",
    **{
        f"shared_{part}": tuple(f"{name}.{part}_proj" for name in _SHARED)
        for part in ("gate", "up", "down")
    },
    "shared_output_gate": "{ffn}.shared_expert_gate",
    "shared_norm": "pre_feedforward_layernorm",
    "shared_output_norm": "post_feedforward_layernorm_1",
    "routed_output_norm": "post_feedforward_layernorm_2",
}
_MXFP4_ENDING = "_blocks"


@dataclass(frozen=True)
class _Names:
    family: Family
    stored: Container[str]
    prefix: str = ""

    def _modules(self, part: str) -> tuple[str, ...]:
        named = self.family.modules.get(part) or _MODULES.get(part, ())
        return (named,) if isinstance(named, str) else named

    def find(self, part: str, expert: str = "") -> str:
        """The first name that the checkpoint has, or else the one to report as missing."""
        modules = self._modules(part)
        endings = (".weight", "", _MXFP4_ENDING) if modules else (".bias",)
        names = [
            self.prefix + module.format(ffn=ffn, expert=expert) + ending
            for ffn in self._modules("ffn")
            for module in modules or self._modules(part.removesuffix("_bias"))
            for ending in endings
        ]
        return next((name for name in names if name in self.stored), names[0])

    def with_norm_offset(self, part: str, place: Place) -> Place:
        added = np.float32(self.family.added_to_norms)
        if not added or not part.endswith("norm") or part == "linear_norm":
            return place
        convert = place.convert or (lambda weights: weights)
        return replace(place, convert=lambda weights: convert(weights + added))


def _layer(model: ModelSpec, layer: int, names: _Names) -> Iterator[Place]:
    """All but the matrices of the streamed experts."""
    found, ffn = LayerPlaces(model, layer, names.stored, names.find), model.ffns[layer]
    found.fuse("qkv", ("query", "key", "value"))
    if isinstance(found.mixer, Attention):
        found.fuse("query", ("query", "output_gate"), found.mixer.heads)
    found.fuse("index_query", ("index_query", "index_key"))
    found.fuse_keys_and_values("key_up")
    found.fuse("linear_query", DELTA_QKV)
    found.fuse_grouped_delta_net("linear_qkv_gate", "linear_strength_decay")
    found.change("linear_rates", convert=lambda logs: -np.exp(logs))
    if ffn.expert_biases:
        inward = {"stored": _biases_of(names, "stacked_gate_up"), "run": 1, "stride": 2}
        for first, part in enumerate(("gate_bias", "up_bias")):
            found.change(part, shape=(ffn.experts, 2 * ffn.neurons), first_row=first, **inward)
        stored = _biases_of(names, "stacked_down")
        found.change("down_bias", stored=stored, shape=(ffn.experts, model.hidden))
    return (names.with_norm_offset(part, place) for part, place in found.items())


def _biases_of(names: _Names, stack: str) -> str:
    return names.find(stack).removesuffix(".weight").removesuffix(_MXFP4_ENDING) + "_bias"


def _alternating_experts(model: ModelSpec, layer: int, gate_up: str, down: str) -> Iterator[Place]:
    """gpt-oss's stacks, where gate and up alternate. Unless they are MXFP4, they are transposed."""
    for place in stacked_experts(model, layer, gate_up, down):
        experts, rows, cols = place.shape
        if place.stored == gate_up:
            start, is_up = place.first_row // rows * rows, place.name.endswith("up")
            place = replace(place, first_row=start + is_up, run=1, stride=2)
        if not place.stored.endswith(_MXFP4_ENDING):
            place = replace(place, shape=(experts, cols, rows), transposed_rows=cols)
        yield place


def _experts(model: ModelSpec, layer: int, names: _Names) -> Iterator[Place]:
    ffn, gate_up = model.ffns[layer], names.find("stacked_gate_up")
    if ffn.top_k and (gate_up in names.stored or "stacked_gate_up" in names.family.modules):
        stacked = _alternating_experts if ffn.expert_biases else stacked_experts
        yield from stacked(model, layer, gate_up, names.find("stacked_down"))
        return
    shapes = model.expert_matrices(layer)
    if not ffn.top_k and model.gated and (gate_up := names.find("gate_up")) in names.stored:
        yield from fused(
            gate_up, {f"{layer}.0.{part}": shapes.pop(part) for part in ("gate", "up")}
        )
    for expert in range(ffn.experts):
        for part, shape in shapes.items():
            stored = names.find(part, f"experts.{expert}." if ffn.top_k else "")
            yield Place(f"{layer}.{expert}.{part}", stored, shape)


def places(family: Family, model: ModelSpec, stored: Container[str]) -> Iterator[Place]:
    """`stored` has the checkpoint's own names, without those of the modules around the layers."""
    shape, hidden, names = model.transformer, model.hidden, _Names(family, stored)
    assert shape
    head_alone = shape.tied_head and EMBEDDING not in stored and HEAD in stored
    yield Place("embedding", HEAD if head_alone else EMBEDDING, (shape.vocab, hidden))
    if not shape.tied_head:
        yield Place("head", HEAD, (shape.vocab, hidden))
    if shape.learned_positions:
        table = (family.first_position + shape.trained_context, hidden)
        yield Place("positions", names.find("positions"), table, family.first_position)
    for place in head_places(model, names.find):
        yield names.with_norm_offset(place.name, place)
    for layer in range(len(model.layers)):
        names = _Names(family, stored, f"layers.{layer}.")
        yield from _layer(model, layer, names)
        yield from _experts(model, layer, names)
