"""Describes a model from a GGUF's header, and refuses what the engine would compute wrongly."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pinfer_tune.plugins.gguf.header import Gguf, read_parts
from pinfer_tune.plugins.gguf.text import read_text_parts
from pinfer_tune.plugins.gguf.weights import ROPE_FACTORS, GgufWeights
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat

from pinfer_tune.errors import InputError
from pinfer_tune.files import validate
from pinfer_tune.model.architecture import Architecture, Transformer
from pinfer_tune.model.checkpoint import Count, Description, Size
from pinfer_tune.model.rope import Rope

# With how they differ from Llama, under whose name Mistral and Mixtral are stored too.
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {},
    "granite": {},
    "granitemoe": {},
    "qwen2": {},
    "qwen3": {"qk_norm": "head"},
    "qwen3moe": {"qk_norm": "head"},
    "olmoe": {"qk_norm": "whole"},
}
_ROPE_KEYS = {
    "freq_base": "rope_theta",
    "scaling.type": "rope_type",
    "scaling.factor": "factor",
    "scaling.original_context_length": "original_max_position_embeddings",
    "scaling.yarn_beta_fast": "beta_fast",
    "scaling.yarn_beta_slow": "beta_slow",
    "scaling.yarn_attn_factor": "attention_factor",
}
_HARMLESS_ROPE_KEYS = ("dimension_count", "scaling.finetuned")


class _Keys(BaseModel):
    """The keys that start with the architecture's name."""

    model_config = ConfigDict(allow_inf_nan=False)

    block_count: Count
    embedding_length: Size
    feed_forward_length: Size
    expert_feed_forward_length: Size | None = None
    context_length: Annotated[int, Field(gt=0)]
    expert_count: Annotated[int, Field(ge=0, le=4096)] = 0
    expert_used_count: int = 0
    heads: Count = Field(alias="attention.head_count")
    kv_heads: Count | None = Field(None, alias="attention.head_count_kv")
    head_dim: Count | None = Field(None, alias="attention.key_length")
    norm_eps: PositiveFloat = Field(alias="attention.layer_norm_rms_epsilon")
    window: Annotated[int, Field(ge=0)] = Field(0, alias="attention.sliding_window")
    attention_scale: NonNegativeFloat = Field(0, alias="attention.scale")
    embedding_scale: NonNegativeFloat = 0  # 0 stands for none
    residual_scale: NonNegativeFloat = 0
    logit_scale: NonNegativeFloat = 0  # a divisor


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}


def _rope(own: dict[str, Any], keys: _Keys, head_dim: int) -> Rope:
    given = _under("rope.", own)
    if strange := given.keys() - {*_ROPE_KEYS, *_HARMLESS_ROPE_KEYS}:
        raise InputError(f"rope.{min(strange)} is not supported")
    settings = {"original_max_position_embeddings": keys.context_length, "rope_type": "linear"}
    settings |= {name: given[key] for key, name in _ROPE_KEYS.items() if key in given}
    if settings["rope_type"] == "none":
        settings["rope_type"] = "default"
    if given.get("dimension_count", head_dim) != head_dim:
        settings["partial_rotary_factor"] = 0
    return validate(Rope, settings)


def _frequencies(file: Gguf, rope: Rope, head_dim: int) -> tuple[float, ...]:
    frequencies = rope.frequencies(head_dim)
    if not (tensor := file.tensors.get(ROPE_FACTORS)):
        return frequencies
    tensor.check((len(frequencies),), "its header")
    factors = tensor.read(range(1), range(len(frequencies)))[0]
    if not (factors > 0).all():
        raise InputError(f"{ROPE_FACTORS} holds NaN, or a factor that is not positive")
    return tuple((np.array(frequencies, np.float32) / factors).tolist())


def _architecture(file: Gguf, vocab: int) -> Architecture:
    kind = str(file.values.get("general.architecture"))
    own = _under(f"{kind}.", file.values)
    keys = validate(_Keys, own)
    if own.get("attention.clamp_kqv"):
        raise InputError("attention.clamp_kqv is not supported")
    if (activation := own.get("hidden_activation", "silu")) not in ("silu", "swish", "swiglu"):
        raise InputError(f"the activation {activation!r} is not supported in a GGUF")
    head_dim = keys.head_dim or max(keys.embedding_length // keys.heads, 1)
    rope = _rope(own, keys, head_dim)
    transformer = Transformer(
        vocab=vocab,
        heads=keys.heads,
        kv_heads=keys.kv_heads or keys.heads,
        head_dim=head_dim,
        frequencies=_frequencies(file, rope, head_dim),
        norm_eps=keys.norm_eps,
        attention_scale=rope.attention_scale * (keys.attention_scale or head_dim**-0.5),
        tied_head="output.weight" not in file.tensors,
        trained_context=keys.context_length,
        sliding_window=keys.window or None,
        embedding_scale=keys.embedding_scale or 1,
        residual_scale=keys.residual_scale or 1,
        logit_scale=1 / (keys.logit_scale or 1),
        qkv_bias="blk.0.attn_q.bias" in file.tensors,
        out_bias="blk.0.attn_output.bias" in file.tensors,
        **_ARCHITECTURES[kind],
    )
    return Architecture(
        name=kind,
        layers=keys.block_count,
        hidden=keys.embedding_length,
        neurons=keys.expert_feed_forward_length or keys.feed_forward_length,
        activation="silu",
        experts=keys.expert_count or 1,
        top_k=keys.expert_used_count,
        transformer=transformer,
        renormalise=kind != "olmoe",
    )


def _check_kind(values: dict[str, Any]) -> None:
    if values.get("general.type") == "adapter":
        raise InputError(
            "this is a LoRA adapter, not a whole model; merge it first, with llama.cpp's "
            "llama-export-lora"
        )
    if (kind := str(values.get("general.architecture"))) not in _ARCHITECTURES:
        raise InputError(
            f"the architecture {kind!r} is not supported in a GGUF; "
            f"these are: {', '.join(_ARCHITECTURES)}"
        )


def describe(path: Path) -> Description:
    file = read_parts(path)
    try:
        _check_kind(file.values)
        vocab, tokenizer, text = read_text_parts(file.values)
        model = _architecture(file, vocab)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    quants = GgufWeights(file, model).own_quants()
    return Description(str(file.paths[0]), model, tokenizer, text, quants)
