"""Where each of the engine's tensors lies in a checkpoint."""

from collections.abc import Iterator

from pinfer_tune.model.architecture import Architecture
from pinfer_tune.model.places import Place, expert_shapes, layer_shapes

_MODULES = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "router": "mlp.gate",
    "gate": "mlp.{expert}gate_proj",
    "up": "mlp.{expert}up_proj",
    "down": "mlp.{expert}down_proj",
}
_OWN_MODULES = {
    "mixtral": {
        "router": "block_sparse_moe.gate",
        "gate": "block_sparse_moe.{expert}w1",
        "up": "block_sparse_moe.{expert}w3",
        "down": "block_sparse_moe.{expert}w2",
    },
    "granitemoe": {"router": "block_sparse_moe.router.layer"},
    "opt": {
        "attention_norm": "self_attn_layer_norm",
        "ffn_norm": "final_layer_norm",
        "out": "self_attn.out_proj",
        "gate": "fc1",  # its bias
        "up": "fc1",
        "down": "fc2",
    },
}
_OPT_FIRST_POSITION = 2


def _stacked_experts(model: Architecture, layer: int) -> Iterator[Place]:
    hidden, neurons, block = model.hidden, model.neurons, f"layers.{layer}.block_sparse_moe"
    inward = f"{block}.input_linear.weight", (model.experts, 2 * neurons, hidden)
    outward = f"{block}.output_linear.weight", (model.experts, hidden, neurons)
    for expert in range(model.experts):
        yield Place(f"{layer}.{expert}.gate", *inward, 2 * expert * neurons)
        yield Place(f"{layer}.{expert}.up", *inward, (2 * expert + 1) * neurons)
        yield Place(f"{layer}.{expert}.down", *outward, expert * hidden)


def _layer(model: Architecture, layer: int) -> Iterator[Place]:
    modules = _MODULES | _OWN_MODULES.get(model.name, {})

    def stored(part: str, expert: int = 0) -> str:
        module = modules[part.removesuffix("_bias")]
        module = module.format(expert=f"experts.{expert}." if model.top_k else "")
        return f"layers.{layer}.{module}.{'bias' if part.endswith('_bias') else 'weight'}"

    for part, shape in layer_shapes(model).items():
        yield Place(f"{layer}.{part}", stored(part), shape)
    if model.name == "granitemoe":
        yield from _stacked_experts(model, layer)
        return
    for expert in range(model.experts):
        for part, shape in expert_shapes(model).items():
            yield Place(f"{layer}.{expert}.{part}", stored(part, expert), shape)


def places(model: Architecture) -> Iterator[Place]:
    """Stored names are without their `model.` and `decoder.`."""
    shape, hidden = model.transformer, model.hidden
    assert shape
    yield Place("embedding", "embed_tokens.weight", (shape.vocab, hidden))
    if not shape.tied_head:
        yield Place("head", "lm_head.weight", (shape.vocab, hidden))
    if model.name == "opt":
        table = (_OPT_FIRST_POSITION + shape.trained_context, hidden)
        yield Place("positions", "embed_positions.weight", table, _OPT_FIRST_POSITION)
        yield Place("norm", "final_layer_norm.weight", (hidden,))
        yield Place("norm_bias", "final_layer_norm.bias", (hidden,))
    else:
        yield Place("norm", "norm.weight", (hidden,))
    for layer in range(model.layers):
        yield from _layer(model, layer)
