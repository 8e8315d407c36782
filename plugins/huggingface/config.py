"""Describes a model from its config.json, and refuses what the engine would compute wrongly."""

from typing import Any

from pinfer_tune.plugins.huggingface.quantised import check_quantization
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat

from pinfer_tune.hooks import registry
from pinfer_tune.hooks.family import Family
from pinfer_tune.hooks.nearest_family import lacking_family
from pinfer_tune.model.attention import Attention
from pinfer_tune.model.checkpoint import Count, Size
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.rope import Positions, Rope
from pinfer_tune.model.spec import Activation, LayerSpec, ModelSpec, Transformer
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import validate

_UNSUPPORTED = {
    "mlp_bias": "biases in a gated FFN",
    "per_layer_config": "settings that differ between layers",
    "configuration_files": "configs for each version of transformers",
}
_ONLY = {"is_causal": True, "use_bidirectional_attention": False}  # in every family

_OUTER_KEYS = ("tie_word_embeddings", "quantization_config")  # a multimodal config's own win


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
    max_position_embeddings: Positions
    tie_word_embeddings: bool
    attention_bias: bool = False
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Positions | None = None
    sliding_window: Size | None = None
    use_sliding_window: bool | None = True
    max_window_layers: int | None = 0  # the first layer with a window
    layer_types: list[str] | None = None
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
        """The sliding window, or None if no layer uses one."""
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
        if "factor" in self.scaling or rope.rope_type == "proportional":
            return rope
        if rope.rope_type in ("linear", "llama3"):
            raise InputError(f"RoPE scaling of type {rope.rope_type!r} lacks its factor")
        return rope.model_copy(update={"factor": positions / rope.original_max_position_embeddings})

    def activation(self, family: Family) -> tuple[Activation, float]:
        """Returns the activation and FATReLU's threshold."""
        if not (activation := family.activations.get(self.hidden_act)):
            raise InputError(f"the activation {self.hidden_act!r} is not supported")
        return activation, self.hidden_act_param if self.hidden_act == "fatrelu" else 0.0


def text_config(content: dict[str, Any]) -> dict[str, Any]:
    """The language model's own config, where that of a multimodal model that we know holds it."""
    kind, inner = str(content.get("model_type")), content.get("text_config")
    holders = [family for family in registry.families().values() if kind in family.wrappers]
    if not holders or not isinstance(inner, dict):
        return content
    usual = {"model_type": holders[0].name, "tie_word_embeddings": holders[0].wrappers[kind]}
    outer = {key: content[key] for key in _OUTER_KEYS if content.get(key) is not None}
    return usual | inner | outer


def family_of(content: dict[str, Any]) -> Family:
    families, content = registry.families(), text_config(content)
    if (kind := str(content.get("model_type"))) not in families:
        inner = content.get("text_config")
        keys = {name: family.config_keys for name, family in families.items()}
        refusal = lacking_family(kind, inner if isinstance(inner, dict) else content, keys)
        advice = "Any other can be tuned as a replay, from pinfer_tune.capture()"
        raise InputError(f"{'; '.join([refusal, *registry.failures()])}. {advice}")
    return families[kind]


def read_config(family: Family, content: dict[str, Any]) -> Config:
    settings = {**family.defaults, **family.stated(content)}
    if settings.get("rope_theta") is None:
        settings["rope_theta"] = family.defaults.get("rope_theta")
    return validate(Config, settings, "config.json")


def check_values(family: Family, content: dict[str, Any]) -> None:
    content = dict(family.translate(content))
    for key, value in {**_ONLY, **family.only}.items():
        given = content.get(key)
        if isinstance(given, str) and type(value) in (int, float):  # a number in quotes
            given = validate(float, given, key)
        if given not in (None, value):
            raise InputError(f"{key} = {content[key]} is not supported")


def _as_llama(family: Family, config: Config) -> ModelSpec:
    """Builds a model from the keys that all families share."""
    heads, head_dim, rope = config.num_attention_heads, config.head_size, config.rope()
    if rope.partial_rotary_factor != 1 and family.defaults.get("partial_rotary_factor") is None:
        raise InputError("RoPE on a part of each head (partial_rotary_factor) is not supported")
    if unknown := set(config.layer_types or ()) - set(family.layer_types):
        raise InputError(f"layer_types has {min(unknown)!r}, which is not supported in this family")
    attention = Attention(
        heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head_dim=head_dim,
        **rope.attention_fields(head_dim, config.attention_multiplier or head_dim**-0.5),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    ffn = Ffn(
        neurons=config.intermediate_size,
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        renormalise=config.norm_topk_prob,
    )
    transformer = Transformer(
        vocab=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        trained_context=config.max_position_embeddings,
        context_limit=config.window,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
    activation, threshold = config.activation(family)
    return ModelSpec(
        name=family.name,
        layers=(LayerSpec(attention, ffn),) * config.num_hidden_layers,
        hidden=config.hidden_size,
        activation=activation,
        transformer=transformer,
        relu_threshold=threshold,
    )


def architecture(content: dict[str, Any]) -> ModelSpec:
    family, content = family_of(content), text_config(content)
    check_quantization(content.get("quantization_config"))
    translated = family.translate(content)
    for key, what in _UNSUPPORTED.items():
        if translated.get(key):
            raise InputError(f"{what} ({key}) are not supported")
    check_values(family, content)
    model = _as_llama(family, read_config(family, content))
    return family.adapt(model, {**family.defaults, **family.stated(content)})


def as_identified(model: ModelSpec, content: dict[str, Any]) -> ModelSpec:
    """The architecture as it enters a checkpoint's identity, which tuned configs hold.

    Two limits on the context, which change no result, enter in a fixed form: the window even where
    no layer uses it, and outside Qwen an omitted number of positions as 2,048.
    """
    config = read_config(family_of(content), content := text_config(content))
    known = "max_position_embeddings" in content or model.name.startswith("qwen")
    model = model.with_transformer(
        trained_context=config.max_position_embeddings if known else 2048,
        context_limit=config.sliding_window if config.use_sliding_window else None,
    )
    scales = {mixer.attention_scale for mixer in model.attentions}
    if scales == {1} and "attention_multiplier" not in content:
        return model.with_mixers(attention_scale=1)  # the digest tells 1 from 1.0
    return model
