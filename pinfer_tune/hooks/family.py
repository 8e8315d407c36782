"""A model family, described by how it differs from Llama.

A reader builds a Llama from the settings that all families share, and the family then adapts it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pinfer_tune.model.spec import Activation, ModelSpec

Settings = Mapping[str, Any]  # by Llama's names in config.json, with any of the family's own


def common_defaults(
    vocab: int = 32000, hidden: int = 4096, neurons: int = 11008, layers: int = 32, heads: int = 32
) -> dict[str, Any]:
    """The keys that every family with rotary positions reads, and their usual defaults."""
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": neurons,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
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


_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "fatrelu": "relu",
}


@dataclass(frozen=True)
class GgufFormat:
    """How llama.cpp stores a family. Keys are given without the architecture's prefix."""

    architecture: str
    # The family's own settings, by the keys that hold them.
    settings: Mapping[str, str] = field(default_factory=dict)
    defaults: Settings = field(default_factory=dict)  # of those, where a checkpoint's differ
    # Settings that say for each layer whether it has a tensor, with that tensor's name.
    tensors: Mapping[str, str] = field(default_factory=dict)
    honours: tuple[str, ...] = ()  # keys that llama.cpp passes over in most families, but not here
    only: Mapping[str, Any] = field(default_factory=dict)  # keys with one supported value
    # Tensor names that are not Llama's. Of several, the first that the file has is used.
    modules: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    activation: Activation = "silu"
    renormalise: bool = True  # as in Ffn
    paired_rows: bool = False  # the two rows that RoPE turns together are neighbours
    gate_in_up: bool = False  # a dense layer's up tensor holds its gate first
    ignores_windows: bool = False  # llama.cpp lets every layer see the whole context
    # Fields of Rope that the usual keys do not give, from the family's settings.
    rope: Callable[[Settings], Mapping[str, Any]] = lambda settings: {}
    yarn_details: tuple[str, ...] = ()  # fields of Rope that llama.cpp expects in this family
    config_family: str | None = None  # reads a config beside the file that names no family
    # Names any setting of a checkpoint that the converter drops, and that changes the result.
    loses: Callable[[ModelSpec], str | None] = lambda model: None


@dataclass(frozen=True)
class Family:
    name: str  # the model_type in config.json
    # Every key that the family's code in transformers reads. Any other key has no effect.
    defaults: Settings
    adapt: Callable[[ModelSpec, Settings], ModelSpec] = lambda model, settings: model
    # Its own format in a GGUF, or the architecture of another family that it is stored as.
    gguf: GgufFormat | str | None = None

    # config.json
    # The multimodal model_types that hold it as text_config, each with its tie_word_embeddings.
    wrappers: Mapping[str, bool] = field(default_factory=dict)
    translate: Callable[[Settings], Settings] = lambda config: config  # comes before the rest
    renamed: Mapping[str, str] = field(default_factory=dict)  # the family's own name for a key
    aliases: Mapping[str, str] = field(default_factory=dict)  # a second name for a key
    only: Mapping[str, Any] = field(default_factory=dict)  # keys with one supported value
    activations: Mapping[str, Activation] = field(default_factory=lambda: _ACTIVATIONS)
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")  # that it may list

    # A checkpoint's tensors. Of several names for a module, the first that the files have is used.
    modules: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    added_to_norms: float = 0  # 1 where a norm multiplies by 1 + weight
    first_position: int = 0  # the row of position 0, where positions are learnt

    # The tokenizer, as transformers chooses it. The class "" takes tokenizer.json as it is.
    tokenizer_class: str = ""  # where the files name none
    tokenizer_class_is_fixed: bool = False  # it is used whichever class the files name
    stop_token: int | None = 2  # where config.json has no eos_token_id

    @property
    def gguf_architecture(self) -> str | None:
        return self.gguf.architecture if isinstance(self.gguf, GgufFormat) else self.gguf

    @property
    def config_keys(self) -> list[str]:
        return [self.renamed.get(key, key) for key in self.defaults]

    def stated(self, config: Settings) -> dict[str, Any]:
        """The settings that a config.json gives itself."""
        config = self.translate(config)
        return {
            key: config[name]
            for key in self.defaults
            for name in (self.renamed.get(key, key), self.aliases.get(key, ""))
            if name in config
        }
