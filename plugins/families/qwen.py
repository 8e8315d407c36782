"""Qwen2, which has biases on Q, K and V; Qwen3 and its mixture, which normalise Q and K."""

from pinfer_tune.plugin import Family, GgufFormat, ModelSpec, Settings, common_defaults

_WINDOW = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}
_DENSE = (
    common_defaults(vocab=151936, neurons=22016)
    | _WINDOW
    | {"num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None}
)
_MIXTURE = {
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "attention_bias": False,
    "num_key_value_heads": 4,
    "norm_topk_prob": False,
}


def _with_head_norms(model: ModelSpec, settings: Settings) -> ModelSpec:
    return model.with_mixers(qk_norm="head")


FAMILIES = [
    Family(
        "qwen2",
        _DENSE,
        lambda model, settings: model.with_mixers(qkv_bias=True),
        GgufFormat("qwen2"),
        tokenizer_class="Qwen2Tokenizer",
        tokenizer_class_is_fixed=True,
        stop_token=None,
    ),
    Family(
        "qwen3",
        _DENSE | {"attention_bias": False, "head_dim": 128},
        _with_head_norms,
        GgufFormat("qwen3"),
        tokenizer_class="Qwen2Tokenizer",
        stop_token=None,
    ),
    Family(
        "qwen3_moe",
        common_defaults(vocab=151936, hidden=2048, neurons=768, layers=24) | _WINDOW | _MIXTURE,
        _with_head_norms,
        GgufFormat("qwen3moe"),
        renamed={"intermediate_size": "moe_intermediate_size"},
        aliases={"num_local_experts": "num_experts"},
        only={"mlp_only_layers": [], "decoder_sparse_step": 1},
        tokenizer_class="Qwen2Tokenizer",
        stop_token=None,
    ),
]
