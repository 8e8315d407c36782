"""DeepSeek's mixture, which GLM has too: a sigmoid router, shared experts, and dense layers."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from pinfer_tune.plugin import Count, Ffn, ModelSpec, Settings, Size, validate

_SIGMOID = 2  # as a GGUF numbers it

RENAMED = {
    "intermediate_size": "moe_intermediate_size",
    "dense_size": "intermediate_size",
    "num_local_experts": "n_routed_experts",
}
ONLY = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
GGUF_SETTINGS = {
    "feed_forward_length": "dense_size",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
}
GGUF_DEFAULTS = {
    "first_k_dense_replace": 0,
    "routed_scaling_factor": 1,
    "norm_topk_prob": False,
    "n_group": 1,
    "topk_group": 1,
}
GGUF_ONLY = {"expert_gating_func": _SIGMOID}


@dataclass(frozen=True)
class _Own:
    dense_size: Size
    n_shared_experts: Count | Literal[0] | None
    routed_scaling_factor: Annotated[float, Field(ge=0, le=1e6)]  # 0 means unset
    norm_topk_prob: bool
    n_group: Count | Literal[0] | None
    topk_group: Count | Literal[0] | None
    first_k_dense_replace: int = 0
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None


def with_sigmoid_router(model: ModelSpec, settings: Settings) -> ModelSpec:
    own, ffn = validate(_Own, settings), model.main_ffn
    groups = own.n_group or 1
    routed = replace(
        ffn,
        sigmoid_router=True,
        renormalise=own.norm_topk_prob,
        routed_scale=float(np.float32(own.routed_scaling_factor or 1)),  # as a GGUF rounds it
        groups=groups,
        chosen_groups=own.topk_group or groups,
        shared_neurons=ffn.neurons * (own.n_shared_experts or 0),
    )
    dense = [index < own.first_k_dense_replace for index in range(len(model.layers))]
    if own.mlp_layer_types is not None:
        dense = [kind == "dense" for kind in own.mlp_layer_types]
    return model.with_layers("ffn", (Ffn(own.dense_size) if one else routed for one in dense))
