"""The keys of config.json that each family's code in transformers reads, with their defaults."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """Keys have Llama's names. One that is not among the defaults has no effect in this family."""

    defaults: dict[str, Any]
    renamed: dict[str, str] = field(default_factory=dict)  # the family's own name for a key
    aliases: dict[str, str] = field(default_factory=dict)  # a second name for a key
    only: dict[str, Any] = field(default_factory=dict)  # keys with one supported value
    transformer: dict[str, Any] = field(default_factory=dict)  # what no key says

    def stated(self, content: dict[str, Any]) -> dict[str, Any]:
        """The settings that a config.json gives itself."""
        return {
            key: content[name]
            for key in self.defaults
            for name in (self.renamed.get(key, key), self.aliases.get(key, ""))
            if name in content
        }


def _sizes(vocab: int, hidden: int, neurons: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": neurons,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def _experts(count: int, per_token: int) -> dict[str, Any]:
    return {"num_local_experts": count, "num_experts_per_tok": per_token}


_COMMON = _sizes(32000, 4096, 11008, 32, 32) | {
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "hidden_act_param": 0.01,  # FATReLU's threshold
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "rope_theta": 1e4,
    "rope_scaling": None,
    "rope_parameters": None,
    "partial_rotary_factor": None,
    "original_max_position_embeddings": None,
}
_BIAS = {"attention_bias": False}
_LLAMA = _COMMON | _BIAS
_MISTRAL = _COMMON | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_MIXTRAL = (
    _MISTRAL | _experts(8, 2) | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None}
)
_GRANITE = _LLAMA | {
    "attention_multiplier": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}
_QWEN = _COMMON | {
    **_sizes(151936, 4096, 22016, 32, 32),
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "use_sliding_window": False,
}
_QWEN_LAYERS = {"max_window_layers": 28, "layer_types": None}
_QWEN3_MOE = _QWEN | {
    **_sizes(151936, 2048, 768, 24, 32),
    **_experts(128, 8),
    **_BIAS,
    "num_key_value_heads": 4,
    "norm_topk_prob": False,
}
_OLMOE = _LLAMA | {
    **_sizes(50304, 2048, 2048, 16, 16),
    **_experts(64, 8),
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "norm_topk_prob": False,
}
_OPT = Family(
    _sizes(50272, 768, 3072, 12, 12)
    | {"hidden_act": "relu", "max_position_embeddings": 2048, "tie_word_embeddings": True},
    renamed={"intermediate_size": "ffn_dim", "hidden_act": "activation_function"},
    only={
        "do_layer_norm_before": True,
        "enable_bias": True,
        "layer_norm_elementwise_affine": True,
        "_remove_final_layer_norm": False,
    },
    transformer={
        "norm_eps": 1e-5,
        "qkv_bias": True,
        "out_bias": True,
        "layer_norm": True,
        "learned_positions": True,
    },
)
_ROUTED = Family({}, aliases={"num_local_experts": "num_experts"})

FAMILIES = {
    "llama": Family(_LLAMA),
    "sparsellama": Family(_LLAMA),  # ProSparse
    "mistral": Family(_MISTRAL | {"layer_types": None}),
    "bamboo": Family(_MISTRAL),
    "mixtral": replace(_ROUTED, defaults=_MIXTRAL),
    "granite": Family(_GRANITE),
    "granitemoe": Family(_GRANITE | _experts(8, 2)),
    "qwen2": Family(_QWEN | _QWEN_LAYERS, transformer={"qkv_bias": True}),
    "qwen3": Family(
        _QWEN | _QWEN_LAYERS | _BIAS | {"head_dim": 128}, transformer={"qk_norm": "head"}
    ),
    "qwen3_moe": replace(
        _ROUTED,
        defaults=_QWEN3_MOE,
        renamed={"intermediate_size": "moe_intermediate_size"},
        only={"mlp_only_layers": [], "decoder_sparse_step": 1},
        transformer={"qk_norm": "head"},
    ),
    "olmoe": replace(
        _ROUTED, defaults=_OLMOE, only={"clip_qkv": None}, transformer={"qk_norm": "whole"}
    ),
    "opt": _OPT,
}
