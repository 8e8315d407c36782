"""Describes a model from its config.json, and refuses what the engine would compute wrongly."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pinfer_tune.plugins.huggingface.families import FAMILIES, Family
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat

from pinfer_tune.model.checkpoint import Count, Size
from pinfer_tune.model.rope import Rope
from pinfer_tune.model.spec import Activation, ModelSpec, Transformer
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import validate

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu", "swish": "silu", "relu": "relu", "fatrelu": "relu",
}  # fmt: skip
_UNSUPPORTED = {
    "mlp_bias": "biases in a gated FFN",
    "quantization_config": "weights that are already quantised",
    "per_layer_config": "settings that differ between layers",
    "configuration_files": "configs for each version of transformers",
}
_ONLY = {"is_causal": True, "use_bidirectional_attention": False}  # in every family

_Positions = Annotated[int, Field(gt=0)]


class Config(BaseModel):
    """A default here is for the families that lack the key, and switches its feature off."""

    model_config = ConfigDict(allow_inf_nan=False)

    hidden_size: Size
    intermediate_size: Size
    vocab_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str
    hidden_act_param: NonNegativeFloat = 0
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: _Positions
    tie_word_embeddings: bool
    attention_bias: bool = False
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: _Positions | None = None
    sliding_window: Size | None = None
    use_sliding_window: bool | None = True
    max_window_layers: int | None = 0  # the first layer with a window
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    num_local_experts: Count = 1
    num_experts_per_tok: Count = 0
    norm_topk_prob: bool = True
    attention_multiplier: PositiveFloat | None = None
    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1

    @property
    def head_size(self) -> int:
        return self.head_dim or max(self.hidden_size // self.num_attention_heads, 1)

    @property
    def window(self) -> int | None:
        """None unless some layer has one."""
        used = (self.max_window_layers or 0) < self.num_hidden_layers
        if self.layer_types is not None:
            used = "sliding_attention" in self.layer_types
        return self.sliding_window if self.use_sliding_window and used else None

    @property
    def scaling(self) -> dict[str, Any]:
        """RoPE's settings, under their older name or their newer one."""
        given = self.rope_scaling or self.rope_parameters or {}
        return {key: value for key, value in given.items() if value is not None}

    def rope(self) -> Rope:
        if nested := [key for key, value in self.scaling.items() if isinstance(value, dict)]:
            raise InputError(f"RoPE settings for a kind of layer ({nested[0]}) are not supported")
        positions = self.max_position_embeddings
        settings = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": positions,
        } | self.scaling
        if self.original_max_position_embeddings:  # the outer one wins
            settings["original_max_position_embeddings"] = self.original_max_position_embeddings
        rope = validate(Rope, {k: v for k, v in settings.items() if v is not None}, "config.json")
        if "factor" in self.scaling:
            return rope
        if rope.rope_type in ("linear", "llama3"):
            raise InputError(f"RoPE scaling of type {rope.rope_type!r} lacks its factor")
        return rope.model_copy(update={"factor": positions / rope.original_max_position_embeddings})

    def activation(self, kind: str) -> tuple[Activation, float]:
        """With FATReLU's threshold."""
        activation = _ACTIVATIONS.get(self.hidden_act)
        if not activation or (kind == "bamboo" and self.hidden_act != "relu"):
            raise InputError(f"the activation {self.hidden_act!r} is not supported")
        threshold = self.hidden_act_param if self.hidden_act == "fatrelu" else 0.0
        return "drelu" if kind == "bamboo" else activation, threshold


def read_config(family: Family, content: dict[str, Any]) -> Config:
    settings = family.defaults | family.stated(content)
    if settings.get("rope_theta") is None:
        settings["rope_theta"] = family.defaults.get("rope_theta")
    return validate(Config, settings, "config.json")


def check_values(family: Family, content: dict[str, Any]) -> None:
    for key, value in (_ONLY | family.only).items():
        if content.get(key) not in (None, value):
            raise InputError(f"{key} = {content[key]} is not supported")


def _transformer(family: Family, config: Config) -> Transformer:
    heads, head_dim, rope = config.num_attention_heads, config.head_size, config.rope()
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
        attention_scale=rope.attention_scale * (config.attention_multiplier or head_dim**-0.5),
        tied_head=config.tie_word_embeddings,
        trained_context=config.max_position_embeddings,
        sliding_window=config.window,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    return replace(plain, **family.transformer)


def architecture(content: dict[str, Any]) -> ModelSpec:
    if (kind := str(content.get("model_type"))) not in FAMILIES:
        raise InputError(
            f"the architecture {kind!r} is not supported; these are: {', '.join(FAMILIES)}. "
            "Any other can be tuned as a replay, from pinfer_tune.capture()"
        )
    for key, what in _UNSUPPORTED.items():
        if content.get(key):
            raise InputError(f"{what} ({key}) are not supported")
    check_values(family := FAMILIES[kind], content)
    config = read_config(family, content)
    if (width := content.get("word_embed_proj_dim")) not in (None, config.hidden_size):
        raise InputError(f"word_embed_proj_dim = {width} is not supported")
    activation, threshold = config.activation(kind)
    return ModelSpec(
        name=kind,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        neurons=config.intermediate_size,
        activation=activation,
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        gated=kind != "opt",
        transformer=_transformer(family, config),
        biased=kind == "opt",
        relu_threshold=threshold,
        renormalise=config.norm_topk_prob,
    )


def as_identified(model: ModelSpec, content: dict[str, Any]) -> ModelSpec:
    """The architecture as it enters a checkpoint's identity, which tuned configs hold.

    Two limits on the context, which change no result, enter in a fixed form: the window even where
    no layer uses it, and outside Qwen an omitted number of positions as 2,048.
    """
    assert model.transformer
    config = read_config(FAMILIES[model.name], content)
    known = "max_position_embeddings" in content or model.name.startswith("qwen")
    shape = replace(
        model.transformer,
        trained_context=config.max_position_embeddings if known else 2048,
        sliding_window=config.sliding_window if config.use_sliding_window else None,
    )
    if shape.attention_scale == 1 and "attention_multiplier" not in content:
        shape = replace(shape, attention_scale=1)  # the digest tells 1 from 1.0
    return replace(model, transformer=shape)
