"""Where each of the engine's tensors lies in a checkpoint."""

from collections.abc import Container, Iterator

from pinfer_tune.model.places import Place, expert_shapes, layer_shapes, stacked_experts
from pinfer_tune.model.spec import ModelSpec

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

_MODULES = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "router": "{ffn}.gate",
    "gate": "{ffn}.{expert}gate_proj",
    "up": "{ffn}.{expert}up_proj",
    "down": "{ffn}.{expert}down_proj",
}
_OWN_MODULES = {
    "mixtral": {"gate": "{ffn}.{expert}w1", "up": "{ffn}.{expert}w3", "down": "{ffn}.{expert}w2"},
    "granitemoe": {"router": "{ffn}.router.layer"},
    "opt": {
        "attention_norm": "self_attn_layer_norm",
        "ffn_norm": "final_layer_norm",
        "out": "self_attn.out_proj",
        "gate": "fc1",  # its bias
        "up": "fc1",
        "down": "fc2",
    },
}
# All of a layer's experts in two tensors: transformers 5's layout, and Granite's older names.
_STACKED = ("experts.gate_up_proj", "experts.down_proj")
_GRANITE_STACKED = ("input_linear.weight", "output_linear.weight")
_OPT_FIRST_POSITION = 2


def _layer(model: ModelSpec, layer: int, stored: Container[str]) -> Iterator[Place]:
    modules, prefix = _MODULES | _OWN_MODULES.get(model.name, {}), f"layers.{layer}"
    ffn = "block_sparse_moe" if model.name in ("mixtral", "granitemoe") else "mlp"
    # transformers 5 renamed these two, and saves either name.
    if model.name == "mixtral" and f"{prefix}.mlp.gate.weight" in stored:
        ffn = "mlp"
    if model.name == "granitemoe" and f"{prefix}.{ffn}.router.weight" in stored:
        modules["router"] = "{ffn}.router"

    def stored_name(part: str, expert: int = 0) -> str:
        module = modules[part.removesuffix("_bias")]
        module = module.format(ffn=ffn, expert=f"experts.{expert}." if model.top_k else "")
        return f"{prefix}.{module}.{'bias' if part.endswith('_bias') else 'weight'}"

    for part, shape in layer_shapes(model).items():
        yield Place(f"{layer}.{part}", stored_name(part), shape)
    stacked = model.top_k and f"{prefix}.{ffn}.{_STACKED[0]}" in stored
    if stacked or model.name == "granitemoe":
        gate_up, down = (f"{prefix}.{ffn}.{n}" for n in (_STACKED if stacked else _GRANITE_STACKED))
        yield from stacked_experts(model, layer, gate_up, down)
        return
    for expert in range(model.experts):
        for part, shape in expert_shapes(model).items():
            yield Place(f"{layer}.{expert}.{part}", stored_name(part, expert), shape)


def places(model: ModelSpec, stored: Container[str]) -> Iterator[Place]:
    """`stored` has the checkpoint's own names, without their `model.` and `decoder.`."""
    shape, hidden = model.transformer, model.hidden
    assert shape
    head_alone = shape.tied_head and EMBEDDING not in stored and HEAD in stored
    yield Place("embedding", HEAD if head_alone else EMBEDDING, (shape.vocab, hidden))
    if not shape.tied_head:
        yield Place("head", HEAD, (shape.vocab, hidden))
    if model.name == "opt":
        table = (_OPT_FIRST_POSITION + shape.trained_context, hidden)
        yield Place("positions", "embed_positions.weight", table, _OPT_FIRST_POSITION)
        yield Place("norm", "final_layer_norm.weight", (hidden,))
        yield Place("norm_bias", "final_layer_norm.bias", (hidden,))
    else:
        yield Place("norm", "norm.weight", (hidden,))
    for layer in range(model.layers):
        yield from _layer(model, layer, stored)
