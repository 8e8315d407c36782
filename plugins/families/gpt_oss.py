"""gpt-oss: a window in every other layer, sinks, biases throughout, and a clamped SwiGLU."""

from dataclasses import dataclass
from typing import Literal

from pinfer_tune.plugins.families._layers import marked, with_windows

from pinfer_tune.plugin import (
    Count,
    Family,
    GgufFormat,
    ModelSpec,
    Settings,
    Size,
    common_defaults,
    validate,
)

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_DEFAULTS = common_defaults(vocab=201088, hidden=2880, neurons=2880, layers=36, heads=64) | {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "attention_bias": True,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "layer_types": None,
}


@dataclass(frozen=True)
class _Own:
    sliding_window: Size | Literal[0] | None
    layer_types: list[str] | None
    pattern: Count | list[bool] = 2


def _adapt(model: ModelSpec, settings: Settings) -> ModelSpec:
    own = validate(_Own, settings)
    model = model.with_mixers(sinks=True).with_ffns(expert_biases=True)
    windowed = marked(model, own.layer_types, "sliding_attention", own.pattern)
    return with_windows(model, own.sliding_window, windowed)


def _lost_in_gguf(model: ModelSpec) -> str | None:
    windowed = [mixer.window is not None for mixer in model.attentions]
    is_usual = windowed == marked(model, None, "", 2)
    return None if is_usual else "which of its layers have the sliding window"


FAMILIES = [
    Family(
        "gpt_oss",
        _DEFAULTS,
        _adapt,
        GgufFormat(
            "gpt-oss",
            settings={
                "attention.sliding_window": "sliding_window",
                "attention.sliding_window_pattern": "pattern",
                "rope.scaling.yarn_truncate": "truncate",
            },
            defaults={"truncate": False},  # as in OpenAI's models, whose first files lack the key
            modules={"ffn_norm": "post_attention_norm"},
            activation="clamped_swiglu",
            rope=lambda settings: {"truncate": settings["truncate"]},
            yarn_details=("truncate",),
            loses=_lost_in_gguf,
        ),
        translate=lambda config: {
            **config,
            "rope_parameters": config.get("rope_parameters") or _YARN,
        },
        aliases={"num_local_experts": "num_experts"},
        only={"swiglu_limit": 7, "swiglu_alpha": 1.702},
        activations={"silu": "clamped_swiglu"},
        modules={"router": "{ffn}.router"},
        stop_token=None,
    )
]
