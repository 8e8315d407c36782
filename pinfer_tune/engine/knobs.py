"""The table of knobs.

Each field of `Params` is one knob: a `Knob`, then its description, default and range. Parsing
`--set`, the search space, warnings and reports all read this table. A new knob needs a default, so
that stored configs still open, and a row in docs/knobs.md.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune.model.attention import KvType
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import validate
from pinfer_tune.system.units import KIB, MIB, format_size, parse_number, parse_size

MAX_SPARSITY, MAX_SLACK = 0.99, 10
MAX_PREFETCH_DEPTH = 8
USUAL_CHUNK_SIZE, _MAX_CHUNK_SIZE = 64, 1 << 17
USUAL_PARALLEL, MAX_PARALLEL = 4, 64
BYTES_LIMIT = 1 << 60

OffloadedPart = Literal["ffn", "token"]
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
    live: bool = False  # an open engine can change it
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


def _field(knob: Knob, description: str, default: Any = ..., **limits: Any) -> Any:
    """Without a default, the value is fitted to the model and the budget."""
    if knob.unit == "bytes":
        limits = {"ge": 0, "lt": BYTES_LIMIT}
    elif knob.unit == "share":
        limits = {"ge": 0, "le": 1}
    field = Field(default, description=description, **limits)
    field.metadata.append(knob)
    return field


class Params(BaseModel):
    """A value for every knob."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # fmt: off
    cluster_size: int = _field(Knob("count"), "Neurons that are read and cached together", ge=1)
    cache_size: int = _field(Knob("bytes", "streaming"), "Bytes of slots for cold clusters")
    hot_neuron_threshold: float = _field(
        Knob("share"), "Share of the profile's activations that pinned clusters cover"
    )
    prefetch_depth: int = _field(
        Knob("count", "streaming", searched=(0, 3), phase="decode", live=True),
        "Layers ahead to predict and read; 0 is off", ge=0, le=MAX_PREFETCH_DEPTH,
    )
    prefetch_quota: int = _field(
        Knob("bytes", "streaming", lambda p: p.prefetch_depth > 0, live=True, zero="no limit"),
        "Bytes to prefetch for each layer; 0 is no limit", default=0,
    )
    cache_policy: CachePolicy = _field(
        Knob("name", "streaming", searched=get_args(CachePolicy), live=True),
        "Which cluster is evicted", default="decay",
    )
    cache_window_size: int = _field(
        Knob("count", "streaming", lambda p: p.cache_policy != "lru", searched=(4, 64),
             live=True),
        "Tokens: the window's length, or decay's half-life", default=32, ge=1, le=64,
    )
    io_depth: int = _field(
        Knob("count", "streaming", searched=(2, 32), live=True),
        "Reads in flight", default=8, ge=1, le=128
    )
    merge_size: int = _field(
        Knob("bytes", "streaming", searched=(16 * KIB, MIB), live=True),
        "Neighbouring clusters join one read up to these bytes", default=256 * KIB,
    )
    threads: int = _field(Knob("count", live=True), "Compute threads", ge=1, le=1024)
    prefill_threads: int = _field(
        Knob("count", live=True, zero="-"),
        "Compute threads for a prompt; 0 is as many as for decoding", default=0, ge=0, le=1024,
    )
    chunk_size: int = _field(
        Knob("count", searched=(16, 256), phase="prefill", live=True),
        "Prompt tokens computed together, unless the cache lends memory for more",
        default=USUAL_CHUNK_SIZE, ge=1, le=_MAX_CHUNK_SIZE,
    )
    parallel: int = _field(
        Knob("count", zero="-"),
        f"Answers that the server decodes together; 0 is {USUAL_PARALLEL}", default=0, ge=0,
        le=MAX_PARALLEL,
    )

    selector: str = _field(Knob("name", "lossy"), "What decides which neurons a token needs")
    sparsity: tuple[Annotated[float, Field(ge=0, le=MAX_SPARSITY)], ...] = _field(
        Knob("level by layer", "lossy", lambda p: any(p.sparsity)),
        "Share of the neurons that a lossy selector skips, by layer", default=(),
    )
    mean_stand_in: bool = _field(
        Knob("switch", "lossy", lambda p: any(p.sparsity)),
        "Adds the mean contribution of the skipped neurons", default=False,
    )
    routing_slack: tuple[Annotated[float, Field(ge=0, le=MAX_SLACK)], ...] = _field(
        Knob("level by layer", "lossy", lambda p: any(p.routing_slack)),
        "Leaves out an uncached expert that only just won its place, by layer", default=(),
    )
    kv_type: KvType = _field(
        Knob("name", "lossy", lambda p: p.kv_type != "f16"),
        "The precision of attention's cached keys and values; q8_0 is lossy", default="f16",
    )
    force_full_precision_layers: tuple[int, ...] = _field(
        Knob("layers", "lossy"), "Layers in which nothing is skipped; -1 is the last", default=()
    )

    accelerator: str = _field(
        Knob("name", "accelerator"), "The backend that works beside the CPU's", default=""
    )
    offload: OffloadedPart = _field(
        Knob("name", "accelerator"),
        "What it runs: the whole token, or only its share of each FFN", default="ffn",
    )
    vram_size: int = _field(
        Knob("bytes", "accelerator"), "Bytes of its memory for clusters", default=0
    )
    vram_cache_size: int = _field(
        Knob("bytes", "accelerator", lambda p: p.whole_token),
        "Bytes of those that are a cache; the rest hold the busiest clusters for good", default=0,
    )
    shared_size: int = _field(
        Knob("bytes", "accelerator", lambda p: not p.whole_token),
        "Bytes of its clusters that the host keeps too, so that either can take them", default=0,
    )
    cpu_layers: tuple[int, ...] = _field(
        Knob("layers", "accelerator"),
        "Layers whose mixer and clusters stay on the CPU; -1 is the last", default=(),
    )
    split: float = _field(
        Knob("share", "accelerator", phase="decode"),
        "The accelerator's share of what either side could compute, while decoding", default=0.5,
    )
    prefill_split: float = _field(
        Knob("share", "accelerator", phase="prefill"),
        "The same, for a prompt", default=0.5,
    )
    adaptive_split: bool = _field(
        Knob("switch", "accelerator"), "Both splits follow measured speed", default=True
    )
    work_group_size: int = _field(
        Knob("count", "accelerator", zero="-"),
        "Of the accelerator's kernels; 0 is its own choice", default=0, ge=0, le=4096,
    )
    # fmt: on

    @property
    def lossy(self) -> bool:
        return self.kv_type != "f16" or any(any(getattr(self, name)) for name in LOSS_LEVELS)

    @property
    def whole_token(self) -> bool:
        return bool(self.accelerator) and self.offload == "token"

    @property
    def state_layout(self) -> tuple[object, ...]:
        """All the knobs that change how a sequence's saved states are laid out."""
        on_device = (self.accelerator, *self.cpu_layers) if self.whole_token else ()
        return self.kv_type, *on_device

    @property
    def most_threads(self) -> int:
        return max(self.threads, self.prefill_threads)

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
# The knobs that say how much is skipped. With all of them at 0, nothing is.
LOSS_LEVELS = {name for name, knob in KNOBS.items() if knob.unit == "level by layer"}
LOSSY_KNOBS = {*LOSS_LEVELS, "kv_type"}  # all that can make a config lossy

# These live knobs size a buffer or a pool of threads, which an open engine cannot enlarge.
_SIZING_KNOBS = ("most_threads", "io_depth", "chunk_size")


def can_retune(opened_with: Params, wanted: Params) -> bool:
    """Whether an engine that was opened with some values can take the others."""
    fixed = (name for name, knob in KNOBS.items() if not knob.live)
    return all(getattr(wanted, name) == getattr(opened_with, name) for name in fixed) and all(
        getattr(wanted, name) <= getattr(opened_with, name) for name in _SIZING_KNOBS
    )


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
