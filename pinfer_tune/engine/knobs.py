"""The knobs."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune.system.errors import InputError

MAX_SPARSITY, MAX_SLACK = 0.99, 10
MAX_PREFETCH_DEPTH = 8
MAX_CHUNK_SIZE = 256  # PT_MAX_TOKENS

CachePolicy = Literal["lru", "decay", "window"]
LossyKnob = Literal["sparsity", "routing_slack"]
LayersKnob = Literal["force_full_precision_layers", "cpu_layers"]

ACCELERATOR_KNOBS = (
    "accelerator", "vram_size", "shared_size", "cpu_layers", "split", "prefill_split",
    "adaptive_split", "work_group_size",
)  # fmt: skip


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
    accelerator: str = Field(default="", description="The backend that works beside the CPU's")
    vram_size: int = Field(
        default=0, ge=0, lt=1 << 60, description="Bytes of its memory for the busiest hot clusters"
    )
    shared_size: int = Field(
        default=0,
        ge=0,
        lt=1 << 60,
        description="Bytes of those clusters that the host keeps too, so that either can take them",
    )
    cpu_layers: tuple[int, ...] = Field(
        default=(), description="Layers that the accelerator has no part in; -1 is the last"
    )
    split: float = Field(
        default=0.5, ge=0, le=1, description="The accelerator's share of a layer, while decoding"
    )
    prefill_split: float = Field(default=0.5, ge=0, le=1, description="The same, for a prompt")
    adaptive_split: bool = Field(default=True, description="Both splits follow measured speed")
    work_group_size: int = Field(
        default=0, ge=0, le=4096, description="Of the accelerator's kernels; 0 is its own choice"
    )

    @property
    def lossy(self) -> bool:
        return any(self.sparsity) or any(self.routing_slack)

    @property
    def lossy_kind(self) -> str:
        return self.selector if self.lossy else ""

    @property
    def cost_class(self) -> tuple[object, ...]:
        """The cost model lacks some of what a lossy knob saves, and can misjudge threads."""
        return self.selector, self.lossy, self.threads, self.accelerator

    def layers_in(self, knob: LayersKnob, layers: int) -> set[int]:
        named = getattr(self, knob)
        if outside := [layer for layer in named if not -layers <= layer < layers]:
            raise InputError(
                f"{knob} names layer {outside[0]}, but the model has layers 0 to {layers - 1}"
            )
        return {layer % layers for layer in named}

    def exempt(self, layers: int) -> set[int]:
        """The layers that are forced to full precision."""
        return self.layers_in("force_full_precision_layers", layers)

    def by_layer(self, knob: LossyKnob, layers: int) -> list[float]:
        """One value stands for every layer."""
        values, exempt = getattr(self, knob) or (0.0,), self.exempt(layers)
        if len(values) not in (1, layers):
            raise InputError(f"{knob} takes 1 value or {layers}, one a layer, not {len(values)}")
        return [0.0 if layer in exempt else values[layer % len(values)] for layer in range(layers)]
