"""SmolLM3: a Llama without RoPE in every fourth layer."""

from dataclasses import dataclass, replace

from pinfer_tune.plugins.families._layers import marked

from pinfer_tune.plugin import (
    Count,
    Family,
    GgufFormat,
    ModelSpec,
    Settings,
    common_defaults,
    validate,
)

_INTERVAL = 4
_DEFAULTS = common_defaults(vocab=128256, hidden=2048, layers=36, heads=16) | {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "rope_theta": 2e6,
    "no_rope_layers": None,
    "no_rope_layer_interval": _INTERVAL,
}


@dataclass(frozen=True)
class _Own:
    no_rope_layers: list[bool] | None  # true where a layer has RoPE, despite the name
    no_rope_layer_interval: Count


def _adapt(model: ModelSpec, settings: Settings) -> ModelSpec:
    own, turning = validate(_Own, settings), model.attentions[0]
    still = replace(turning, frequencies=(), attention_scale=turning.head_dim**-0.5)
    has_rope = marked(model, None, "", own.no_rope_layers or own.no_rope_layer_interval)
    return model.with_layers("mixer", (turning if one else still for one in has_rope))


def _lost_in_gguf(model: ModelSpec) -> str | None:
    has_rope = [bool(mixer.frequencies) for mixer in model.attentions]
    return None if has_rope == marked(model, None, "", _INTERVAL) else "its no_rope_layers"


FAMILIES = [
    Family(
        "smollm3",
        _DEFAULTS,
        _adapt,
        GgufFormat(
            "smollm3",
            settings={"attention.rope_pattern": "no_rope_layers"},
            paired_rows=True,
            loses=_lost_in_gguf,
        ),
        only={"use_sliding_window": False},
        stop_token=128001,
    )
]
