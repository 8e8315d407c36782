"""The keys of a GGUF's header. Each is used, known to change nothing, or refused by name."""

import reprlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from pinfer_tune.hooks import registry
from pinfer_tune.hooks.family import Family, GgufFormat
from pinfer_tune.hooks.nearest_family import lacking_family
from pinfer_tune.model.checkpoint import Count, Size
from pinfer_tune.model.rope import Positions
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import validate

# llama.cpp takes one value of these for each layer, or one for all.
_PER_LAYER = (
    "attention.head_count",
    "attention.head_count_kv",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_used_count",
    "attention.rope_pattern",
)
# The only values at which the engine computes what the key asks for.
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_gating_func": (0, 1),  # none given, and softmax
    "expert_group_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_weights_scale": (0, 1),
    "interleave_moe_layer_step": (0, 1),
    "leading_dense_block_count": (0,),
    "moe_every_n_layers": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "router_logit_softcapping": (0,),
}
_HARMLESS = {
    # The tensors' names and shapes say the same, and those are checked.
    "vocab_size",
    "attention.value_length",
    "expert_shared_feed_forward_length",
    # For embeddings or images, and not for the logits of a text.
    "pooling_type",
    "deepstack_mapping",
    "n_deepstack_layers",
    "rope.dimension_sections",
    "rope.mrope_interleaved",
    "rope.mrope_section",
    "mrope_sections",
    "image_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
    # Granite 4.0 has these even where no layer is Mamba's. Such a layer's tensors are refused.
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    # Unless a family reads it, the context never passes the window, so its layers do not matter.
    "attention.sliding_window_pattern",
    # Converters write these, and neither llama.cpp nor transformers uses them in these families.
    "attention.layer_norm_epsilon",
    "attention.temperature_length",
    "decoder_start_token_id",
    "expert_group_used_count",
    "rope.freq_base_swa",
    "rope.scaling.yarn_ext_factor",
    "tensor_data_layout",
    "use_parallel_residual",
}
# Of the keys outside the architecture's and the tokenizer's, llama.cpp computes only with these.
_ROTATED_WEIGHTS = "prism."
_COMMON_KEYS = (
    "block_count", "embedding_length", "feed_forward_length", "attention.head_count",
    "attention.head_count_kv", "attention.key_length",
)  # fmt: skip
_OTHER_TOWERS = ("vision.", "audio.", "mm.")  # in Ollama's files
PARTIAL_ROPE = "rope.dimension_count"


