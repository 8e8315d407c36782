"""A model's shapes and constants, layer by layer, whatever file they came from."""

from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

from pinfer_tune.model.attention import Attention
from pinfer_tune.system.errors import InputError

Activation = Literal["silu", "relu", "gelu", "drelu"]  # drelu has a ReLU on up as well

# What a layer does across positions. Each kind has the methods and class variables of Attention.
Mixer = Attention


@dataclass(frozen=True)
class Ffn:
    """A layer's feed-forward network. Its experts stream, and a dense one is a single expert."""

    neurons: int  # in one expert
    experts: int = 1
    top_k: int = 0  # experts for each token; 0 without a router
    renormalise: bool = True  # the router's softmax is over the chosen experts, not over all
    shared_neurons: int = 0  # of an expert that every token uses, and that stays in memory
    shared_output_gate: bool = False  # a sigmoid of the input scales that expert's output

    def __post_init__(self) -> None:
        if not 0 <= self.top_k <= self.experts or (self.experts > 1 and not self.top_k):
            raise InputError(f"a token cannot use {self.top_k} of {self.experts} experts")

    @property
    def active_share(self) -> float:
        """The share of the experts that one token uses."""
        return (self.top_k or 1) / self.experts

    def shared_matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        if not self.shared_neurons:
            return {}
        inward = (self.shared_neurons, hidden)
        return {"shared_gate": inward, "shared_up": inward, "shared_down": inward[::-1]}


@dataclass(frozen=True)
class LayerSpec:
    """The mixer and then the FFN each read a norm of the residual stream, and add to it."""

    mixer: Mixer | None  # None in a replay
    ffn: Ffn
    output_norms: bool = False  # an RMS norm on what each of the two adds


@dataclass(frozen=True)
class Transformer:
    """What surrounds the layers: the embedding, the kind of norm, and the head."""

    vocab: int
    norm_eps: float
    tied_head: bool
    trained_context: int
    # The context may not pass this. It stands for a sliding window whose layers are not described.
    context_limit: int | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    layer_norm: bool = False  # with a mean and a bias, in place of RMS norms
    learned_positions: bool = False  # added to the embedding


@dataclass(frozen=True)
class ModelSpec:
    """A whole model, or without a transformer, a replay of FFN layers on recorded inputs."""

    name: str
    layers: tuple[LayerSpec, ...]
    hidden: int
    activation: Activation
    gated: bool = True
    transformer: Transformer | None = None
    replay_tokens: int = 0
    synthetic: bool = False
    biased: bool = False  # before the activation, and after down
    relu_threshold: float = 0.0  # FATReLU: a gate that is no larger counts as 0

    def __post_init__(self) -> None:
        if not self.layers or any(bool(one.mixer) != bool(self.transformer) for one in self.layers):
            raise InputError("a model needs layers, each with a mixer unless it is a replay")
        if self.biased and self.main_ffn.top_k:
            raise InputError("biases inside experts are not supported")
        plain = self.transformer and self.gated and not self.relu_threshold
        if (not plain or self.activation == "drelu") and any(f.shared_neurons for f in self.ffns):
            raise InputError("a shared expert needs a gated FFN, without FATReLU or dReLU")

    @cached_property
    def ffns(self) -> tuple[Ffn, ...]:
        return tuple(layer.ffn for layer in self.layers)

    @cached_property
    def mixers(self) -> tuple[Mixer, ...]:
        """Each layer's, or none in a replay."""
        return tuple(layer.mixer for layer in self.layers if layer.mixer)

    @cached_property
    def distinct_mixers(self) -> frozenset[Mixer]:
        return frozenset(self.mixers)

    @cached_property
    def main_ffn(self) -> Ffn:
        """The FFN that decides how the model streams: a routed one, if any layer has one."""
        return max(self.ffns, key=lambda ffn: (ffn.experts, ffn.top_k, ffn.neurons))

    @property
    def rectified(self) -> bool:
        """Whether a neuron with a negative gate adds exactly nothing."""
        return self.activation in ("relu", "drelu")

    @property
    def selectors(self) -> tuple[str, ...]:
        """The lossless selectors that apply: first the one that skips nothing, last the default."""
        if self.main_ffn.top_k:
            return ("router",)
        return ("dense", "gate_first") if self.rectified else ("dense",)

    @property
    def label(self) -> str | None:
        """What must be said beside any speed measured on this model."""
        labels = ["synthetic"] * self.synthetic + ["FFN-only"] * (self.transformer is None)
        return ", ".join(labels) or None

    def layer_vectors(self, layer: int) -> dict[str, int]:
        """The length of each norm and bias that a layer has."""
        spec, hidden, vectors = self.layers[layer], self.hidden, dict[str, int]()
        if self.transformer and spec.mixer:
            for norm in ("attention_norm", "ffn_norm"):
                vectors[norm] = hidden
                if self.transformer.layer_norm:
                    vectors[f"{norm}_bias"] = hidden
            vectors |= spec.mixer.vectors(hidden)
        if self.biased:
            vectors |= {"gate_bias": spec.ffn.neurons, "down_bias": hidden}
        if spec.output_norms:
            vectors |= {"attention_output_norm": hidden, "ffn_output_norm": hidden}
        if spec.ffn.shared_output_gate:
            vectors["shared_output_gate"] = hidden
        return vectors

    def layer_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        """The rows and columns of the matrices of a layer's mixer and shared expert."""
        spec = self.layers[layer]
        of_mixer = spec.mixer.matrices(self.hidden) if spec.mixer else {}
        return of_mixer | spec.ffn.shared_matrices(self.hidden)

    def expert_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        inward = (self.ffns[layer].neurons, self.hidden)
        return ({"gate": inward} if self.gated else {}) | {"up": inward, "down": inward[::-1]}

    def with_transformer(self, **changes: Any) -> Self:
        assert self.transformer
        return replace(self, transformer=replace(self.transformer, **changes))

    def with_mixers(self, **changes: Any) -> Self:
        """With the same changes to every layer's mixer."""
        pairs = zip(self.layers, self.mixers, strict=True)
        layers = (replace(layer, mixer=replace(mixer, **changes)) for layer, mixer in pairs)
        return replace(self, layers=tuple(layers))

    def with_ffns(self, **changes: Any) -> Self:
        """With the same changes to every layer's FFN."""
        layers = (replace(layer, ffn=replace(layer.ffn, **changes)) for layer in self.layers)
        return replace(self, layers=tuple(layers))


def _without_defaults(described: Any) -> Any:
    if not is_dataclass(described):
        return described
    values = {f.name: (getattr(described, f.name), f.default) for f in fields(described)}
    plain = {name: _without_defaults(v) for name, (v, usual) in values.items() if v != usual}
    if "frequencies" in plain:  # they are computed, so their last bit differs between machines
        plain["frequencies"] = [f"{x:.3e}" for x in plain["frequencies"]]
    return plain


def identifying(model: ModelSpec) -> dict[str, Any]:
    """The model as plain data for a digest, which no later field with a default changes.

    Tuned configs hold that digest, so this form is fixed. Equal layers are written once in it.
    """
    plain: dict[str, Any] = _without_defaults(model)
    outer = plain.get("transformer", {})
    if "context_limit" in outer:
        outer["sliding_window"] = outer.pop("context_limit")
    if len(set(model.layers)) > 1:
        return plain | {"layers": [_without_defaults(layer) for layer in model.layers]}
    layer = _without_defaults(model.layers[0])
    outer |= layer.pop("mixer") or {}
    return {**plain, **layer.pop("ffn"), **layer, "layers": len(model.layers)}
