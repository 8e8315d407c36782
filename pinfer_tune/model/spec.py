"""A model's shapes and constants, layer by layer, whatever file they came from."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

from pinfer_tune.model.attention import Attention, KvType
from pinfer_tune.model.delta_net import DeltaNet
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.latent_attention import LatentAttention
from pinfer_tune.model.ngrams import Ngrams
from pinfer_tune.model.streams import LAYER_BLOCKS, Streams
from pinfer_tune.system.errors import InputError

# The last two change up as well: see model/activations.py.
Activation = Literal["silu", "relu", "gelu", "drelu", "clamped_swiglu"]

# What a layer does across positions. Attention explains the methods that each kind has.
Mixer = Attention | DeltaNet | LatentAttention
# A mixer's fields whose last bits differ between machines.
COMPUTED_FIELDS = ("frequencies", "long_frequencies")


@dataclass(frozen=True)
class LayerSpec:
    """The mixer and then the FFN each read a norm of the residual stream, and add to it."""

    mixer: Mixer | None  # None in a replay
    ffn: Ffn
    output_norms: bool = False  # an RMS norm on what each of the two adds
    layer_scale: bool = False  # a learnt factor on the whole residual stream, at the end
    ngrams: Ngrams | None = None  # their embeddings are added to the residual, at the start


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
    logit_cap: float = 0.0  # unless it is 0, a logit becomes cap * tanh(logit / cap)
    streams: Streams | None = None  # of the residual, where it has several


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
        if self.activation != "clamped_swiglu" and any(ffn.expert_biases for ffn in self.ffns):
            raise InputError("biases inside experts need the clamped SwiGLU")
        plain = self.transformer and self.gated and not self.relu_threshold
        changes_up = self.activation in ("drelu", "clamped_swiglu")
        if (not plain or changes_up) and any(ffn.shared_neurons for ffn in self.ffns):
            raise InputError("a shared expert needs a gated FFN, without FATReLU, dReLU or clamps")
        if self.streams or self.ngrams:
            self._check_streams()

    def _check_streams(self) -> None:
        shape, layers = self.transformer, self.layers
        recurrent = all(isinstance(layers[index].mixer, DeltaNet) for index in self.ngrams)
        if not (shape and shape.streams and recurrent):
            raise InputError("an n-gram table needs several streams, and a linear attention layer")
        scaled = shape.residual_scale != 1 or any(layer.layer_scale for layer in layers)
        normed = any(layer.output_norms or layer.ffn.separate_norms for layer in layers)
        if scaled or normed or shape.layer_norm:
            raise InputError("a residual of several streams can have no further norms or scales")
        shape.streams.check(self.hidden)
        for ngrams in self.ngrams.values():
            ngrams.check(shape.vocab)

    @property
    def streams(self) -> Streams | None:
        return self.transformer.streams if self.transformer else None

    @cached_property
    def ngrams(self) -> dict[int, Ngrams]:
        """By the layers that have a table."""
        return {index: layer.ngrams for index, layer in enumerate(self.layers) if layer.ngrams}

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
    def attentions(self) -> tuple[Attention, ...]:
        """The mixers that are of that kind."""
        return tuple(mixer for mixer in self.mixers if isinstance(mixer, Attention))

    def can_rewind(self, context: int, reached: int, position: int) -> bool:
        """Whether states that have reached one position can go on from an earlier one."""
        return all(mixer.can_rewind(context, reached, position) for mixer in self.distinct_mixers)

    def checkpointed_layers(self, context: int) -> list[int]:
        """Those that cannot always rewind, so that a sequence keeps a copy of their state."""
        return [
            i for i, mixer in enumerate(self.mixers) if not mixer.can_rewind(context, context, 0)
        ]

    def layer_state_bytes(self, context: int) -> list[int]:
        """For each layer: its mixer's state, and then that of any n-grams."""
        sizes = [mixer.state_bytes(context) for mixer in self.mixers]
        for layer, ngrams in self.ngrams.items():
            assert self.streams
            sizes[layer] += ngrams.state_bytes(self.hidden, self.streams.count)
        return sizes

    def state_bytes(self, context: int) -> int:
        """All that one sequence holds."""
        sizes = self.layer_state_bytes(context)
        return sum(sizes) + sum(sizes[layer] for layer in self.checkpointed_layers(context))

    def unfilled_state_bytes(self, context: int, positions: int) -> int:
        """The part of that which a text of so many positions does not need yet."""
        return sum(
            mixer.grown_bytes(context, context) - mixer.grown_bytes(context, positions)
            for mixer in self.mixers
        )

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
        if spec.layer_scale:
            vectors["layer_scale"] = 1
        if streams := self.streams:
            for block in LAYER_BLOCKS:
                vectors |= streams.vectors(block, hidden)
            vectors |= spec.ngrams.vectors(hidden, streams.count) if spec.ngrams else {}
        return vectors | spec.ffn.vectors(hidden)

    def layer_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        """The rows and columns of the matrices that stay in memory, apart from the router."""
        spec, hidden = self.layers[layer], self.hidden
        matrices = spec.mixer.matrices(hidden) if spec.mixer else {}
        if streams := self.streams:
            for block in LAYER_BLOCKS:
                matrices |= streams.matrices(block, hidden)
            matrices |= spec.ngrams.matrices(hidden, streams.count) if spec.ngrams else {}
        return matrices | spec.ffn.shared_matrices(hidden)

    def head_vectors(self) -> dict[str, int]:
        """The length of each norm and bias that comes between the last layer and the head."""
        assert self.transformer
        norms = ("norm", "norm_bias") if self.transformer.layer_norm else ("norm",)
        of_streams = self.streams.vectors("head", self.hidden) if self.streams else {}
        return dict.fromkeys(norms, self.hidden) | of_streams

    def head_matrices(self) -> dict[str, tuple[int, int]]:
        """The same, for matrices."""
        return self.streams.matrices("head", self.hidden) if self.streams else {}

    def expert_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        inward = (self.ffns[layer].neurons, self.hidden)
        return ({"gate": inward} if self.gated else {}) | {"up": inward, "down": inward[::-1]}

    def with_transformer(self, **changes: Any) -> Self:
        assert self.transformer
        return replace(self, transformer=replace(self.transformer, **changes))

    def with_mixers(self, **changes: Any) -> Self:
        """With the same changes to every layer's mixer that is an Attention."""
        changed: dict[Mixer | None, Mixer] = {x: replace(x, **changes) for x in {*self.attentions}}
        layers = (replace(one, mixer=changed.get(one.mixer, one.mixer)) for one in self.layers)
        return replace(self, layers=tuple(layers))

    def with_kv_type(self, kv_type: KvType) -> Self:
        is_same = all(mixer.kv_type == kv_type for mixer in self.attentions)
        return self if is_same else self.with_mixers(kv_type=kv_type)

    def with_layers(self, field: Literal["mixer", "ffn"], values: Iterable[Any]) -> Self:
        """With another mixer, or another FFN, for each layer."""
        values = list(values)
        if len(values) != len(self.layers):
            raise InputError(f"it describes {len(values)} layers, and has {len(self.layers)}")
        pairs = zip(self.layers, values, strict=True)
        return replace(self, layers=tuple(replace(one, **{field: new}) for one, new in pairs))

    def with_ffns(self, **changes: Any) -> Self:
        """With the same changes to every layer's FFN."""
        layers = (replace(layer, ffn=replace(layer.ffn, **changes)) for layer in self.layers)
        return replace(self, layers=tuple(layers))


def _without_defaults(described: Any) -> Any:
    if not is_dataclass(described):
        return described
    values = {f.name: (getattr(described, f.name), f.default) for f in fields(described)}
    plain = {name: _without_defaults(v) for name, (v, usual) in values.items() if v != usual}
    for name in plain.keys() & COMPUTED_FIELDS:
        plain[name] = [f"{x:.3e}" for x in plain[name]]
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