class Keys(BaseModel):
    """The keys that start with the architecture's name. Where 0 is allowed, it means unset."""

    model_config = ConfigDict(allow_inf_nan=False)

    block_count: Count
    embedding_length: Size
    nextn_predict_layers: Annotated[int, Field(ge=0, le=64)] = 0  # the last blocks, a draft head
    feed_forward_length: Size | Literal[0] = 0
    expert_feed_forward_length: Size | Literal[0] = 0
    context_length: Positions
    expert_count: Annotated[int, Field(ge=0, le=4096)] = 0
    expert_used_count: int = 0
    expert_weights_norm: bool | None = None
    norm_top_k_prob: bool | None = None  # another name for expert_weights_norm
    hidden_activation: str | None = None
    heads: Count = Field(alias="attention.head_count")
    kv_heads: Count | None = Field(None, alias="attention.head_count_kv")
    key_length: Count | None = Field(None, alias="attention.key_length")
    norm_eps: PositiveFloat = Field(alias="attention.layer_norm_rms_epsilon")
    window: NonNegativeInt = Field(0, alias="attention.sliding_window")

    attention_scale: NonNegativeFloat = Field(0, alias="attention.scale")
    embedding_scale: NonNegativeFloat = 0
    residual_scale: NonNegativeFloat = 0
    logit_scale: NonNegativeFloat = 0  # a divisor

    rope_dimensions: int | None = Field(None, alias="rope.dimension_count")
    rope_theta: Annotated[float, Field(gt=1)] = Field(1e4, alias="rope.freq_base")
    rope_type: Literal["none", "linear", "yarn", "longrope"] = Field(
        "linear", alias="rope.scaling.type"
    )
    rope_factor: NonNegativeFloat | None = Field(None, alias="rope.scaling.factor")
    older_rope_factor: NonNegativeFloat = Field(0, alias="rope.scale_linear")
    rope_length: PositiveFloat = Field(1, alias="rope.scaling.attn_factor")  # of queries and keys
    rope_finetuned: bool = Field(True, alias="rope.scaling.finetuned")
    original_context: NonNegativeInt = Field(0, alias="rope.scaling.original_context_length")
    yarn_attn_factor: NonNegativeFloat = Field(0, alias="rope.scaling.yarn_attn_factor")
    yarn_beta_fast: NonNegativeFloat = Field(0, alias="rope.scaling.yarn_beta_fast")
    yarn_beta_slow: NonNegativeFloat = Field(0, alias="rope.scaling.yarn_beta_slow")
    yarn_truncate: bool = Field(True, alias="rope.scaling.yarn_truncate")

    @property
    def head_dim(self) -> int:
        return self.key_length or max(self.embedding_length // self.heads, 1)


def gguf_families() -> dict[str, tuple[Family, GgufFormat]]:
    """The families that have a GGUF format, by the name of its architecture."""
    families = registry.families().values()
    return {f.gguf.architecture: (f, f.gguf) for f in families if isinstance(f.gguf, GgufFormat)}


def _usual_keys(family: Family, form: GgufFormat) -> list[str]:
    """Those that tell its files from other families'."""
    routed = ("expert_count", "expert_used_count") if "num_local_experts" in family.defaults else ()
    return [*_COMMON_KEYS, *routed, *form.settings]


def read_family(values: dict[str, Any]) -> tuple[Family, GgufFormat]:
    if values.get("general.type") == "adapter":
        raise InputError(
            "this is a LoRA adapter, not a whole model; merge it first, with llama.cpp's "
            "llama-export-lora"
        )
    if (kind := str(values.get("general.architecture"))) not in (known := gguf_families()):
        own = [key.removeprefix(f"{kind}.") for key in values if key.startswith(f"{kind}.")]
        keys = {name: _usual_keys(family, form) for name, (family, form) in known.items()}
        raise InputError(lacking_family(kind, own, keys))
    return known[kind]


def read_settings(values: dict[str, Any]) -> dict[str, Any]:
    """What the family's own code needs, by its names in config.json."""
    family, form = read_family(values)
    keys = {f"{form.architecture}.{key}": name for key, name in form.settings.items()}
    stated = {name: values[key] for key, name in keys.items() if key in values}
    return {**family.defaults, **form.defaults, **stated}


def read_keys(values: dict[str, Any]) -> Keys:
    form = read_family(values)[1]
    kind = form.architecture
    if rotated := [key for key in values if key.startswith(_ROTATED_WEIGHTS)]:
        raise InputError(f"rotated weights ({rotated[0]}) are not supported")
    prefix = f"{kind}."
    own = {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
    for key in _PER_LAYER:
        if isinstance(layers := own.get(key), list):
            is_uniform = len(set(layers)) == 1 or key in form.settings  # the family reads the rest
            if len(layers) != own.get("block_count") or not is_uniform:
                raise InputError(f"{kind}.{key} is supported only with one value for all layers")
            own[key] = max(layers)
    own = {key: value for key, value in own.items() if not key.startswith(_OTHER_TOWERS)}
    keys = validate(Keys, own)
    if keys.nextn_predict_layers >= keys.block_count:
        raise InputError(f"{kind}.nextn_predict_layers leaves no layer; this is only a draft head")

    known = {field.alias or name for name, field in Keys.model_fields.items()}
    known |= {*_HARMLESS, *form.settings}
    for key, value in own.items():
        allowed = (form.only[key],) if key in form.only else _ALLOWED_VALUES.get(key, ())
        if value not in allowed and (key in form.only or key not in known):
            raise InputError(f"{kind}.{key} = {reprlib.repr(value)} is not supported")
    if keys.rope_dimensions not in (None, keys.head_dim) and PARTIAL_ROPE not in form.honours:
        raise InputError(
            f"RoPE on a part of each head ({kind}.rope.dimension_count) is not supported"
        )
    return keys


def draft_layers(values: dict[str, Any]) -> int:
    return read_keys(values).nextn_predict_layers
