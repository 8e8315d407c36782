"""What the user asks for: budgets, precision, knobs that are fixed or bounded, and a search."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from pinfer_tune.engine.knobs import ACCELERATOR_KNOBS, KNOBS, parse_value
from pinfer_tune.hooks import registry
from pinfer_tune.measure.workload import Workload
from pinfer_tune.model.records import Record
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Precision
from pinfer_tune.results.objective import Objective
from pinfer_tune.results.tuned import MAX_CONTEXT
from pinfer_tune.store.layout import Order, StoreLayout
from pinfer_tune.system.errors import InputError, unknown
from pinfer_tune.system.files import user_path

DEFAULT_CONTEXT = 2048
DEFAULT_MAX_ERROR = 0.05
# The synthetic workloads, with the seconds that a search of each takes by default.
BUILTIN_WORKLOADS = {"builtin": 60, "builtin-small": 50}

KnobValue = str | float | Sequence[float]  # text is as --set takes it

_STORE_KNOBS = {
    "record": get_args(Record),
    "order": get_args(Order),
    "layout": get_args(StoreLayout),
}


def knob_name(given: str) -> str:
    return given.strip().lower().replace("-", "_")


@dataclass(frozen=True)
class RequestedKnobs:
    """The knobs that the user has fixed to a value, or bounded to a range."""

    fixed: dict[str, Any] = field(default_factory=dict)
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    # These choose the store, so they are never searched.
    record: Record | None = None
    order: Order | None = None
    layout: StoreLayout | None = None

    @classmethod
    def parse(cls, settings: Mapping[str, KnobValue]) -> "RequestedKnobs":
        fixed, bounds, store = {}, {}, dict[str, Any]()
        for given, value in settings.items():
            name, text = knob_name(given), str(value).strip().lower()
            if name in _STORE_KNOBS:
                if (text := text.replace("-", "_")) not in _STORE_KNOBS[name]:
                    raise unknown(name, text, _STORE_KNOBS[name])
                store[name] = text
            elif name not in KNOBS:
                raise unknown("knob", given, [*KNOBS, *_STORE_KNOBS])
            elif ".." not in text:
                fixed[name] = parse_value(name, text)
            elif KNOBS[name].unit in ("level by layer", "layers"):
                raise InputError(f"{name} takes values with commas between them, not a range")
            else:
                low, high = (parse_value(name, end) for end in text.split("..", 1))
                if isinstance(low, str | bool) or low > high:
                    raise InputError(f"{name}={text} is not a range of numbers from low to high")
                bounds[name] = (low, high)
        if (store.get("record"), store.get("order")) == ("tile", "frequency"):
            raise InputError("order=frequency needs record=neuron, since a tile is never split")
        return cls(fixed, bounds, **store)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The command line's setup options. None means the default, or a tuned config's own value."""

    memory_bytes: int | None = None
    vram_bytes: int | None = None
    context: int | None = None
    quant: Precision | None = None
    max_kl: float | None = None
    max_error: float | None = None
    text: Path | None = None
    backend: str | None = None
    knobs: Mapping[str, KnobValue] = field(default_factory=dict)
    store_dir: Path | None = None
    profile: Path | None = None
    reserved_bytes: int = 0  # of the budget, for what else the process holds, such as a server

    def __post_init__(self) -> None:
        if self.context is not None and not 2 <= self.context <= MAX_CONTEXT:
            raise InputError(
                f"the context must be from 2 to {MAX_CONTEXT} tokens, not {self.context}"
            )
        if self.reserved_bytes < 0:
            raise InputError(f"reserved_bytes must be 0 or more, not {self.reserved_bytes}")
        if self.quant is not None and self.quant not in get_args(Precision):
            raise unknown("precision", self.quant, get_args(Precision))
        for name, value in (("max_kl", self.max_kl), ("max_error", self.max_error)):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be 0 or more, not {value}")
        for name, other in (("max_kl", self.max_error), ("max_error", self.max_kl)):
            if other == 0 and getattr(self, name) is None:  # lossless, for either kind of model
                object.__setattr__(self, name, 0.0)
        if self.text and self.profile:
            raise InputError("give --text to make a profile, or --profile to reuse one, not both")
        for name in ("text", "store_dir", "profile"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, user_path(path).absolute())
        RequestedKnobs.parse(self.knobs)

    @property
    def requested(self) -> RequestedKnobs:
        """`knobs`, parsed. An accelerator that `backend` names counts as a fixed knob."""
        knobs, backend = RequestedKnobs.parse(self.knobs), self.backend
        is_accelerator = backend and backend in registry.accelerators()
        if is_accelerator and knobs.fixed.setdefault("accelerator", backend) != backend:
            raise InputError("--backend and --set accelerator= disagree; give one of them")
        return knobs

    @property
    def accelerator(self) -> str:
        """The one that the user named, if any."""
        return str(self.requested.fixed.get("accelerator", ""))

    @property
    def leaves_backend_open(self) -> bool:
        return not self.backend and "accelerator" not in self.requested.fixed

    @property
    def without_ranges(self) -> "Setup":
        ranges = self.requested.bounds
        kept = {name: value for name, value in self.knobs.items() if knob_name(name) not in ranges}
        return replace(self, knobs=kept)

    @property
    def on_cpu(self) -> "Setup":
        """The same without its accelerator, for packing, profiling and calibrating."""
        if not self.accelerator:
            backend, dropped = self.backend, ACCELERATOR_KNOBS
        else:  # the threshold may fit only thanks to the clusters that the accelerator holds
            backend = None if self.backend == self.accelerator else self.backend
            dropped = ACCELERATOR_KNOBS | {"hot_neuron_threshold"}
        kept = {name: value for name, value in self.knobs.items() if knob_name(name) not in dropped}
        return replace(self, backend=backend, knobs=kept)


def check_kv_budget(setup: Setup, max_kl: float | None) -> None:
    if (kv_type := setup.requested.fixed.get("kv_type", "f16")) != "f16" and not max_kl:
        raise InputError(
            f"kv_type={kv_type} changes the model's output, so it needs a quality budget, "
            "such as --max-kl 0.02"
        )


def max_loss(setup: Setup, model: ModelSpec) -> float:
    """The quality budget that applies to this model."""
    if model.transformer:
        return setup.max_kl or 0
    return DEFAULT_MAX_ERROR if setup.max_error is None else setup.max_error


@dataclass(frozen=True)
class SearchOptions:
    """The options that only `run` has."""

    out: Path
    time_s: float
    objective: Objective = field(default_factory=Objective)
    trials: int | None = None
    seed: int = 0
    storage: str | None = field(default=None, repr=False)  # a URL, which may hold a password
    started: float = field(default_factory=time.monotonic)  # when the user asked
    time_is_fixed: bool = True  # if not, the model's speed decides it
    workload: Workload | None = None
    chooses_quant: bool = False  # --quant auto
    max_source_kl: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.time_s < math.inf:
            raise InputError(f"the time must be more than 0 s, not {self.time_s:g} s")
        if not 0 <= (self.max_source_kl or 0) < math.inf:
            raise InputError(f"max_source_kl must be 0 or more, not {self.max_source_kl}")
        if self.trials is not None and self.trials < 1:
            raise InputError(f"there must be at least 1 trial, not {self.trials}")
        if not 0 <= self.seed < 1 << 32:
            raise InputError(f"the seed must be from 0 to {(1 << 32) - 1}, not {self.seed}")
