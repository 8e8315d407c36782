"""Gemma 4's text model: two shapes of attention, and a dense FFN beside any routed experts.

The Llama that a reader builds has the full layers' attention.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pinfer_tune.plugins.families._layers import marked
from pinfer_tune.plugins.families.gemma3 import flatten_rope
from pydantic import Field

from pinfer_tune.plugin import (
    Attention,
    Count,
    Family,
    Ffn,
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

_PATTERN = 6
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_DEFAULTS = common_defaults(vocab=262144, hidden=2304, neurons=9216, layers=30, heads=8) | {
    "num_key_value_heads": 4,
    "head_dim": 512,
    "sliding_kv_heads": 4,
    "sliding_head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "partial_rotary_factor": 1,
    "rope_local_base_freq": 1e4,
    "sliding_window": 512,
    "layer_types": None,
    "final_logit_softcapping": None,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 256,
    "num_local_experts": 1,  # which is a dense FFN
    "num_experts_per_tok": 1,
    "dense_size": 9216,
}


@dataclass(frozen=True)
class _Shapes:
    """As config.json gives them. transformers 5 has the full layers' under per_layer_config."""

    num_key_value_heads: Count = 4
    head_dim: Count = 256
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    attention_k_eq_v: bool = False
    per_layer_config: dict[int, dict[str, Any]] | None = None

    def of_full_layers(self) -> dict[str, Any]:
        if self.per_layer_config is None:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = {"head_dim": self.global_head_dim, "num_key_value_heads": kv_heads}
        else:
            own, *others = self.per_layer_config.values() or [{}]
            if any(one != own for one in others) or own.keys() - {
                "head_dim",
                "num_key_value_heads",
            }:
                raise InputError("per_layer_config may only give all full layers other heads")
        usual = {"head_dim": self.head_dim, "num_key_value_heads": self.num_key_value_heads}
        return usual | {key: value for key, value in own.items() if value}


def _translate(config: Settings) -> Settings:
    shapes, rope = validate(_Shapes, config), config.get("rope_parameters")
    flat = dict(flatten_rope({**config, "rope_parameters": rope or {"full_attention": _FULL_ROPE}}))
    flat |= shapes.of_full_layers() | {
        "per_layer_config": None,
        "sliding_head_dim": shapes.head_dim,
        "sliding_kv_heads": shapes.num_key_value_heads,
        "dense_size": config.get("intermediate_size", _DEFAULTS["dense_size"]),
    }
    if flat.get("use_bidirectional_attention") == "vision":  # only an image's tokens see ahead
        del flat["use_bidirectional_attention"]
    if not config.get("enable_moe_block"):
        return flat | {"num_local_experts": 1, "num_experts_per_tok": 1}
    return flat | {
        "intermediate_size": config.get("moe_intermediate_size"),
        "num_local_experts": config.get("num_experts"),
        "num_experts_per_tok": config.get("top_k_experts"),
    }


@dataclass(frozen=True)
class _Own:
    sliding_kv_heads: Count
    sliding_head_dim: Count
    rope_local_base_freq: Annotated[float, Field(gt=1, allow_inf_nan=False)]
    sliding_window: Size
    layer_types: list[str] | None
    final_logit_softcapping: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None
    attention_k_eq_v: bool
    hidden_size_per_layer_input: int | None
    dense_size: Size
    # Only a GGUF has these.
    pattern: list[bool] | None = None
    kv_heads: Count | list[Count] | None = None
    sliding_rotary_dim: int | None = None
    have_values: list[bool] | None = None


