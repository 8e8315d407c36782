"""The knobs."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_PREFETCH_DEPTH = 8
MAX_CHUNK_SIZE = 256  # PT_MAX_TOKENS

CachePolicy = Literal["lru", "decay", "window"]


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
    selector: Literal["dense", "router", "gate_first"] = Field(
        description="What decides which neurons a token needs"
    )
