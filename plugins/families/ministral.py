"""Ministral, a Mistral with windows in some layers; and Ministral 3, whose queries grow."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pinfer_tune.plugins.families._layers import marked, with_windows
from pydantic import Field

from pinfer_tune.plugin import (
    Family,
    GgufFormat,
    ModelSpec,
    Settings,
    Size,
    common_defaults,
    validate,
)

_MINISTRAL = common_defaults(neurons=14336) | {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "layer_types": None,
}
_MINISTRAL_3 = common_defaults(vocab=131072, neurons=14336, layers=34) | {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True)
class _Windows:
    sliding_window: Size | Literal[0] | None
    layer_types: list[str] | None = None


@dataclass(frozen=True)
class _Growth:
    llama_4_scaling_beta: Annotated[float, Field(allow_inf_nan=False)] | None = None
    original_max_position_embeddings: Annotated[int, Field(ge=0, le=1 << 40)] | None = None


def _with_own_windows(model: ModelSpec, settings: Settings) -> ModelSpec:
    own, every = validate(_Windows, settings), [True] * len(model.layers)
    windowed = marked(model, own.layer_types, "sliding_attention", every)
    return with_windows(model, own.sliding_window, windowed)


def _translate_3(config: Settings) -> Settings:
    config = {**config, "rope_parameters": config.get("rope_parameters") or _YARN}
    rope = validate(_Growth, config.get("rope_scaling") or config["rope_parameters"])
    return {"original_max_position_embeddings": rope.original_max_position_embeddings, **config}


def _adapt_3(model: ModelSpec, settings: Settings) -> ModelSpec:
    rope = settings["rope_scaling"] or settings["rope_parameters"] or {}
    own = validate(_Growth, {**settings, **rope})
    return _with_own_windows(model, settings).with_mixers(
        query_growth=own.llama_4_scaling_beta or 0.0,
        original_context=own.original_max_position_embeddings or 0,
    )


def _gguf_rope(settings: Settings) -> dict[str, Any]:
    return {"mscale": 1, "mscale_all_dim": settings["mscale_all_dim"]}


FAMILIES = [
    Family("ministral", _MINISTRAL, _with_own_windows, "llama", tokenizer_class_is_fixed=True),
    Family(
        "ministral3",
        _MINISTRAL_3,
        _adapt_3,
        GgufFormat(
            "mistral3",
            settings={
                "attention.sliding_window": "sliding_window",
                "attention.temperature_scale": "llama_4_scaling_beta",
                "rope.scaling.original_context_length": "original_max_position_embeddings",
                "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
            },
            defaults={"mscale_all_dim": 0},
            paired_rows=True,
            ignores_windows=True,
            rope=_gguf_rope,
            yarn_details=("mscale", "mscale_all_dim"),
        ),
        wrappers={"mistral3": True},
        translate=_translate_3,
        tokenizer_class_is_fixed=True,
    ),
]
