"""The knobs."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune.errors import InputError

MAX_SPARSITY, MAX_SLACK = 0.99, 10
MAX_PREFETCH_DEPTH = 8
MAX_CHUNK_SIZE = 256  # PT_MAX_TOKENS

CachePolicy = Literal["lru", "decay", "window"]
LossyKnob = Literal["sparsity", "routing_slack"]


class Params(BaseModel):
    """A value for every knob."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    cluster_size: int = Field(ge=1, description="Neurons that are read and cached together")
    cache_size: int = Field(ge=0, lt=1 << 60, description="Bytes of slots for cold clusters")
    hot_neuron_threshold: float = Field(
        ge=0, le=1, description="Share of the profile's activations that pinned clusters cover"
    )
    prefetch_depth: int = Field(
        ge=0, le=MAX_PREFETCH_DEPTH, description="Layers ahead to predict and read; 0 is off"
    )
    prefetch_quota: int = Field(
        default=0, ge=0, lt=1 << 60, description="Bytes to prefetch for each layer; 0 is no limit"
    )
    cache_policy: CachePolicy = Field(default="lru", description="Which cluster is evicted")
    cache_window_size: int = Field(
        default=16, ge=1, le=64, description="Tokens: the window's length, or decay's half-life"
    )
    io_depth: int = Field(default=8, ge=1, le=128, description="Reads in flight")
    merge_size: int = Field(
        default=256 << 10,
        ge=0,
        lt=1 << 60,
        description="Neighbouring clusters join one read up to these bytes",
    )
    threads: int = Field(ge=1, le=1024, description="Compute threads")
    chunk_size: int = Field(
        default=64, ge=1, le=MAX_CHUNK_SIZE, description="Prompt tokens computed together"
    )
    selector: str = Field(description="What decides which neurons a token needs")
    sparsity: tuple[Annotated[float, Field(ge=0, le=MAX_SPARSITY)], ...] = Field(
        default=(), description="Share of the neurons that a lossy selector skips, by layer"
    )
    mean_stand_in: bool = Field(
        default=False, description="Adds the mean contribution of the skipped neurons"
    )
    routing_slack: tuple[Annotated[float, Field(ge=0, le=MAX_SLACK)], ...] = Field(
        default=(),
        description="Leaves out an uncached expert that only just won its place, by layer",
    )
    force_full_precision_layers: tuple[int, ...] = Field(
        default=(), description="Layers that no lossy knob touches; -1 is the last"
    )

    @property
    def lossy(self) -> bool:
        return any(self.sparsity) or any(self.routing_slack)

    def exempt(self, layers: int) -> set[int]:
        """The layers that are forced to full precision."""
        forced = self.force_full_precision_layers
        if outside := [layer for layer in forced if not -layers <= layer < layers]:
            raise InputError(
                f"force_full_precision_layers names layer {outside[0]}, "
                f"but the model has layers 0 to {layers - 1}"
            )
        return {layer % layers for layer in forced}

    def by_layer(self, knob: LossyKnob, layers: int) -> list[float]:
        """One value stands for every layer."""
        values, exempt = getattr(self, knob) or (0.0,), self.exempt(layers)
        if len(values) not in (1, layers):
            raise InputError(f"{knob} takes 1 value or {layers}, one a layer, not {len(values)}")
        return [0.0 if layer in exempt else values[layer % len(values)] for layer in range(layers)]
