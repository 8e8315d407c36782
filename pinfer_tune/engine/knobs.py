"""The table of knobs.

Each field of `Params` is one knob. Its `Field` gives the range and the default, and its `Knob`
gives the rest. Parsing `--set`, the search space, warnings and reports all read this table. A new
knob needs a default, so that stored configs still open, and a row in docs/knobs.md.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import validate
from pinfer_tune.system.units import KIB, MIB, format_size, parse_number, parse_size

MAX_SPARSITY, MAX_SLACK = 0.99, 10
MAX_PREFETCH_DEPTH = 8
MAX_CHUNK_SIZE = 256  # PT_MAX_TOKENS
BYTES_LIMIT = 1 << 60

CachePolicy = Literal["lru", "decay", "window"]
Unit = Literal["count", "bytes", "share", "name", "switch", "level by layer", "layers"]
# Streaming knobs matter only if some clusters are not pinned, and an accelerator's only with one.
Group = Literal["general", "streaming", "lossy", "accelerator"]


@dataclass(frozen=True)
class Knob:
    unit: Unit
    group: Group = "general"
    # A further condition for it to have an effect, on the values of the other knobs.
    when: Callable[["Params"], bool] = lambda _: True
    # The range of whole numbers, or the names, that a search tries unless the user gives a range.
    searched: tuple[Any, ...] = ()
    phase: Literal["prefill", "decode"] | None = None  # if it changes the speed of only one
    live: bool = False  # it sizes no buffer or thread pool, so an open engine could change it
    zero: str = ""  # how a report shows 0, where that has a meaning of its own

    def matters(self, params: "Params") -> bool:
        if self.group == "streaming" and params.hot_neuron_threshold == 1:
            return False
        if self.group == "accelerator" and not params.accelerator:
            return False
        return self.when(params)

    def format(self, value: Any) -> str:
        if self.zero and not value:
            return self.zero
        if self.unit == "bytes":
            return format_size(value)
        if self.unit == "layers":
            return ", ".join(map(str, value)) or "-"
        if self.unit == "level by layer":
            low, high = min(value, default=0), max(value, default=0)
            return f"{low:g}" if low == high else f"{low:g} to {high:g}"
        return str(value)


class Params(BaseModel):
    """A value for every knob."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    cluster_size: Annotated[int, Knob("count")] = Field(
        ge=1, description="Neurons that are read and cached together"
    )
    cache_size: Annotated[int, Knob("bytes", "streaming")] = Field(
        ge=0, lt=BYTES_LIMIT, description="Bytes of slots for cold clusters"
    )
    hot_neuron_threshold: Annotated[float, Knob("share")] = Field(
        ge=0, le=1, description="Share of the profile's activations that pinned clusters cover"
    )
    prefetch_depth: Annotated[int, Knob("count", "streaming", searched=(0, 3), phase="decode")] = (
        Field(ge=0, le=MAX_PREFETCH_DEPTH, description="Layers ahead to predict and read; 0 is off")
    )
    prefetch_quota: Annotated[
        int, Knob("bytes", "streaming", lambda p: p.prefetch_depth > 0, live=True, zero="no limit")
    ] = Field(
        default=0,
        ge=0,
        lt=BYTES_LIMIT,
        description="Bytes to prefetch for each layer; 0 is no limit",
    )
    cache_policy: Annotated[
        CachePolicy, Knob("name", "streaming", searched=get_args(CachePolicy))
    ] = Field(default="lru", description="Which cluster is evicted")
    cache_window_size: Annotated[
        int, Knob("count", "streaming", lambda p: p.cache_policy != "lru", searched=(4, 64))
    ] = Field(
        default=16, ge=1, le=64, description="Tokens: the window's length, or decay's half-life"
    )
    io_depth: Annotated[int, Knob("count", "streaming", searched=(2, 32))] = Field(
        default=8, ge=1, le=128, description="Reads in flight"
    )
    merge_size: Annotated[int, Knob("bytes", "streaming", searched=(16 * KIB, MIB), live=True)] = (
        Field(
            default=256 * KIB,
            ge=0,
            lt=BYTES_LIMIT,
            description="Neighbouring clusters join one read up to these bytes",
        )
    )
    threads: Annotated[int, Knob("count")] = Field(ge=1, le=1024, description="Compute threads")
    chunk_size: Annotated[int, Knob("count", searched=(16, MAX_CHUNK_SIZE), phase="prefill")] = (
        Field(default=64, ge=1, le=MAX_CHUNK_SIZE, description="Prompt tokens computed together")
    )
    selector: Annotated[str, Knob("name", "lossy")] = Field(
        description="What decides which neurons a token needs"
    )
    sparsity: Annotated[
        tuple[Annotated[float, Field(ge=0, le=MAX_SPARSITY)], ...],
        Knob("level by layer", "lossy", lambda p: any(p.sparsity)),
    ] = Field(default=(), description="Share of the neurons that a lossy selector skips, by layer")
    mean_stand_in: Annotated[bool, Knob("switch", "lossy", lambda p: any(p.sparsity))] = Field(
        default=False, description="Adds the mean contribution of the skipped neurons"
    )
    routing_slack: Annotated[
        tuple[Annotated[float, Field(ge=0, le=MAX_SLACK)], ...],
        Knob("level by layer", "lossy", lambda p: any(p.routing_slack), live=True),
    ] = Field(
        default=(),
        description="Leaves out an uncached expert that only just won its place, by layer",
    )
    force_full_precision_layers: Annotated[tuple[int, ...], Knob("layers", "lossy")] = Field(
        default=(), description="Layers that no lossy knob touches; -1 is the last"
    )
    accelerator: Annotated[str, Knob("name", "accelerator")] = Field(
        default="", description="The backend that works beside the CPU's"
    )
    vram_size: Annotated[int, Knob("bytes", "accelerator")] = Field(
        default=0,
        ge=0,
        lt=BYTES_LIMIT,
        description="Bytes of its memory for the busiest hot clusters",
    )
    shared_size: Annotated[int, Knob("bytes", "accelerator")] = Field(
        default=0,
        ge=0,
        lt=BYTES_LIMIT,
        description="Bytes of those clusters that the host keeps too, so that either can take them",
    )
    cpu_layers: Annotated[tuple[int, ...], Knob("layers", "accelerator")] = Field(
        default=(), description="Layers that the accelerator has no part in; -1 is the last"
    )
    split: Annotated[float, Knob("share", "accelerator", phase="decode", live=True)] = Field(
        default=0.5, ge=0, le=1, description="The accelerator's share of a layer, while decoding"
    )
    prefill_split: Annotated[float, Knob("share", "accelerator", phase="prefill", live=True)] = (
        Field(default=0.5, ge=0, le=1, description="The same, for a prompt")
    )
    adaptive_split: Annotated[bool, Knob("switch", "accelerator", live=True)] = Field(
        default=True, description="Both splits follow measured speed"
    )
    work_group_size: Annotated[int, Knob("count", "accelerator", zero="-")] = Field(
        default=0, ge=0, le=4096, description="Of the accelerator's kernels; 0 is its own choice"
    )

    @property
    def lossy(self) -> bool:
        return any(any(getattr(self, name)) for name in LOSS_LEVELS)

    def layers_in(self, knob: str, layers: int) -> set[int]:
        """The layers that a knob names, counted from 0."""
        named = getattr(self, knob)
        if outside := [layer for layer in named if not -layers <= layer < layers]:
            raise InputError(
                f"{knob} names layer {outside[0]}, but the model has layers 0 to {layers - 1}"
            )
        return {layer % layers for layer in named}

    def exempt(self, layers: int) -> set[int]:
        """The layers that are forced to full precision."""
        return self.layers_in("force_full_precision_layers", layers)

    def by_layer(self, knob: str, layers: int) -> list[float]:
        """A lossy knob's level in each layer. A single value applies to all of them."""
        values, exempt = getattr(self, knob) or (0.0,), self.exempt(layers)
        if len(values) not in (1, layers):
            raise InputError(f"{knob} takes 1 value or {layers}, one a layer, not {len(values)}")
        return [0.0 if layer in exempt else values[layer % len(values)] for layer in range(layers)]


