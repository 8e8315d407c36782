"""Mistral; Mixtral, its mixture; and Bamboo, which has a ReLU on both gate and up."""

from pinfer_tune.plugin import Family, common_defaults

_DEFAULTS = common_defaults(neurons=14336) | {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_MIXTRAL = {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
MIXTRAL_MODULES: dict[str, str | tuple[str, ...]] = {
    "ffn": ("block_sparse_moe", "mlp"),
    "gate": "{ffn}.{expert}w1",
    "up": "{ffn}.{expert}w3",
    "down": "{ffn}.{expert}w2",
}

FAMILIES = [
    Family(
        "mistral", _DEFAULTS | {"layer_types": None}, gguf="llama", tokenizer_class_is_fixed=True
    ),
    Family(
        "mixtral",
        _DEFAULTS | _MIXTRAL,
        gguf="llama",
        aliases={"num_local_experts": "num_experts"},
        modules=MIXTRAL_MODULES,
        tokenizer_class_is_fixed=True,
    ),
    Family("bamboo", _DEFAULTS, gguf="llama", activations={"relu": "drelu"}),
]
