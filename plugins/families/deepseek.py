"""DeepSeek V3, Kimi K2 and GLM-4.7-Flash: latent attention, and a sigmoid router.

The Llama that a reader builds gives the rotary part of a head.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pinfer_tune.plugins.families import _sigmoid_router as mixture
from pydantic import Field

from pinfer_tune.plugin import (
    Count,
    Family,
    GgufFormat,
    LatentAttention,
    ModelSpec,
    Rope,
    Settings,
    Size,
    common_defaults,
    validate,
)

_V3 = common_defaults(vocab=129280, hidden=7168, neurons=2048, layers=61, heads=128) | {
    "max_position_embeddings": 4096,
    "head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "dense_size": 18432,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "num_mtp_layers": 1,
}
_GLM = (
    _V3
    | common_defaults(vocab=154880, hidden=2048, neurons=1536, layers=47, heads=20)
    | {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "head_dim": 64,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "q_lora_rank": 768,
        "num_local_experts": 64,
        "num_experts_per_tok": 4,
        "dense_size": 10240,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
    }
)
_Factor = Annotated[float, Field(ge=0, le=1e5)]
# The hidden size and experts of two models whose first GGUF files lack some of their settings.
_V3_SHAPE, _K2_SHAPE = (7168, 256), (7168, 384)


@dataclass(frozen=True)
class _Own:
    qk_nope_head_dim: Count
    v_head_dim: Count
    kv_lora_rank: Size
    q_lora_rank: Annotated[int, Field(ge=0, le=1 << 21)] | None
    rope_scaling: dict[str, Any] | None
    rope_parameters: dict[str, Any] | None
    # Only a GGUF has these. In older files, the usual keys give the sizes of a head.
    key_length: Count | None = None
    key_length_mla: Count | None = None
    value_length: Count | None = None
    value_length_mla: Count | None = None
    yarn_factor: _Factor = 0
    yarn_log_multiplier: _Factor = 0

    @property
    def query_length(self) -> float:
        """Under RoPE scaling, the whole of each query and each key is lengthened."""
        if self.yarn_factor:
            return 1 + self.yarn_log_multiplier * math.log(max(self.yarn_factor, 1))
        given = self.rope_scaling or self.rope_parameters or {}
        rope = validate(Rope, {key: value for key, value in given.items() if value is not None})
        is_scaled = rope.rope_type != "default"
        return 1 + is_scaled * 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1))


def _adapt(model: ModelSpec, settings: Settings) -> ModelSpec:
    own, base = validate(_Own, settings), model.attentions[0]
    turning = 2 * len(base.frequencies)
    query_dim = own.key_length_mla or own.key_length or own.qk_nope_head_dim + turning
    latent = LatentAttention(
        heads=base.heads,
        rank=own.kv_lora_rank,
        query_rank=own.q_lora_rank or 0,
        plain_dim=query_dim - turning,
        value_dim=own.value_length_mla or own.value_length or own.v_head_dim,
        frequencies=base.frequencies,
        attention_scale=own.query_length**2 * query_dim**-0.5,
        rotary_scale=round(
            base.rotary_scale * (base.attention_scale * base.head_dim**0.5) ** 0.5, 9
        ),
    )
    model = model.with_layers("mixer", [latent] * len(model.layers))
    if settings["n_group"] is None and (model.hidden, model.main_ffn.experts) == _V3_SHAPE:
        settings = {**settings, "n_group": _V3["n_group"], "topk_group": _V3["topk_group"]}
    return mixture.with_sigmoid_router(model, settings)


def _gguf_rope(settings: Settings) -> dict[str, float]:
    """The header has a tenth of mscale_all_dim. In these models, mscale equals that."""
    scale = 10 * validate(_Own, settings).yarn_log_multiplier
    fields = {"mscale": scale, "mscale_all_dim": scale}
    is_k2 = (settings.get("embedding_length"), settings.get("expert_count")) == _K2_SHAPE
    return fields | {"beta_fast": 1} if is_k2 and "yarn_beta_fast" not in settings else fields


_GGUF = GgufFormat(
    "deepseek2",
    settings=mixture.GGUF_SETTINGS
    | {
        "attention.q_lora_rank": "q_lora_rank",
        "attention.kv_lora_rank": "kv_lora_rank",
        **{
            f"attention.{key}": key
            for key in ("key_length", "key_length_mla", "value_length", "value_length_mla")
        },
        "embedding_length": "embedding_length",
        "expert_count": "expert_count",
        "rope.scaling.factor": "yarn_factor",
        "rope.scaling.yarn_beta_fast": "yarn_beta_fast",
        "rope.scaling.yarn_log_multiplier": "yarn_log_multiplier",
    },
    defaults=mixture.GGUF_DEFAULTS | {"q_lora_rank": None, "n_group": None, "topk_group": None},
    honours=("rope.dimension_count",),
    only=mixture.GGUF_ONLY,
    rope=_gguf_rope,
    yarn_details=("mscale", "mscale_all_dim", "beta_fast"),
)
_family = partial(
    Family,
    adapt=_adapt,
    renamed=mixture.RENAMED | {"head_dim": "qk_rope_head_dim"},
    only=mixture.ONLY | {"rope_interleave": True, "attention_bias": False},
    stop_token=1,
)

FAMILIES = [
    _family("deepseek_v3", _V3, gguf=_GGUF),
    _family("kimi_k2", _V3, gguf="deepseek2", wrappers={"kimi_k25": False}),
    # transformers takes its dense layers from mlp_layer_types alone.
    _family(
        "glm4_moe_lite",
        _GLM,
        gguf="deepseek2",
        translate=lambda config: {**config, "first_k_dense_replace": 1},
        tokenizer_class_is_fixed=True,
    ),
]
