"""Qwen3.5, Qwen3.6 and Qwen3-Next: Gated DeltaNet in most layers, gated attention in the rest."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pinfer_tune.plugins.families._layers import marked
from pinfer_tune.plugins.families.qwen2_moe import with_shared_expert

from pinfer_tune.plugin import (
    Count,
    DeltaNet,
    Family,
    GgufFormat,
    ModelSpec,
    Settings,
    Size,
    common_defaults,
    validate,
)

_HYBRID = {
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "attention_bias": False,
    "partial_rotary_factor": 0.25,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_DENSE = (
    common_defaults(vocab=248320, neurons=12288, heads=16) | _HYBRID | {"num_key_value_heads": 4}
)
MIXTURE = (
    common_defaults(vocab=248320, hidden=2048, neurons=512, layers=40, heads=16)
    | _HYBRID
    | {
        "num_key_value_heads": 2,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "shared_expert_intermediate_size": 512,
    }
)
_NEXT = MIXTURE | {
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "dense_size": 5632,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
MIXTURE_NAMES = {"intermediate_size": "moe_intermediate_size", "num_local_experts": "num_experts"}
_GGUF_SETTINGS = {
    "attention.head_count_kv": "kv_heads",
    "attention.recurrent_layers": "recurrent_layers",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": "linear_values",
    "ssm.v_head_reordered": "v_head_reordered",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}


@dataclass(frozen=True)
class _Own:
    layer_types: list[str] | None
    full_attention_interval: Count
    linear_conv_kernel_dim: Count
    linear_key_head_dim: Count
    linear_value_head_dim: Count
    linear_num_key_heads: Count
    linear_num_value_heads: Count
    # Only a GGUF has these.
    recurrent_layers: list[bool] | None = None
    kv_heads: int | list[int] = 0  # Ollama lists them by layer, with 0 for a recurrent one
    linear_values: Size | None = None
    v_head_reordered: bool | None = None
    have_grouped_rates: list[bool] | None = None

    @property
    def tiled_heads(self) -> bool:
        """The converters reorder the value heads, unless they keep Qwen3-Next's grouped tensors."""
        if self.v_head_reordered is not None:
            return self.v_head_reordered
        return self.have_grouped_rates is not None and not any(self.have_grouped_rates)

    @property
    def pattern(self) -> int | list[bool]:
        if isinstance(self.kv_heads, list) and 0 in self.kv_heads:
            return [heads == 0 for heads in self.kv_heads]
        return self.recurrent_layers or self.full_attention_interval


def with_delta_net(model: ModelSpec, settings: Settings) -> ModelSpec:
    own = validate(_Own, settings)
    heads = own.linear_num_value_heads
    linear = DeltaNet(
        key_heads=own.linear_num_key_heads,
        value_heads=heads,
        key_dim=own.linear_key_head_dim,
        value_dim=own.linear_values // heads if own.linear_values else own.linear_value_head_dim,
        taps=own.linear_conv_kernel_dim,
        tiled_heads=own.tiled_heads,
    )
    full = replace(model.attentions[0], qk_norm="head", output_gate=True)
    recurrent = marked(model, own.layer_types, "linear_attention", own.pattern)
    return model.with_layers("mixer", (linear if one else full for one in recurrent))


def _mixture(model: ModelSpec, settings: Settings) -> ModelSpec:
    return with_shared_expert(with_delta_net(model, settings), settings)


def gguf_format(architecture: str, **fields: Any) -> GgufFormat:
    return GgufFormat(
        architecture,
        settings=_GGUF_SETTINGS,
        tensors={"have_grouped_rates": "ssm_ba.weight"},
        honours=("rope.dimension_count",),
        modules={"ffn_norm": "post_attention_norm"},
        **fields,
    )


hybrid_family = partial(
    Family,
    layer_types=("full_attention", "linear_attention"),
    activations={"silu": "silu", "swish": "silu"},  # the convolution has it too
    added_to_norms=1,
    tokenizer_class="Qwen3_5Tokenizer",
    tokenizer_class_is_fixed=True,
    stop_token=None,
)

FAMILIES = [
    hybrid_family(
        "qwen3_5_text", _DENSE, with_delta_net, gguf_format("qwen35"), wrappers={"qwen3_5": False}
    ),
    hybrid_family(
        "qwen3_5_moe_text",
        MIXTURE,
        _mixture,
        gguf_format("qwen35moe"),
        wrappers={"qwen3_5_moe": False},
        renamed=MIXTURE_NAMES,
    ),
    hybrid_family(
        "qwen3_next",
        _NEXT,
        _mixture,
        gguf_format(
            "qwen3next",
            loses=lambda model: None if all(f.top_k for f in model.ffns) else "its dense layers",
        ),
        renamed=MIXTURE_NAMES | {"dense_size": "intermediate_size"},
        tokenizer_class="Qwen2Tokenizer",
        tokenizer_class_is_fixed=False,
    ),
]