def _mixers(model: ModelSpec, own: _Own) -> list[Attention]:
    windowed = marked(model, own.layer_types, "sliding_attention", own.pattern or _PATTERN)
    base = model.attentions[0]
    scale = base.attention_scale * base.head_dim**0.5  # which is 1, apart from any RoPE scaling
    base = replace(base, attention_scale=round(scale, 12), qk_norm="head", value_norm=True)
    is_shared = own.attention_k_eq_v if own.have_values is None else not all(own.have_values)
    full = replace(base, keys_as_values=is_shared)
    if own.sliding_rotary_dim not in (None, own.sliding_head_dim):
        raise InputError("RoPE on a part of each head is not supported in the windowed layers")
    local = replace(
        base,
        kv_heads=own.sliding_kv_heads if own.kv_heads is None else base.kv_heads,
        head_dim=own.sliding_head_dim,
        frequencies=Rope(rope_theta=own.rope_local_base_freq).frequencies(own.sliding_head_dim),
        attention_scale=1.0,
        rotary_scale=1.0,
        window=own.sliding_window,
    )
    if own.pattern is None:  # transformers makes the last layer a full one
        windowed[-1] = False
    mixers = [local if has_window else full for has_window in windowed]
    if not isinstance(own.kv_heads, list):
        return mixers
    return [replace(one, kv_heads=n) for one, n in zip(mixers, own.kv_heads, strict=False)]


def _adapt(model: ModelSpec, settings: Settings) -> ModelSpec:
    own, ffn = validate(_Own, settings), model.main_ffn
    if own.hidden_size_per_layer_input:
        raise InputError("embeddings for each layer, as in Gemma 4 E2B and E4B, are not supported")
    if ffn.experts == 1:
        ffn = Ffn(ffn.neurons)
    else:
        ffn = replace(ffn, shared_neurons=own.dense_size, separate_norms=True)
    layers = (
        LayerSpec(mixer, ffn, output_norms=True, layer_scale=True) for mixer in _mixers(model, own)
    )
    return replace(model, layers=tuple(layers)).with_transformer(
        embedding_scale=model.hidden**0.5,
        logit_cap=own.final_logit_softcapping or 0.0,
        context_limit=None,
    )


_PARTS = ("gate", "up", "down")

FAMILIES = [
    Family(
        "gemma4_text",
        _DEFAULTS,
        _adapt,
        GgufFormat(
            "gemma4",
            settings={
                "feed_forward_length": "dense_size",
                "attention.head_count_kv": "kv_heads",
                "attention.key_length_swa": "sliding_head_dim",
                "attention.value_length_swa": "sliding_value_dim",  # the tensors say the same
                "attention.sliding_window": "sliding_window",
                "attention.sliding_window_pattern": "pattern",
                "rope.freq_base_swa": "rope_local_base_freq",
                "rope.dimension_count_swa": "sliding_rotary_dim",
                "final_logit_softcapping": "final_logit_softcapping",
                "embedding_length_per_layer_input": "hidden_size_per_layer_input",
            },
            defaults={"hidden_size_per_layer_input": 0},
            tensors={"have_values": "attn_v.weight"},
            only={"attention.shared_kv_layers": 0},
            modules={
                "ffn_norm": ("pre_ffw_norm_2", "ffn_norm"),
                "expert_scales": (
                    "ffn_down_exps.scale",
                    "ffn_gate_inp.per_expert_scale",
                ),  # Ollama's
                **{f"shared_{part}": f"ffn_{part}" for part in _PARTS},
            },
            activation="gelu",
        ),
        wrappers={"gemma4": True},
        translate=_translate,
        renamed={"hidden_act": "hidden_activation"},
        only={"num_kv_shared_layers": 0},
        activations={"gelu_pytorch_tanh": "gelu"},
        modules={
            "attention_output_norm": "post_attention_layernorm",
            "ffn_norm": ("pre_feedforward_layernorm_2", "pre_feedforward_layernorm"),
            "router": "router.proj",
            "stacked_gate_up": "experts.gate_up_proj",
            "stacked_down": "experts.down_proj",
            **{f"shared_{part}": f"mlp.{part}_proj" for part in _PARTS},
        },
        tokenizer_class="GemmaTokenizer",
        stop_token=1,
    )
]
