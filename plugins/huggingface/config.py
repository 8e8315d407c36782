"""Describes a model from its config files, and refuses what the engine would compute wrongly."""

import math
from typing import Annotated, Any

import numpy as np
from pinfer_tune.plugins.huggingface.source import Source
from pydantic import BaseModel, Field, PositiveFloat

from pinfer_tune.errors import InputError
from pinfer_tune.files import read_json, read_text, validate
from pinfer_tune.model.architecture import Activation, Architecture, Transformer
from pinfer_tune.model.checkpoint import Description, TextConfig

Size = Annotated[int, Field(gt=0, le=1 << 21)]
Count = Annotated[int, Field(gt=0, le=4096)]

# What transformers assumes for each model type where config.json is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8},
    "granitemoe": {"attention_multiplier": 1.0},
}
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "relu": "relu"}
_UNSUPPORTED = {
    "attention_bias": "biases in attention",
    "mlp_bias": "biases in the FFN",
    "quantization_config": "weights that are already quantised",
}


class _Rope(BaseModel):
    rope_type: str | None = None
    type: str = "default"  # the older name
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: Size = 8192


class _Config(BaseModel):
    hidden_size: Size
    intermediate_size: Size
    vocab_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: Annotated[int, Field(gt=0)] = 2048
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 1e4
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    sliding_window: Size | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    attention_multiplier: PositiveFloat | None = None
    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1


class _Stops(BaseModel):
    eos_token_id: int | list[int] | None = None


def _frequencies(config: _Config, head_dim: int) -> tuple[float, ...]:
    rope = config.rope_scaling or config.rope_parameters or _Rope()
    frequencies = (rope.rope_theta or config.rope_theta) ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = rope.rope_type or rope.type
    if kind == "linear":
        frequencies /= rope.factor
    elif kind == "llama3":
        # Slow dimensions are stretched by the factor, fast ones kept, and those between blended.
        turns = frequencies * rope.original_max_position_embeddings / (2 * math.pi)
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        frequencies *= kept + (1 - kept) / rope.factor
    elif kind != "default":
        raise InputError(f"RoPE scaling of type {kind!r} is not supported")
    return tuple(frequencies.astype(np.float32).tolist())


def _architecture(content: dict[str, Any]) -> Architecture:
    kind = str(content.get("model_type"))
    if kind not in _DEFAULTS:
        raise InputError(
            f"the architecture {kind!r} is not supported; these are: {', '.join(_DEFAULTS)}"
        )
    for key, what in _UNSUPPORTED.items():
        if content.get(key):
            raise InputError(f"{what} ({key}) are not supported")
    config = validate(_Config, _DEFAULTS[kind] | content, "config.json")
    if config.hidden_act not in _ACTIVATIONS:
        raise InputError(f"the activation {config.hidden_act!r} is not supported")

    heads, routed = config.num_attention_heads, kind != "llama"
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or max(config.hidden_size // heads, 1)
    scales = {"attention_scale": head_dim**-0.5}
    if kind == "granitemoe":
        scales = {
            "attention_scale": config.attention_multiplier or 1,
            "embedding_scale": config.embedding_multiplier,
            "residual_scale": config.residual_multiplier,
            "logit_scale": 1 / config.logits_scaling,
        }
    transformer = Transformer(
        vocab=config.vocab_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        frequencies=_frequencies(config, head_dim),
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        trained_context=config.max_position_embeddings,
        sliding_window=config.sliding_window if kind == "mixtral" else None,
        **scales,
    )
    return Architecture(
        name=kind,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        neurons=config.intermediate_size,
        activation=_ACTIVATIONS[config.hidden_act],
        experts=config.num_local_experts if routed else 1,
        top_k=config.num_experts_per_tok if routed else 0,
        transformer=transformer,
    )


def _optional_json(source: Source, name: str) -> dict[str, Any]:
    path = source.find(name)
    return read_json(path) if path else {}


def _text_config(source: Source, config: dict[str, Any]) -> TextConfig:
    generation = _optional_json(source, "generation_config.json")
    stops = validate(_Stops, config | generation, source.name).eos_token_id
    tokenizer = _optional_json(source, "tokenizer_config.json")

    template = tokenizer.get("chat_template")
    if path := source.find("chat_template.jinja"):
        template = read_text(path)
    elif isinstance(template, list):  # several, by name
        named = {one.get("name"): one.get("template") for one in template if isinstance(one, dict)}
        template = named.get("default")

    special = {}
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
        token = tokenizer.get(name)
        if text := token.get("content") if isinstance(token, dict) else token:
            special[name] = str(text)
    return TextConfig(
        stop_tokens=(stops,) if isinstance(stops, int) else tuple(stops or ()),
        chat_template=template if isinstance(template, str) else None,
        special_tokens=special,
    )


def describe(source: Source) -> Description:
    config = read_json(source.file("config.json"))
    try:
        architecture = _architecture(config)
    except InputError as error:
        raise InputError(f"{source.name}: {error}") from error
    return Description(
        source.name, architecture, source.file("tokenizer.json"), _text_config(source, config)
    )
