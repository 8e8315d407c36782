"""Phi-3, Phi-3.5-mini and Phi-4: a Llama with fused matrices, and often with LongRoPE."""

from typing import Any, Literal

from pinfer_tune.plugins.families._layers import with_windows

from pinfer_tune.plugin import (
    Family,
    GgufFormat,
    ModelSpec,
    Settings,
    Size,
    common_defaults,
    validate,
)

_DEFAULTS = common_defaults(vocab=32064, hidden=3072, neurons=8192) | {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 1,
    "sliding_window": None,
}
_OLDER_LONGROPE_NAMES = ("su", "yarn")


def _translate(config: Settings) -> Settings:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = validate(dict[str, Any], given, "rope_scaling")
    if scaling.get("rope_type", scaling.get("type")) not in _OLDER_LONGROPE_NAMES:
        return config
    return {**config, "rope_scaling": scaling | {"rope_type": "longrope"}}


def _adapt(model: ModelSpec, settings: Settings) -> ModelSpec:
    kind: Any = Size | Literal[0] | None
    window = validate(kind, settings["sliding_window"], "sliding_window")
    return with_windows(model, window, [True] * len(model.layers))


FAMILIES = [
    Family(
        "phi3",
        _DEFAULTS,
        _adapt,
        GgufFormat(
            "phi3",
            settings={"attention.sliding_window": "sliding_window"},
            honours=("rope.dimension_count",),
            gate_in_up=True,
            ignores_windows=True,
        ),
        translate=_translate,
        tokenizer_class_is_fixed=True,
        stop_token=32000,
    )
]
