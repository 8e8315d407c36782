"""Describes a model from its config.json, and refuses what the engine would compute wrongly."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat

from pinfer_tune.errors import InputError
from pinfer_tune.files import validate
from pinfer_tune.model.architecture import Activation, Architecture, Transformer
from pinfer_tune.model.checkpoint import Count, Size
from pinfer_tune.model.rope import Rope


@dataclass(frozen=True)
class _Family:
    """How a model type differs from Llama."""

    defaults: dict[str, Any] = field(default_factory=dict)  # where config.json is silent
    renamed: dict[str, str] = field(default_factory=dict)  # Llama's key, from its own
    only: dict[str, Any] = field(default_factory=dict)  # keys with one supported value
    transformer: dict[str, Any] = field(default_factory=dict)
    routed: bool = False
    window_switch: str | None = None  # sliding_window counts only if this key is set
    scaled: bool = False  # by Granite's multipliers


_MISTRAL = _Family(
    {"num_key_value_heads": 8, "sliding_window": 4096}, window_switch="sliding_window"
)
_QWEN = _Family(
    {"num_key_value_heads": 32, "sliding_window": 4096, "max_position_embeddings": 32768},
    window_switch="use_sliding_window",
)
_FAMILIES = {
    "llama": _Family(),
    "sparsellama": _Family(),  # ProSparse
    "mistral": _MISTRAL,
    "bamboo": _MISTRAL,
    "mixtral": replace(
        _MISTRAL,
        defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8},
        routed=True,
    ),
    "granite": _Family(scaled=True),
    "granitemoe": _Family(routed=True, scaled=True),
    "qwen2": replace(_QWEN, transformer={"qkv_bias": True}),
    "qwen3": replace(
        _QWEN, defaults=_QWEN.defaults | {"head_dim": 128}, transformer={"qk_norm": "head"}
    ),
    "qwen3_moe": replace(
        _QWEN,
        defaults=_QWEN.defaults | {"num_key_value_heads": 4, "norm_topk_prob": False},
        renamed={"intermediate_size": "moe_intermediate_size", "num_local_experts": "num_experts"},
        only={"mlp_only_layers": [], "decoder_sparse_step": 1},
        transformer={"qk_norm": "head"},
        routed=True,
    ),
    "olmoe": _Family(
        {"rms_norm_eps": 1e-5, "norm_topk_prob": False},
        renamed={"num_local_experts": "num_experts"},
        only={"clip_qkv": None},
        transformer={"qk_norm": "whole"},
        routed=True,
    ),
    "opt": _Family(
        {"hidden_act": "relu", "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
        renamed={"intermediate_size": "ffn_dim", "hidden_act": "activation_function"},
        only=dict.fromkeys(
            ("do_layer_norm_before", "enable_bias", "layer_norm_elementwise_affine"), True
        ),
        transformer=dict.fromkeys(
            ("qkv_bias", "out_bias", "layer_norm", "learned_positions"), True
        ),
    ),
}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu", "swish": "silu", "relu": "relu", "fatrelu": "relu",
}  # fmt: skip
_UNSUPPORTED = {
    "mlp_bias": "biases in a gated FFN",
    "quantization_config": "weights that are already quantised",
}


class _Config(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    hidden_size: Size
    intermediate_size: Size
    vocab_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    hidden_act_param: NonNegativeFloat = 0.01  # FATReLU's threshold
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: Annotated[int, Field(gt=0)] = 2048
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    sliding_window: Size | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    norm_topk_prob: bool = True
    attention_multiplier: PositiveFloat = 1
    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1


def _rope(config: _Config, content: dict[str, Any]) -> Rope:
    settings = {key: content.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    settings["original_max_position_embeddings"] = config.max_position_embeddings
    settings |= config.rope_scaling or config.rope_parameters or {}
    return validate(Rope, {k: v for k, v in settings.items() if v is not None}, "config.json")


def _transformer(family: _Family, config: _Config, content: dict[str, Any]) -> Transformer:
    heads, rope = config.num_attention_heads, _rope(config, content)
    head_dim = config.head_dim or max(config.hidden_size // heads, 1)
    frequencies = rope.frequencies(head_dim)
    if family.transformer.get("learned_positions"):
        frequencies = (0.0,) * len(frequencies)
    plain = Transformer(
        vocab=config.vocab_size,
        heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head_dim=head_dim,
        frequencies=frequencies,
        norm_eps=config.rms_norm_eps,
        attention_scale=rope.attention_scale * head_dim**-0.5,
        tied_head=config.tie_word_embeddings,
        trained_context=config.max_position_embeddings,
        sliding_window=config.sliding_window if content.get(family.window_switch or "") else None,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    if family.scaled:
        plain = replace(
            plain,
            attention_scale=rope.attention_scale * config.attention_multiplier,
            embedding_scale=config.embedding_multiplier,
            residual_scale=config.residual_multiplier,
            logit_scale=1 / config.logits_scaling,
        )
    return replace(plain, **family.transformer)


def _check(kind: str, content: dict[str, Any]) -> None:
    if kind not in _FAMILIES:
        raise InputError(
            f"the architecture {kind!r} is not supported; these are: {', '.join(_FAMILIES)}. "
            "Any other can be tuned as a replay, from pinfer_tune.capture()"
        )
    for key, what in _UNSUPPORTED.items():
        if content.get(key):
            raise InputError(f"{what} ({key}) are not supported")
    only = _FAMILIES[kind].only | {"word_embed_proj_dim": content.get("hidden_size")}
    for key, value in only.items():
        if content.get(key) not in (None, value):
            raise InputError(f"{key} = {content[key]} is not supported")


def architecture(content: dict[str, Any]) -> Architecture:
    _check(kind := str(content.get("model_type")), content)
    family = _FAMILIES[kind]
    own = {key: content[name] for key, name in family.renamed.items() if name in content}
    content = family.defaults | content | own
    config = validate(_Config, content, "config.json")
    activation = _ACTIVATIONS.get(config.hidden_act)
    if not activation or (kind == "bamboo" and config.hidden_act != "relu"):
        raise InputError(f"the activation {config.hidden_act!r} is not supported")
    return Architecture(
        name=kind,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        neurons=config.intermediate_size,
        activation="drelu" if kind == "bamboo" else activation,
        experts=config.num_local_experts if family.routed else 1,
        top_k=config.num_experts_per_tok if family.routed else 0,
        gated=kind != "opt",
        transformer=_transformer(family, config, content),
        biased=kind == "opt",
        relu_threshold=config.hidden_act_param if config.hidden_act == "fatrelu" else 0.0,
        renormalise=config.norm_topk_prob or "norm_topk_prob" not in family.defaults,
    )
