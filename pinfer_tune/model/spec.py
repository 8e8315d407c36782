"""A model's shapes and constants, whatever file they came from."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

from pinfer_tune.system.errors import InputError

Activation = Literal["silu", "relu", "gelu", "drelu"]  # drelu has a ReLU on up as well


@dataclass(frozen=True)
class Transformer:
    """What surrounds the FFN layers in a decoder that normalises before attention and FFN."""

    vocab: int
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...]  # radians per position, for each pair of a head's dimensions
    norm_eps: float
    attention_scale: float
    tied_head: bool
    trained_context: int
    sliding_window: int | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "whole"] | None = None  # an RMS norm on queries and keys
    layer_norm: bool = False  # with a mean and a bias, in place of RMS norms
    learned_positions: bool = False  # added to the embedding; the frequencies are then 0

    def __post_init__(self) -> None:
        sizes = (self.vocab, self.heads, self.kv_heads, self.head_dim)
        if (
            min(sizes) < 1
            or self.heads % self.kv_heads
            or self.head_dim != 2 * len(self.frequencies)
        ):
            raise InputError(
                f"{self.heads} heads of size {self.head_dim} "
                f"cannot share {self.kv_heads} rotary KV heads"
            )


@dataclass(frozen=True)
class ModelSpec:
    """A whole model, or without a transformer, a replay of FFN layers on recorded inputs."""

    name: str
    layers: int
    hidden: int
    neurons: int  # in one expert; a dense layer is one expert
    activation: Activation
    experts: int = 1
    top_k: int = 0  # experts for each token; 0 without a router
    gated: bool = True
    transformer: Transformer | None = None
    replay_tokens: int = 0
    synthetic: bool = False
    biased: bool = False  # before the activation, and after down
    relu_threshold: float = 0.0  # FATReLU: a gate that is no larger counts as 0
    renormalise: bool = True  # the router's softmax is over the chosen experts, not over all

    def __post_init__(self) -> None:
        if not 0 <= self.top_k <= self.experts or (self.experts > 1 and not self.top_k):
            raise InputError(f"a token cannot use {self.top_k} of {self.experts} experts")
        if self.biased and self.top_k:
            raise InputError("biases inside experts are not supported")

    @property
    def rectified(self) -> bool:
        """Whether a neuron with a negative gate adds exactly nothing."""
        return self.activation in ("relu", "drelu")

    @property
    def selectors(self) -> tuple[str, ...]:
        """The lossless selectors that apply: first the one that skips nothing, last the default."""
        if self.top_k:
            return ("router",)
        return ("dense", "gate_first") if self.rectified else ("dense",)

    @property
    def label(self) -> str | None:
        """What must be said beside any speed measured on this model."""
        labels = ["synthetic"] * self.synthetic + ["FFN-only"] * (self.transformer is None)
        return ", ".join(labels) or None


def identifying(described: Any) -> Any:
    """A description as plain data for a digest, which no later field with a default changes."""
    if not is_dataclass(described):
        return described
    values = {f.name: (getattr(described, f.name), f.default) for f in fields(described)}
    plain = {name: identifying(value) for name, (value, usual) in values.items() if value != usual}
    if "frequencies" in plain:  # they are computed, so their last bit differs between machines
        plain["frequencies"] = [f"{x:.3e}" for x in plain["frequencies"]]
    return plain
