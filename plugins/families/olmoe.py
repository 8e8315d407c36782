"""OLMoE, which normalises all the heads of Q, and of K, together."""

from pinfer_tune.plugin import Family, GgufFormat, common_defaults

_DEFAULTS = common_defaults(vocab=50304, hidden=2048, neurons=2048, layers=16, heads=16) | {
    "attention_bias": False,
    "num_local_experts": 64,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "norm_topk_prob": False,
}

FAMILIES = [
    Family(
        "olmoe",
        _DEFAULTS,
        lambda model, settings: model.with_mixers(qk_norm="whole"),
        GgufFormat("olmoe", renormalise=False),
        aliases={"num_local_experts": "num_experts"},
        only={"clip_qkv": None},
        tokenizer_class="GPTNeoXTokenizer",
        stop_token=50279,
    )
]
