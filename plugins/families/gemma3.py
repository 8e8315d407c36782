"""Gemma 3's text model: windowed layers between full ones, and norms on what each block adds."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pinfer_tune.plugins.families._layers import marked
from pydantic import Field

from pinfer_tune.plugin import (
    Count,
    Family,
    GgufFormat,
    InputError,
    LayerSpec,
    ModelSpec,
    Rope,
    Settings,
    Size,
    common_defaults,
    validate,
)

_PATTERN, _LAYERS_OF_27B = 6, 62
_DEFAULTS = common_defaults(vocab=262208, hidden=2304, neurons=9216, layers=26, heads=8) | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": _PATTERN,
    "layer_types": None,
}


@dataclass(frozen=True)
class _Own:
    rope_local_base_freq: Annotated[float, Field(gt=1, allow_inf_nan=False)]
    query_pre_attn_scalar: Size | None  # a GGUF does not have it
    sliding_window: Size | Literal[0] | None
    sliding_window_pattern: Count | list[bool]  # how often a layer is full, or which are not
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None


def flatten_rope(config: Settings) -> Settings:
    """transformers 5 has RoPE's settings for each type of layer. The older keys are kept here."""
    by_type = validate(dict[str, dict[str, Any] | None], config.get("rope_parameters") or {})
    full, local = by_type.get("full_attention") or {}, by_type.get("sliding_attention") or {}
    if validate(Rope, local).rope_type != "default":
        raise InputError("RoPE scaling in the layers with a sliding window is not supported")
    full |= validate(dict[str, Any], config.get("rope_scaling") or {})
    theta = {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
    return {**config, **theta, "rope_parameters": full, "rope_scaling": None}


def _usual_scalar(model: ModelSpec) -> int:
    """The query_pre_attn_scalar of Google's own models, which llama.cpp assumes."""
    first = model.attentions[0]
    return model.hidden // first.heads if len(model.layers) == _LAYERS_OF_27B else first.head_dim


def _lost_in_gguf(model: ModelSpec) -> str | None:
    windowed = [mixer.window is not None for mixer in model.attentions]
    if any(windowed) and windowed != marked(model, None, "", _PATTERN):
        return "which of its layers have the sliding window"
    is_usual = math.isclose(model.attentions[0].attention_scale, _usual_scalar(model) ** -0.5)
    return None if is_usual else "its query_pre_attn_scalar"


def _adapt(model: ModelSpec, settings: Settings) -> ModelSpec:
    own = validate(_Own, settings)
    windowed = marked(model, own.layer_types, "sliding_attention", own.sliding_window_pattern)
    plain = replace(model.attentions[0], qk_norm="head")
    scale = (own.query_pre_attn_scalar or _usual_scalar(model)) ** -0.5
    # What the common reader made of RoPE's settings is for the full layers alone.
    full = replace(plain, attention_scale=scale * plain.attention_scale * plain.head_dim**0.5)
    frequencies = Rope(rope_theta=own.rope_local_base_freq).frequencies(plain.head_dim)
    window = own.sliding_window or None
    local = replace(plain, attention_scale=scale, frequencies=frequencies, window=window)
    described = tuple(
        LayerSpec(local if has_window and window else full, model.main_ffn, output_norms=True)
        for has_window in windowed
    )
    model = model.with_transformer(embedding_scale=model.hidden**0.5, context_limit=None)
    return replace(model, layers=described)


FAMILIES = [
    Family(
        "gemma3_text",
        _DEFAULTS,
        _adapt,
        GgufFormat(
            "gemma3",
            settings={
                "attention.sliding_window": "sliding_window",
                "attention.sliding_window_pattern": "sliding_window_pattern",
                "rope.freq_base_swa": "rope_local_base_freq",
            },
            defaults={"sliding_window": None, "query_pre_attn_scalar": None, "layer_types": None},
            activation="gelu",
            loses=_lost_in_gguf,
        ),
        wrappers={"gemma3": True},
        translate=flatten_rope,
        renamed={"hidden_act": "hidden_activation"},
        only={"final_logit_softcapping": None, "attn_logit_softcapping": None},
        activations={"gelu_pytorch_tanh": "gelu"},
        modules={
            "attention_output_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
        },
        added_to_norms=1,
        tokenizer_class="GemmaTokenizer",
        stop_token=1,
    )
]
