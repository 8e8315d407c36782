"""MiniMax M2: a sigmoid router, and a norm on all the heads of Q, and of K, together."""

from pinfer_tune.plugins.families._sigmoid_router import GGUF_ONLY
from pinfer_tune.plugins.families.mistral import MIXTRAL_MODULES

from pinfer_tune.plugin import (
    Count,
    Family,
    GgufFormat,
    ModelSpec,
    Settings,
    common_defaults,
    validate,
)

_DEFAULTS = common_defaults(vocab=200064, hidden=3072, neurons=1536, layers=62, heads=48) | {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 196608,
    "rope_theta": 5e6,
    "partial_rotary_factor": 1,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}


def _translate(config: Settings) -> Settings:
    if config.get("rotary_dim") is None:
        return config
    turning = validate(Count, config["rotary_dim"], "rotary_dim")
    head_dim = validate(Count, config.get("head_dim", _DEFAULTS["head_dim"]), "head_dim")
    return {"partial_rotary_factor": turning / head_dim, **config}


def _adapt(model: ModelSpec, settings: Settings) -> ModelSpec:
    return model.with_mixers(qk_norm="whole").with_ffns(sigmoid_router=True)


FAMILIES = [
    Family(
        "minimax_m2",
        _DEFAULTS,
        _adapt,
        GgufFormat("minimax-m2", honours=("rope.dimension_count",), only=GGUF_ONLY),
        translate=_translate,
        aliases={"num_local_experts": "num_experts"},
        only={"scoring_func": "sigmoid"},
        modules=MIXTRAL_MODULES,
        tokenizer_class_is_fixed=True,
        stop_token=200020,
    )
]
