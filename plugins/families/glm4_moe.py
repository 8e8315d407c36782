"""GLM-4.5, its Air model and GLM-4.6: DeepSeek's mixture, with RoPE on half of each head."""

from pinfer_tune.plugins.families import _sigmoid_router as mixture

from pinfer_tune.plugin import Family, GgufFormat, ModelSpec, Settings, common_defaults, validate

_DEFAULTS = common_defaults(vocab=151552, neurons=1408, layers=46, heads=96) | {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": False,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": False,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "dense_size": 10944,
    "n_shared_experts": 1,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_mtp_layers": 1,
}


def _adapt(model: ModelSpec, settings: Settings) -> ModelSpec:
    has_norms = validate(bool, settings["use_qk_norm"], "use_qk_norm")
    has_norms = all(settings.get("have_head_norms", [has_norms]))
    model = model.with_mixers(qk_norm="head" if has_norms else None, out_bias=False)
    return mixture.with_sigmoid_router(model, settings)


FAMILIES = [
    Family(
        "glm4_moe",
        _DEFAULTS,
        _adapt,
        GgufFormat(
            "glm4moe",
            settings=mixture.GGUF_SETTINGS,
            defaults=mixture.GGUF_DEFAULTS,
            tensors={"have_head_norms": "attn_q_norm.weight"},
            honours=("rope.dimension_count",),
            only=mixture.GGUF_ONLY,
            modules={"ffn_norm": "post_attention_norm"},
        ),
        renamed=mixture.RENAMED,
        only=mixture.ONLY,
        tokenizer_class_is_fixed=True,
        stop_token=None,
    )
]
