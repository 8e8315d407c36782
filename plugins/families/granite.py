"""Granite and its mixture, which scale the embedding, attention, the residual and the logits."""

from pinfer_tune.plugin import Family, GgufFormat, common_defaults

_DEFAULTS = common_defaults() | {
    "attention_bias": False,
    "attention_multiplier": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}
_SCALES = ("attention.scale", "embedding_scale", "residual_scale", "logit_scale")
_USES_ROPE = "rope.scaling.finetuned"

FAMILIES = [
    Family(
        "granite",
        _DEFAULTS,
        gguf=GgufFormat("granite", honours=(*_SCALES, _USES_ROPE), paired_rows=True),
        tokenizer_class_is_fixed=True,
    ),
    Family(
        "granitemoe",
        _DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2},
        # The converter writes False for a model without RoPE, which llama.cpp applies anyway.
        gguf=GgufFormat("granitemoe", honours=_SCALES, only={_USES_ROPE: True}, paired_rows=True),
        modules={
            "ffn": "block_sparse_moe",
            "router": ("{ffn}.router.layer", "{ffn}.router"),
            "stacked_gate_up": ("{ffn}.input_linear", "{ffn}.experts.gate_up_proj"),
            "stacked_down": ("{ffn}.output_linear", "{ffn}.experts.down_proj"),
        },
        tokenizer_class_is_fixed=True,
    ),
]
