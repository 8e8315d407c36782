"""Qwen1.5-MoE and Qwen2-MoE: a gated shared expert beside the routed ones, and any dense layers."""

from dataclasses import dataclass, replace

from pinfer_tune.plugin import (
    Count,
    Family,
    Ffn,
    GgufFormat,
    ModelSpec,
    Settings,
    Size,
    common_defaults,
    validate,
)

_DEFAULTS = common_defaults(vocab=151936, hidden=2048, neurons=1408, layers=24, heads=16) | {
    "num_key_value_heads": 16,
    "max_position_embeddings": 32768,
    "num_local_experts": 60,
    "num_experts_per_tok": 4,
    "norm_topk_prob": False,
    "qkv_bias": True,
    "dense_size": 5632,
    "shared_expert_intermediate_size": 5632,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}


@dataclass(frozen=True)
class _Own:
    shared_expert_intermediate_size: Size | None  # a GGUF without one means the dense size
    dense_size: Size = 1
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None


def with_shared_expert(model: ModelSpec, settings: Settings) -> ModelSpec:
    own = validate(_Own, settings)
    shared = own.shared_expert_intermediate_size or own.dense_size
    routed = replace(model.main_ffn, shared_neurons=shared, shared_output_gate=True)
    dense = (
        index in (own.mlp_only_layers or ()) or (index + 1) % own.decoder_sparse_step
        for index in range(len(model.layers))
    )
    return model.with_layers("ffn", (Ffn(own.dense_size) if one else routed for one in dense))


def _adapt(model: ModelSpec, settings: Settings) -> ModelSpec:
    has_bias = validate(bool, settings["qkv_bias"], "qkv_bias")
    return with_shared_expert(model.with_mixers(qkv_bias=has_bias), settings)


FAMILIES = [
    Family(
        "qwen2_moe",
        _DEFAULTS,
        _adapt,
        GgufFormat(
            "qwen2moe",
            settings={
                "feed_forward_length": "dense_size",
                "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
            },
            defaults={"shared_expert_intermediate_size": None},
            renormalise=False,
            loses=lambda model: (
                None if all(ffn.top_k for ffn in model.ffns) else "its dense layers"
            ),
        ),
        renamed={
            "intermediate_size": "moe_intermediate_size",
            "dense_size": "intermediate_size",
            "num_local_experts": "num_experts",
        },
        only={"use_sliding_window": False},
        tokenizer_class="Qwen2Tokenizer",
        stop_token=None,
    )
]
