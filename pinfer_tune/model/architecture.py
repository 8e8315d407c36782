"""A model's shapes and constants, whatever file they came from."""

from dataclasses import dataclass
from typing import Literal

from pinfer_tune.errors import InputError

Activation = Literal["silu", "relu"]


@dataclass(frozen=True)
class Transformer:
    """What surrounds the FFN layers in a decoder with RMS norms and rotary attention."""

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
class Architecture:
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

    def __post_init__(self) -> None:
        if not 0 <= self.top_k <= self.experts or (self.experts > 1 and not self.top_k):
            raise InputError(f"a token cannot use {self.top_k} of {self.experts} experts")

    @property
    def selectors(self) -> tuple[str, ...]:
        """The lossless selectors that apply: first the one that skips nothing, last the default."""
        if self.top_k:
            return ("router",)
        return ("dense", "gate_first") if self.activation == "relu" else ("dense",)

    @property
    def label(self) -> str | None:
        """What must be said beside any speed measured on this model."""
        labels = ["synthetic"] * self.synthetic + ["FFN-only"] * (self.transformer is None)
        return ", ".join(labels) or None