KNOBS = {
    name: next(item for item in field.metadata if isinstance(item, Knob))
    for name, field in Params.model_fields.items()
}
ACCELERATOR_KNOBS = {name for name, knob in KNOBS.items() if knob.group == "accelerator"}
# The knobs that say how much is skipped. With all of them at 0, a config is lossless.
LOSS_LEVELS = {name for name, knob in KNOBS.items() if knob.unit == "level by layer"}

# Any valid values for the knobs that have no default, so that pydantic can check one other knob.
_PLACEHOLDERS = {"cluster_size": 1, "cache_size": 0, "hot_neuron_threshold": 0, "prefetch_depth": 0,
                 "threads": 1, "selector": "dense"}  # fmt: skip


def parse_value(name: str, text: str) -> Any:
    """A knob's value, from the text that `--set` gives for it."""
    unit = KNOBS[name].unit
    value: object = "" if (name, text) == ("accelerator", "none") else text
    try:
        if unit == "bytes":
            value = parse_size(text)
        elif unit in ("count", "share"):
            value = parse_number(text)
        elif unit in ("level by layer", "layers"):
            # A comma separates the values, unless a semicolon does or it is a decimal point.
            decimal_comma = unit == "level by layer" and re.fullmatch(r"0,\d+", text)
            parts = re.split(";" if ";" in text or decimal_comma else r"[,\s]", text.strip("[]()"))
            value = [parse_number(part) for part in parts if part.strip()]
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return getattr(validate(Params, _PLACEHOLDERS | {name: value}), name)
