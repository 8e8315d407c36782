"""Where each of the engine's tensors lies in a checkpoint."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from pinfer_tune.hooks.family import Family
from pinfer_tune.model.places import Place, Shape, layer_shapes, stacked_experts
from pinfer_tune.model.spec import ModelSpec

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

# The usual names, which a family may replace. {expert} is empty in a dense layer.
_MODULES = {
    "norm": "norm",
    "positions": "embed_positions",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "attention_output_norm": "post_self_attn_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn": "mlp",
    "router": "{ffn}.gate",
    "gate": "{ffn}.{expert}gate_proj",
    "up": "{ffn}.{expert}up_proj",
    "down": "{ffn}.{expert}down_proj",
    "stacked_gate_up": "{ffn}.experts.gate_up_proj",  # all of a layer's experts in two tensors
    "stacked_down": "{ffn}.experts.down_proj",
    "shared_gate": "{ffn}.shared_expert.gate_proj",
    "shared_up": "{ffn}.shared_expert.up_proj",
    "shared_down": "{ffn}.shared_expert.down_proj",
    "shared_output_gate": "{ffn}.shared_expert_gate",
    "ffn_output_norm": "post_feedforward_layernorm",
}


@dataclass(frozen=True)
class _Names:
    family: Family
    stored: Container[str]
    prefix: str = ""

    def _modules(self, part: str) -> tuple[str, ...]:
        named = self.family.modules.get(part) or _MODULES[part]
        return (named,) if isinstance(named, str) else named

    def find(self, part: str, expert: str = "") -> str:
        """The first name that the checkpoint has, or else the one to report as missing."""
        endings = (".bias",) if part.endswith("_bias") else (".weight", "")
        names = [
            self.prefix + module.format(ffn=ffn, expert=expert) + ending
            for ffn in self._modules("ffn")
            for module in self._modules(part.removesuffix("_bias"))
            for ending in endings
        ]
        return next((name for name in names if name in self.stored), names[0])

    def place(self, name: str, part: str, shape: Shape) -> Place:
        added = self.family.added_to_norms if part.endswith("norm") else 0
        return Place(name, self.find(part), shape, added=added)


def _layer(model: ModelSpec, layer: int, names: _Names) -> Iterator[Place]:
    for part, shape in layer_shapes(model, layer).items():
        yield names.place(f"{layer}.{part}", part, shape)
    ffn, gate_up = model.ffns[layer], names.find("stacked_gate_up")
    if ffn.top_k and (gate_up in names.stored or "stacked_gate_up" in names.family.modules):
        yield from stacked_experts(model, layer, gate_up, names.find("stacked_down"))
        return
    for expert in range(ffn.experts):
        for part, shape in model.expert_matrices(layer).items():
            stored = names.find(part, f"experts.{expert}." if ffn.top_k else "")
            yield Place(f"{layer}.{expert}.{part}", stored, shape)


def places(family: Family, model: ModelSpec, stored: Container[str]) -> Iterator[Place]:
    """`stored` has the checkpoint's own names, without their `model.` and `decoder.`."""
    shape, hidden, names = model.transformer, model.hidden, _Names(family, stored)
    assert shape
    head_alone = shape.tied_head and EMBEDDING not in stored and HEAD in stored
    yield Place("embedding", HEAD if head_alone else EMBEDDING, (shape.vocab, hidden))
    if not shape.tied_head:
        yield Place("head", HEAD, (shape.vocab, hidden))
    if shape.learned_positions:
        table = (family.first_position + shape.trained_context, hidden)
        yield Place("positions", names.find("positions"), table, family.first_position)
    for name in ("norm", "norm_bias") if shape.layer_norm else ("norm",):
        yield names.place(name, name, (hidden,))
    for layer in range(len(model.layers)):
        yield from _layer(model, layer, _Names(family, stored, f"layers.{layer}."))
